"""What the adapters share: refusals, and constant tensors that would otherwise cost a launch on every call."""

from collections.abc import Callable

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn

# Never evicted, because a captured graph may read any of them. Sizes are powers of two, so there are few.
_constants: dict[tuple[object, ...], Tensor] = {}


def refuse(**options: bool) -> None:
    """Raises for the first option that is in use."""
    for name, used in options.items():
        if used:
            raise ValueError(f"keysift.compat does not support this call's {name}; leave it at its default")


def expect_axes(name: str, value: object, *axes: str | int) -> None:
    """For the tensors that an adapter takes apart. The operations check all the others."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if value.ndim != len(axes) or any(
        n != axis for n, axis in zip(value.shape, axes, strict=True) if isinstance(axis, int)
    ):
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be [{', '.join(map(str, axes))}]")


def leading(name: str, buffer: Tensor, count: int) -> Tensor:
    """Engines pass buffers that are sized for their largest batch."""
    if len(buffer) < count:
        raise ValueError(f"{name} has length {len(buffer)}; it must have at least {count}")
    return buffer[:count]


def cache_bytes(name: str, cache: Tensor, token_bytes: int) -> Tensor:
    expect_axes(name, cache, "pages", "page_size", 1, token_bytes)
    if cache.itemsize != 1:
        raise TypeError(f"{name} has dtype {cache.dtype}; it must be uint8, or another type of one byte")
    if cache.stride(3) != 1 or (cache.stride(1) != token_bytes and cache.shape[1] > 1):
        raise ValueError(f"{name} has strides {cache.stride()}; each page must be contiguous")
    return cache.view(torch.uint8)


def _constant(key: object, count: int, device: torch.device, make: Callable[[int, torch.device], Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return make(count, device)
    size = 1 << max(count - 1, 0).bit_length()
    if (key, size, device) not in _constants:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return make(count, device)  # it is filled only when the graph runs, so nothing else may use it
        # A copy from the host has finished when it returns, so that any stream may read it.
        _constants[key, size, device] = make(size, torch.device("cpu")).to(device)
    return _constants[key, size, device][:count]


def counting(count: int, device: torch.device, repeat: int = 1) -> Tensor:
    """Int32 `arange(count) // repeat`."""
    return _constant(repeat, count, device, lambda n, on: torch.arange(n, dtype=torch.int32, device=on) // repeat)


def filled(count: int, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _constant((value, dtype), count, device, lambda n, on: torch.full((n,), value, dtype=dtype, device=on))
