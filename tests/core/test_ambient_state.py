"""Torch's global settings, and the thread that calls, change no result."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from core.calls import CALLS
from keysift.runtime import driver, operation
from poison import assert_same_bits

pytestmark = pytest.mark.large


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", CALLS)
def test_defaults_and_modes(device, name):
    run, _ = CALLS[name](device, "mixed")
    expected = [x.clone() for x in run()]
    states = [default_dtype(torch.bfloat16), default_dtype(torch.float64), torch.device("meta")]
    for state in [*states, torch.inference_mode(), torch.autocast(device.type, torch.bfloat16)]:
        operation.CALLS.clear()
        with state:
            actual = run()
        assert_same_bits(actual, expected)


@pytest.mark.gpu
@pytest.mark.unpoisoned
@pytest.mark.parametrize("name", CALLS)
def test_the_first_cuda_call_of_a_new_thread(device, name):
    run, _ = CALLS[name](device, "mixed")
    expected = [x.clone() for x in run()]
    driver.encode_tensor_map.cache_clear()  # as for keys at a new address
    with ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(run).result(), expected)
