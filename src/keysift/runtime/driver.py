"""The GPU's driver: loading machine code, tensor maps, and launches."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from keysift.buffer import Buffer
from keysift.runtime import hip

Triple = tuple[int, int, int]

# Errors that one kernel can cause alone. Any other, such as a lack of memory or an earlier fault, is the caller's.
_KERNEL_ERRORS = {
    f"CUDA_ERROR_{name}"
    for name in (
        *("INVALID_VALUE", "INVALID_IMAGE", "INVALID_SOURCE", "NO_BINARY_FOR_GPU", "NOT_FOUND", "NOT_SUPPORTED"),
        *("LAUNCH_OUT_OF_RESOURCES", "INVALID_CLUSTER_SIZE", "INVALID_PTX", "UNSUPPORTED_PTX_VERSION"),
    )
}
_MOST_WORDS = 256  # of any kernel's parameters
CONFIG = struct.Struct("7I4xQQQ")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number


class KernelError(RuntimeError):
    """One kernel cannot be loaded or launched."""


class Binary(NamedTuple):
    cubin: bytes  # or PTX, or AMD's code
    shared_bytes: int = 0  # that the compiler asks for, on top of the launch's
    is_dependent: bool = False  # it waits for the kernel before it, and so may start early


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise (KernelError if status.name in _KERNEL_ERRORS else RuntimeError)(f"CUDA reported {status.name}")
    return values[0] if len(values) == 1 else values


class Launcher:
    """One thread's room for a launch: its config, and then each parameter's 8-byte words."""

    def __init__(self, launch: Callable[..., tuple[Any]]) -> None:
        from cuda.bindings import driver

        self.room = ctypes.create_string_buffer(CONFIG.size + 8 * _MOST_WORDS)
        first = ctypes.addressof(self.room) + CONFIG.size
        self._pointers = (ctypes.c_void_p * _MOST_WORDS)(*range(first, first + 8 * _MOST_WORDS, 8))
        self.config, self.parameters = driver.CUlaunchConfig(_ptr=first - CONFIG.size), ctypes.addressof(self._pointers)
        self.launch = launch


_thread = threading.local()


def _launch_with_hip(config: Any, function: int, parameters: int, extra: int) -> tuple[int]:
    words = CONFIG.unpack_from(_thread.launcher.room)
    hip.launch(function, words[:7], words[7], parameters)
    return (0,)


def launcher() -> Launcher:
    """This thread's. A new thread has no CUDA context, so it gets that of torch's current device."""
    try:
        return _thread.launcher
    except AttributeError:
        if torch.version.hip:
            _thread.launcher = Launcher(_launch_with_hip)
            return _thread.launcher
        from cuda.bindings import driver

        if not int(checked(driver.cuCtxGetCurrent())):
            device = checked(driver.cuDeviceGet(torch.cuda.current_device()))
            checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
        _thread.launcher = Launcher(driver.cuLaunchKernelEx)
        return _thread.launcher


def current_stream(device: torch.device) -> Callable[[], int]:
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def _expect_room(binary: Binary, most: int) -> None:
    if binary.shared_bytes > most:
        raise KernelError(f"it needs {binary.shared_bytes} bytes of shared memory, and the GPU has {most}")


def load(binary: Binary, name: str, most_shared_bytes: int, clustered: bool) -> Any:
    """The kernel `name` on the current device, where it stays for good."""
    if torch.version.hip:
        _expect_room(binary, most_shared_bytes)
        try:
            return hip.load(binary.cubin, name)
        except hip.HipError as error:
            raise KernelError(str(error)) from None
    from cuda.bindings import driver

    launcher()
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(binary.cubin)), name.encode()))
    named = driver.CUfunction_attribute
    most = most_shared_bytes - checked(driver.cuFuncGetAttribute(named.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    _expect_room(binary, most)
    checked(driver.cuFuncSetAttribute(function, named.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))
    if clustered:
        checked(driver.cuFuncSetAttribute(function, named.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    return function


@functools.cache
def attributes(cluster: int, dependent: bool) -> ctypes.Array[Any]:
    """The `CUlaunchAttribute`s of a launch. A dependent kernel may start before the one ahead of it ends."""
    cluster_dimension, programmatic_stream_serialization = 4, 6
    chosen: list[Any] = [(cluster_dimension, 0, cluster, 1, 1)] * (cluster > 1) + [
        (programmatic_stream_serialization, 0, 1)
    ] * dependent
    return (ctypes.c_uint * 18 * len(chosen))(*chosen)


def holds_cluster(function: Any, threads: int, shared_bytes: int, cluster: int, stream: int) -> bool:
    from cuda.bindings import driver

    shape = (cluster, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(attributes(cluster, False)), 1)
    config = ctypes.create_string_buffer(CONFIG.pack(*shape))
    status, count = driver.cuOccupancyMaxActiveClusters(function, driver.CUlaunchConfig(_ptr=ctypes.addressof(config)))
    return not status and count > 0


@dataclass
class TensorMap:
    """The `TensorMap` of async.cuh, through which `copy_box` reads `x[z, y, x]` into the layout of tiles.cuh.

    Args:
        x: three axes, none empty. Its address and its outer strides are multiples of 16 bytes.
        box: the shape of one copy, in `x`'s order, with at most 256 on each axis and rows of 128 bytes.
        request_bytes: what L2 asks for at a time, 128 or 256.
    """

    BYTES: ClassVar = 128
    x: Buffer
    box: Triple
    request_bytes: int = 256

    def encoder(self) -> Callable[[int], bytes]:
        """From `x`'s address to the map."""
        x, size = self.x, self.x.dtype.itemsize
        # An axis of length 1 may have any stride, and the driver would check it.
        strides = tuple(x.stride(axis) * size if x.shape[axis] > 1 else 16 for axis in (1, 0))
        return functools.partial(encode_tensor_map, size, x.shape[::-1], strides, self.box[::-1], self.request_bytes)


@functools.lru_cache(1024)
def encode_tensor_map(
    size: int, shape: Triple, strides: tuple[int, int], box: Triple, request_bytes: int, address: int
) -> bytes:
    from cuda.bindings import driver

    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            3,
            address,
            [driver.cuuint64_t(length) for length in shape],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(length) for length in box],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{request_bytes}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), TensorMap.BYTES)
