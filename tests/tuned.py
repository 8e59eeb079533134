"""A pytest plugin for tests that force a path inside a Hopper kernel."""

import contextlib

import pytest
import torch

import emulator
import keysift
from absent_gpu import is_hopper


@pytest.fixture
def hopper_gpu():
    if not is_hopper(torch.device("cuda", 0)):
        pytest.skip("needs a Hopper GPU")
    return torch.device("cuda", 0)


@pytest.fixture(params=["emulator", pytest.param("auto", marks=pytest.mark.gpu)])
def tuned_device(request):
    """A device that runs the Hopper kernels: such a GPU, or the CPU where there is none."""
    if request.param == "auto":
        yield request.getfixturevalue("hopper_gpu")
    elif torch.cuda.is_available() or not emulator.AVAILABLE:
        pytest.skip("the emulator runs where there is g++ and no GPU")
    else:
        with emulator.emulated():
            yield torch.device("cpu")


@contextlib.contextmanager
def running(kernel, *operations):
    """Asserts that `operations` are called inside it, and that each call starts with a kernel of such a name."""
    with keysift.explain() as calls:
        yield
    calls = [call for call in calls if call.name in operations]
    assert calls
    assert [call for call in calls if call.reason or not (call.kernels or [""])[0].startswith(kernel)] == []
