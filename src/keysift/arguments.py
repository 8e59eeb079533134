"""Argument checks. Each error names the argument, what it is and what it must be."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keysift.buffer import Buffer, Late

FP8 = torch.float8_e4m3fn
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)

# Positions are int32, and kernels round them up to whole tiles.
MAX_LENGTH = 1 << 30
MAX_K = 1 << 20

Shape = Sequence[int | str]
_ARRAYS, _INTS = (Tensor, Buffer), (int, torch.SymInt)


def listed(items: Sequence[object]) -> str:
    return ", ".join([str(item).removeprefix("torch.") for item in items])


def expect_tensor(
    name: str, value: object, dtypes: Sequence[torch.dtype], shape: Shape | None, device: torch.device | None = None
) -> None:
    """In `shape`, a string labels an axis of any size."""
    if not isinstance(value, _ARRAYS):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {listed([value.dtype])}; it must be one of {listed(dtypes)}")
    if shape is not None and (actual := value.shape) != shape:
        fits = len(actual) == len(shape)
        for size, wanted in zip(actual, shape, strict=False):
            if not isinstance(wanted, str) and size != wanted:
                fits = False
        if not fits:
            raise ValueError(f"{name} has shape [{listed(actual)}]; it must be [{listed(shape)}]")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}, with the other arguments")
    # Only an operation sees buffers, and one with a backward is checked with autograd off. A store may hold anything.
    if isinstance(value, Buffer) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but this call has no backward; detach it or use torch.no_grad()")


def expect_optional(
    name: str, value: object, dtypes: Sequence[torch.dtype], shape: Shape, device: torch.device
) -> None:
    if value is not None:
        expect_tensor(name, value, dtypes, shape, device)


def expect_dense_last_axis(name: str, value: Tensor | Buffer) -> None:
    if value.stride(-1) != 1 and value.shape[-1] > 1 and value.numel():
        raise ValueError(f"{name} has strides {tuple(value.stride())}; the last must be 1")


def expect_writable(name: str, value: Tensor | Buffer) -> None:
    expect_dense_last_axis(name, value)
    for size, stride in zip(value.shape, value.stride(), strict=True):
        if stride == 0 and size > 1 and value.numel():
            raise ValueError(f"{name} has strides {tuple(value.stride())}; it is written, so it must not be expanded")


def output(out: Buffer | None, dtypes: Sequence[torch.dtype], shape: Shape, device: torch.device) -> Buffer:
    """The caller's `out`, checked, or a new buffer of the first of `dtypes`."""
    if out is None:
        return Buffer.new(shape, dtypes[0], device)
    expect_tensor("out", out, dtypes, shape, device)
    expect_writable("out", out)
    return out


def expect_int(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, Late):  # a length is late only if it is within MAX_LENGTH
        return
    if isinstance(value, bool) or not isinstance(value, _INTS):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be an int")
    if value < low or value > high:
        raise ValueError(f"{name} is {value}; it must be from {low} to {high}")


def expect_number(name: str, value: object, *, positive: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a float")
    if not (0 if positive else -math.inf) < value < math.inf:
        raise ValueError(f"{name} is {value}; it must be {'positive and ' if positive else ''}finite")
