"""`PagedCache`: a page allocator and its stores, for users with no engine of their own."""

from keysift.cache.paged import PagedCache

__all__ = ["PagedCache"]
