import pytest


@pytest.fixture
def device(backend, device):
    if backend == "emulator":
        pytest.skip("training has no CUDA kernels")
    return device
