"""Runs the package's CUDA sources on the CPU, so that their logic is tested where there is no GPU.

Inside `with emulated():`, the public API sends CPU tensors to the Hopper kernels. A header in this folder takes the
place of the package's header at the same path, so inline PTX stays in thin wrappers that have a host version here.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from triton.runtime.cache import get_cache_manager

from absent_gpu import GPUS, absent_gpu
from keysift.runtime import driver, nvrtc

HERE = Path(__file__).parent
AVAILABLE = platform.machine() == "x86_64" and shutil.which("g++") is not None
FINDS_RACES = False  # by default; `pytest --races` sets it

_FLAGS = ("-std=c++20", "-O1", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-w")
# A failed check ends the launch. Code that need not resume after one compiles a fifth faster.
_CHECK_FLAGS = ("-fsanitize=alignment,bounds", "-fno-sanitize-recover=alignment,bounds")
_RACE_FLAGS = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")
_ENTRY = """
#include "builtins.h"
{source}
extern "C" void entry(const void* bytes) {{
  Args args;
  __builtin_memcpy(&args, bytes, sizeof args);
  {name}(args);
}}
"""


class EmulationError(Exception):
    """A source did not compile, or a launch deadlocked or broke one of the hardware's rules."""


class Launch(NamedTuple):
    config: nvrtc.Config
    grid: tuple
    threads: int
    cluster: int


def _gxx(*arguments, text=None):
    done = subprocess.run(["g++", *_FLAGS, *map(str, arguments)], input=text, capture_output=True, text=True)
    if done.returncode:
        raise EmulationError(done.stderr[:6000])
    return done.stdout


def _build(text, *options, link=()):
    """The shared library that `text` compiles to. It is cached on disk."""
    text = _gxx("-E", f"-I{HERE}", f"-I{nvrtc.PACKAGE}", *options, "-xc++", "-", text=text)
    cache = get_cache_manager(hashlib.sha256(repr((text, _FLAGS, options, link)).encode()).hexdigest())
    if cached := cache.get_file("emulated.so"):
        return cached
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "code.o"), Path(folder, "emulated.so")
        _gxx("-c", *options, "-o", code, "-xc++-cpp-output", "-", text=text)
        _gxx("-shared", "-Wl,-z,defs", "-o", library, code, *link)
        return cache.put(library.read_bytes(), library.name, binary=True)


@functools.cache
def _runtime():
    return _build('#include "races.cpp"\n#include "runtime.cpp"')


def _compile(build, races):
    text = _ENTRY.format(source=build.text(), name=build.name)
    defines = [f"-D{key}={value}" for key, value in build.config.macros().items()]
    checks = [*_CHECK_FLAGS, *_RACE_FLAGS * races]
    return driver.Binary((build, _build(text, *checks, *defines, link=(_runtime(),))))


def _load(binary, *needs):
    build, path = binary.cubin
    library = ctypes.CDLL(path)
    library.run_grid.restype = ctypes.c_char_p
    return build, library


def _encode_tensor_map(size, shape, strides, box, request_bytes, address):
    """The `TensorMap` of this folder's async.cuh, if the driver would accept it."""
    aligned = all(x % 16 == 0 for x in (address, *strides))
    if not aligned or min(shape + box) < 1 or max(box) > 256 or box[0] * size != 128:
        raise EmulationError(f"no tensor map has shape {shape}, strides {strides} and box {box}")
    return struct.pack("11q40x", address, size, *shape, *strides, *box, 1)


@contextlib.contextmanager
def emulated(multiprocessors=4, seed=0, largest_cluster=16, gpu=None, races=False):
    """Yields a list that gains a `Launch` for each kernel run. Calls that no tuned kernel takes run in PyTorch.

    It has the features and the shared memory of `gpu`: by default Hopper, or the one that `KEYSIFT_ACT_AS` names.
    With `races` it is several times slower, and fails on what races.h finds.
    """
    gpu = gpu or GPUS[int(os.environ.get("KEYSIFT_ACT_AS", "sm_90").removeprefix("sm_"))]
    launches, gpu = [], gpu._replace(multiprocessors=multiprocessors)
    largest_cluster, races = min(largest_cluster, gpu.largest_cluster), races or FINDS_RACES

    def launch(function, config, parameters):
        (build, library), (*grid, threads, _, _, shared_bytes, _, address, count) = function, config
        attributes = {each[0]: each[2] for each in (ctypes.c_uint * 18 * count).from_address(address)}
        cluster, dependent = attributes.get(4, 1), attributes.get(6, 0)
        shape = (*grid, threads, shared_bytes, cluster, dependent, races)
        possible = min(grid) > 0 and max(grid[1:]) < 1 << 16 and grid[0] % cluster == 0 and cluster <= largest_cluster
        possible &= gpu.capability >= 90 or not dependent
        if not (possible and threads in range(32, 1025, 32) and shared_bytes <= gpu.shared_bytes):
            raise EmulationError(f"{build.name} cannot be launched as {shape}")
        launches.append(Launch(build.config, tuple(grid), threads, cluster))
        if error := library.run_grid(library.entry, parameters, (ctypes.c_uint * 8)(*shape), seed + len(launches)):
            raise EmulationError(f"{build.name}: {error.decode()}")

    with (
        mock.patch.object(nvrtc.CudaBuild, "compile", lambda build: _compile(build, races)),
        absent_gpu(
            gpu,
            ["triton"],
            launch,
            load=_load,
            holds_cluster=lambda function, threads, shared_bytes, cluster, stream: cluster <= largest_cluster,
            encode_tensor_map=_encode_tensor_map,
        ),
    ):
        yield launches
