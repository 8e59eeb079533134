"""Tensors and lengths as checks and plans see them: with no memory, and with no value."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

SCRATCH_ALIGNMENT = 512
VECTOR_BYTES = 16  # no plan depends on any wider alignment of an argument


@dataclass(slots=True, eq=False, repr=False)
class Late:
    """A number that may change from call to call, such as a length. `of` reads it from a call's values."""

    of: Callable[[list[Any]], Any]

    def __repr__(self) -> str:
        return "n"


def late(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`: now if that is possible, and otherwise as a `Late`."""
    if not any(isinstance(x, Late) for x in operands):
        return function(*operands)
    first, *others = [x.of if isinstance(x, Late) else lambda values, x=x: x for x in operands]  # type: ignore[misc]
    if len(others) == 1:  # the usual case, without the cost of a list
        (second,) = others
        return Late(lambda values: function(first(values), second(values)))
    return Late(lambda values: function(first(values), *[other(values) for other in others]))


@dataclass(slots=True, eq=False)
class Buffer:
    """A tensor without its memory. Its methods mean what a tensor's do, and a size or stride may be `Late`."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    alignment: int  # in bytes, of the base's address and of every late stride
    base: "int | Buffer | None" = None  # an argument's place among the call's values, or a new buffer; None in that
    offset: Any = 0  # in bytes
    requires_grad: bool = False

    @classmethod
    def new(
        cls, shape: Sequence[Any], dtype: torch.dtype, device: torch.device, alignment: int = VECTOR_BYTES
    ) -> "Buffer":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(dtype, device, tuple(shape), strides, alignment)

    @property
    def root(self) -> "int | Buffer":
        return self if self.base is None else self.base

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def is_aligned(self, size: int = VECTOR_BYTES) -> bool:
        """Whether every vector along the last axis starts at a multiple of `size` bytes."""
        bits = self.alignment if isinstance(self.offset, Late) else self.alignment | self.offset
        for length, stride in zip(self.shape[:-1], self.strides, strict=False):
            if length > 1 and not isinstance(stride, Late):
                bits |= stride * self.dtype.itemsize
        return bits % size == 0

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> "Buffer":
        offset = self.offset if offset is None else offset
        return Buffer(self.dtype, self.device, tuple(shape), tuple(strides), self.alignment, self.root, offset)

    def view(self, dtype: torch.dtype) -> "Buffer":
        """As a dtype of the same size."""
        return Buffer(dtype, self.device, self.shape, self.strides, self.alignment, self.root, self.offset)

    def can_flatten(self, axes: int) -> bool:
        steps = [step for step in zip(self.shape[:axes], self.strides, strict=False) if step[0] != 1]
        return all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(steps))

    def flatten(self, axes: int) -> "Buffer":
        """Its first `axes` axes as one, which `can_flatten` must allow."""
        stride = next((self.strides[axis] for axis in reversed(range(axes)) if self.shape[axis] != 1), 0)
        return self.as_strided((math.prod(self.shape[:axes]), *self.shape[axes:]), (stride, *self.strides[axes:]))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Buffer":
        parts = index if isinstance(index, tuple) else (index,)
        shape, strides, offset = [], [], self.offset
        for part, size, stride in zip(parts, self.shape, self.strides, strict=False):
            first, stop, _ = part.indices(size) if isinstance(part, slice) else (part, 0, 0)
            if first:
                offset = late(lambda at, step, count: at + step * count, offset, stride, first * self.dtype.itemsize)
            if isinstance(part, slice):
                shape.append(stop - first)
                strides.append(stride)
        return self.as_strided((*shape, *self.shape[len(parts) :]), (*strides, *self.strides[len(parts) :]), offset)


# A job holds buffers. Plain PyTorch gets the same job with tensors, and with numbers for what was late.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Array = TypeVar("Array", bound=Any, default=Buffer)
else:
    from typing import TypeVar

    Array = TypeVar("Array")
