"""Runs every test that asks for `device` once on each back end."""

import os
import zlib

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
os.environ.setdefault("KEYSIFT_EXPERIMENTAL", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores
    torch.set_num_threads(1)

pytest.register_assert_rewrite("oracles", "poison")

from hypothesis import HealthCheck, settings  # noqa: E402

from keysift.runtime.operation import CALLS  # noqa: E402
from poison import poison_allocations  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPU_BACKENDS = ("portable", "auto")
SIMULATED_BACKENDS = ("interpreter", "emulator")
MARKERS = {
    "gpu": "needs a GPU",
    "large": "too slow for the interpreter and, unless it is ragged too, for the emulator",
    "ragged": "small cases with ragged edges, which are the ones to run under compute-sanitizer",
    "unpoisoned": "leaves torch.empty alone, as tracing needs",
    "xdist_group": "shares a worker under --dist loadgroup, which bounds GPU memory",
}


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run large tests on the simulated back ends too")
    parser.addoption("--races", action="store_true", help="let the emulator look for races in shared memory")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("races"):
        import emulator

        emulator.FINDS_RACES = True


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    on_cpu = ["torch"] if HAS_GPU else ["torch", *SIMULATED_BACKENDS]
    on_gpu = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS]
    if metafunc.definition.get_closest_marker("gpu"):
        metafunc.parametrize("backend", on_gpu)
    else:
        metafunc.parametrize("backend", on_cpu + on_gpu * HAS_GPU)


def pytest_collection_modifyitems(config, items):
    def is_too_slow(item):
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "emulator" and item.get_closest_marker("ragged"):
            return False
        return backend in SIMULATED_BACKENDS and item.get_closest_marker("large")

    if not config.getoption("large"):
        items[:] = [item for item in items if not is_too_slow(item)]
    if HAS_GPU:
        # Neighbours share kernels, which parallel workers would all compile at once. Apart, they share the cache.
        items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_prepared():
    CALLS.clear()  # they would keep the plans that another test forced


@pytest.fixture
def _emulator():
    import emulator

    if not emulator.AVAILABLE:
        pytest.skip("the emulator needs a C++ compiler")
    with emulator.emulated():
        yield


@pytest.fixture
def device(backend, request, monkeypatch):
    """Switches to `backend`, poisons new tensors, and gives the device to put inputs on."""
    if backend == "emulator":
        request.getfixturevalue("_emulator")
    else:
        monkeypatch.setenv("KEYSIFT_KERNELS", backend)
    if not request.node.get_closest_marker("unpoisoned"):
        poison_allocations(monkeypatch)
    yield torch.device("cuda", 0) if backend in GPU_BACKENDS else torch.device("cpu")
    if backend in GPU_BACKENDS and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()  # other workers share the GPU
