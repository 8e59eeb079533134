"""Runs the package's CUDA sources on the CPU, so that their logic is tested where there is no GPU.

Inside `with emulated():`, the public API sends CPU tensors to the Hopper kernels. A header in this folder takes the
place of the package's header at the same path, so inline PTX stays in thin wrappers that have a host version here.
"""

import contextlib
import ctypes
import functools
import hashlib
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from triton.runtime.cache import get_cache_manager

from keysift.device import backend, nvrtc, replay, tensor_map

HERE = Path(__file__).parent
AVAILABLE = platform.machine() == "x86_64" and shutil.which("g++") is not None

_FLAGS = ("-std=c++20", "-O1", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-w")
_SHARED_BYTES = 227 << 10
_ENTRY = """
#include "builtins.h"
#include "{source}"
extern "C" const long args_bytes = sizeof(Args);
extern "C" void entry(const void* bytes) {{
  Args args;
  __builtin_memcpy(&args, bytes, sizeof args);
  {name}(args);
}}
"""


class EmulationError(Exception):
    """A source did not compile, or a launch deadlocked or broke one of the hardware's rules."""


class Launch(NamedTuple):
    source: str
    defines: dict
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
    return _build('#include "runtime.cpp"')


def _load(kernel):
    text = _ENTRY.format(source=kernel.source, name=Path(kernel.source).stem)
    defines = [f"-D{key}={value}" for key, value in kernel.defines]
    kernel._library = ctypes.CDLL(_build(text, "-fsanitize=alignment,bounds", *defines, link=(_runtime(),)))
    kernel._library.run_grid.restype = ctypes.c_char_p
    kernel._args_bytes = ctypes.c_long.in_dll(kernel._library, "args_bytes").value


def _encode_tensor_map(size, shape, strides, box, swizzle, address):
    """The `TensorMap` of this folder's async.cuh, if the driver would accept it."""
    aligned = all(x % 16 == 0 for x in (address, *strides, box[0] * size))
    if not aligned or min(shape + box) < 1 or max(box) > 256 or (swizzle and box[0] * size != 128):
        raise EmulationError(f"no tensor map has shape {shape}, strides {strides} and box {box}")
    return (address, size, *shape, *strides, *box, int(swizzle), *[0] * 5)


@contextlib.contextmanager
def emulated(multiprocessors=4, seed=0):
    """Yields a list that gains a `Launch` for each kernel run. Calls that no tuned kernel takes run in PyTorch."""
    launches = []

    def submit(kernel, launch, parameters):
        grid, threads, shared_bytes, cluster, dependent = launch
        shape = (*(*grid, 1, 1)[:3], threads, shared_bytes, cluster, dependent)
        possible = min(grid) > 0 and max(shape[1:3]) < 1 << 16 and grid[0] % cluster == 0 and cluster <= 16
        if not (possible and threads in range(32, 1025, 32) and shared_bytes <= _SHARED_BYTES):
            raise EmulationError(f"{kernel.source} cannot be launched as {shape}")
        launches.append(Launch(kernel.source, dict(kernel.defines), grid, threads, cluster))
        library, args = kernel._library, ctypes.c_void_p.from_address(parameters)
        if error := library.run_grid(library.entry, args, (ctypes.c_uint * 7)(*shape), seed + len(launches)):
            raise EmulationError(f"{kernel.source}: {error.decode()}")

    with (
        mock.patch.multiple(nvrtc.Kernel, _load=_load, _submit=submit),
        mock.patch.dict(replay.REPLAYS, clear=True),
        mock.patch.object(tensor_map, "_encode", _encode_tensor_map),
        mock.patch.object(backend, "_choose", return_value=("hopper", "eager")),
        mock.patch.object(backend, "_INTERPRETER", backend.Gpu(90, multiprocessors, _SHARED_BYTES)),
    ):
        backend.gpu.cache_clear()
        try:
            yield launches
        finally:
            backend.gpu.cache_clear()
