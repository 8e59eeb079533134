"""Stores: tensors of tokens, paged or packed, quantised or not."""

from typing import NamedTuple

import torch
from torch import Tensor

from keysift.arguments import FLOATS, FP8, expect_dense_last_axis, expect_tensor

DATA_DTYPES = (*FLOATS, FP8, torch.int8)
SCALE_DTYPES = (torch.float32, torch.float16)


class Tokens(NamedTuple):
    """A checked store, as operations see it."""

    data: Tensor
    scale: Tensor | None = None
    # torch.compile loses writes to differently typed views of one buffer, so it is given these uint8 views.
    data_bytes: Tensor | None = None
    scale_bytes: Tensor | None = None

    @property
    def paged(self) -> bool:
        return self.data.ndim == 4

    @property
    def page_size(self) -> int:
        """Entries in a page; 0 when packed."""
        return self.data.shape[1] if self.data.ndim == 4 else 0

    @property
    def heads(self) -> int:
        return self.data.shape[-2]

    @property
    def dim(self) -> int:
        return self.data.shape[-1]

    @property
    def groups(self) -> int:
        """Scales per vector; 0 when there are none."""
        return 0 if self.scale is None else self.scale.shape[-1]

    @property
    def has_fixed_scale(self) -> bool:
        """Whether the scale is expanded over tokens, so that writers read it and never write it."""
        return self.scale is not None and _is_expanded(self.scale)


def _is_expanded(scale: Tensor) -> bool:
    strides = scale.stride()
    for axis in range(scale.ndim - 2):
        if strides[axis] == 0 and scale.shape[axis] > 1:
            return True
    return sum(strides) == 0


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, (*tensor.stride()[:-1], 1)).view(torch.uint8)


def _expect_data(name: str, data: Tensor) -> None:
    expect_tensor(name, data, DATA_DTYPES, None)
    if data.ndim not in (3, 4) or 0 in data.shape[1:]:
        raise ValueError(
            f"{name} has shape {list(data.shape)}; it must be [pages, page_size, heads, dim] or [tokens, heads, dim], "
            "and only the first axis may be empty"
        )
    expect_dense_last_axis(name, data)


def dequantize(data: Tensor, scale: Tensor | None) -> Tensor:
    values = data.float()
    if scale is None:
        return values
    return (values.unflatten(-1, (scale.shape[-1], -1)) * scale.float()[..., None]).flatten(-2)


class Store:
    """A tensor of tokens with optional scales. It aliases both; build it outside compiled code.

    Args:
        data: `[pages, page_size, heads, dim]` or, packed, `[tokens, heads, dim]`; float32, float16, bfloat16,
            float8_e4m3fn or int8. Any strides, with the last one 1.
        scale: float32 or float16, not negative, shaped like `data` with `groups` for `dim`. Each scale multiplies
            `dim / groups` neighbouring values. One that is expanded over tokens is used by `append`, never written.
    """

    def __init__(self, data: Tensor, scale: Tensor | None = None) -> None:
        _expect_data("data", data)
        if scale is not None:
            expect_tensor("scale", scale, SCALE_DTYPES, (*data.shape[:-1], "groups"), data.device)
            if scale.shape[-1] == 0 or data.shape[-1] % scale.shape[-1]:
                raise ValueError(f"scale has {scale.shape[-1]} groups; that must divide data's dim, {data.shape[-1]}")
            if not _is_expanded(scale):
                expect_dense_last_axis("scale", scale)
        if torch.compiler.is_compiling():
            self._tokens = Tokens(data, scale)
        else:
            scale_bytes = None if scale is None or _is_expanded(scale) else _as_bytes(scale)
            self._tokens = Tokens(data, scale, _as_bytes(data), scale_bytes)

    @property
    def data(self) -> Tensor:
        return self._tokens.data

    @property
    def scale(self) -> Tensor | None:
        return self._tokens.scale

    def dequantize(self) -> Tensor:
        """The float32 values that the store stands for, shaped like `data`."""
        return dequantize(self.data, self.scale)

    def __repr__(self) -> str:
        return f"Store({list(self.data.shape)}, {self.data.dtype}, scales_per_vector={self._tokens.groups})"


def tokens_of(name: str, store: Store | Tensor, device: torch.device | None = None) -> Tokens:
    """Checks an argument that may be a `Store` or a plain tensor."""
    if isinstance(store, Store):
        tokens = store._tokens
    elif isinstance(store, Tensor):
        _expect_data(name, store)
        tokens = Tokens(store)
    else:
        raise TypeError(f"{name} is a {type(store).__name__}; it must be a Store or a torch.Tensor")
    expect_tensor(name, tokens.data, DATA_DTYPES, None, device)
    if tokens.scale is not None:
        expect_tensor(f"{name}.scale", tokens.scale, SCALE_DTYPES, None)
    return tokens


def _as_store(name: str, store: Store | Tensor, like: Store | None = None) -> Store:
    tokens = tokens_of(name, store, None if like is None else like.data.device)
    if like is not None:
        expect_tensor(name, tokens.data, DATA_DTYPES, (*like.data.shape[:-1], "dim"))
    return store if isinstance(store, Store) else Store(store)


class KVCache:
    """The stores that attention reads. They agree in all but `dim` and format.

    Args:
        k: keys.
        v: values. Without them the values are `k`, as in MLA.
        rope: more key dimensions, after `k`'s.
    """

    def __init__(self, k: Store | Tensor, v: Store | Tensor | None = None, rope: Store | Tensor | None = None) -> None:
        self.k = _as_store("k", k)
        self.v = None if v is None else _as_store("v", v, self.k)
        self.rope = None if rope is None else _as_store("rope", rope, self.k)

    def __repr__(self) -> str:
        return f"KVCache(k={self.k}, v={self.v}, rope={self.rope})"
