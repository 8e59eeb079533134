"""keysift inside transformers models. transformers itself is imported on the first call."""

from keysift.hf.api import cache_bytes, patch, unpatch
from keysift.hf.saving import load_cache, save_cache

__all__ = ["cache_bytes", "load_cache", "patch", "save_cache", "unpatch"]
