"""Host-side arithmetic on sizes and strides."""

from typing import TypeVar

from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def dense_last_axis(x: MaybeTensor) -> MaybeTensor:
    """`x` itself if its last stride is 1, and a copy otherwise."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()  # type: ignore[return-value]


def is_aligned(x: Tensor, size: int = 16) -> bool:
    """Whether every vector along the last axis starts at a multiple of `size` bytes."""
    bits = 0
    for length, stride in zip(x.shape[:-1], x.stride(), strict=False):
        if length > 1:
            bits |= stride
    return (x.data_ptr() | bits * x.element_size()) % size == 0
