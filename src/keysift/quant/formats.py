"""The constants of the quantised formats."""

import torch

from keysift.arguments import FP8

# The largest code of each quantised dtype.
CODE_LIMITS = {torch.int8: 127.0, FP8: 448.0}
DEFAULT_SCALE_DTYPES = {torch.int8: torch.float16, FP8: torch.float32}


def scale_limit(dtype: torch.dtype, pow2_scale: bool) -> float:
    """Where a scale of `dtype` saturates."""
    if pow2_scale:
        return 2.0**15 if dtype == torch.float16 else 2.0**127
    return torch.finfo(dtype).max
