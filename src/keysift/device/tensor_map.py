"""Tensor maps, through which `copy_box` of async.cuh reads global memory."""

import ctypes
import functools

from torch import Tensor

from keysift.device.nvrtc import checked
from keysift.recording import Derived

Triple = tuple[int, int, int]


def tensor_map(x: Tensor, box: Triple, *, swizzle: bool = True) -> Derived:
    """The `TensorMap` of `x[z, y, x]`, as a field for `Kernel.launch`. A kernel must already be loaded on its device.

    Args:
        x: three axes, none empty. Its address and its outer strides are multiples of 16 bytes.
        box: the shape of one copy, in `x`'s order, with at most 256 on each axis.
        swizzle: lay the box out as tiles.cuh does, for which its rows must be 128 bytes long.
    """
    size = x.element_size()
    # An axis of length 1 may have any stride, and the driver would check it.
    y_stride, z_stride = (x.stride(axis) * size if x.shape[axis] > 1 else 16 for axis in (1, 0))
    return Derived(x, functools.partial(_encode, size, tuple(x.shape[::-1]), (y_stride, z_stride), box[::-1], swizzle))


@functools.lru_cache(1024)
def _encode(
    size: int, shape: Triple, strides: tuple[int, int], box: Triple, swizzle: bool, address: int
) -> tuple[int, ...]:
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
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{'128B' if swizzle else 'NONE'}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return tuple((ctypes.c_int64 * 16).from_address(encoded.getPtr()))
