"""AMD's runtime: loading Triton's machine code, and launching it."""

import ctypes
import functools
from typing import Any

import torch


class HipError(RuntimeError):
    pass


@functools.cache
def _library() -> Any:
    """A lookup in torch's own extension reaches the copy of HIP that torch has loaded."""
    library, pointer = ctypes.CDLL(torch._C.__file__), ctypes.c_void_p
    library.hipModuleGetFunction.argtypes = [pointer, pointer, ctypes.c_char_p]
    library.hipModuleLaunchKernel.argtypes = [pointer, *[ctypes.c_uint] * 7, pointer, pointer, pointer]
    library.hipGetErrorName.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status:
        _library().hipGetLastError()  # or torch would report it as its own
        raise HipError(f"HIP reported {_library().hipGetErrorName(status).decode()}")


def load(code: bytes, name: str) -> int | None:
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _check(_library().hipModuleLoadData(ctypes.byref(module), code))
    _check(_library().hipModuleGetFunction(ctypes.byref(function), module, name.encode()))
    return function.value


def launch(function: int, shape: tuple[int, ...], stream: int, parameters: int) -> None:
    """`shape` is the grid, the block and the shared bytes. `parameters` is the address of a pointer to each."""
    _check(_library().hipModuleLaunchKernel(function, *shape, stream, parameters, None))
