"""Context parallelism on `torch.distributed`: every sequence's pages are dealt across the ranks of a group.

Page `j` of a sequence is held by rank `j % world_size`, in column `j // world_size` of that rank's page table. The
stores and `rows.page_table` are the rank's own. All else is the same on every rank, results included, and positions
count over the whole sequence.
"""

from keysift.parallel.api import append, paged_attention, select, sparse_attention

__all__ = ["append", "paged_attention", "select", "sparse_attention"]
