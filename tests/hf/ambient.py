"""PyTorch's global settings, on which no result may depend."""

import contextlib
from functools import partial

import pytest
import torch


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


STATES = {
    "bfloat16": partial(default_dtype, torch.bfloat16),
    "float64": partial(default_dtype, torch.float64),
    "meta": partial(torch.device, "meta"),  # as with "cuda", a tensor that names no device is not on the host
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu", torch.float16),
}
every_state = pytest.mark.parametrize("state", STATES.values(), ids=list(STATES))
