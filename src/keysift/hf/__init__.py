"""keysift inside transformers models. transformers itself is imported on the first call."""

from keysift.hf.api import cache_bytes, patch, unpatch

__all__ = ["cache_bytes", "patch", "unpatch"]
