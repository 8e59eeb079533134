"""Stores: tensors of tokens, paged or packed, quantised or not."""

from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from keysift.arguments import expect_dense_last_axis, expect_tensor
from keysift.buffer import Array, Buffer
from keysift.formats import DATA_DTYPES, SCALE_DTYPES, Format, expect_sketch_bits
from keysift.rotation import rotate_back


class Tokens(NamedTuple, Generic[Array]):
    """A store, as operations see it."""

    data: Array
    scale: Array | None = None
    bits: int = 0  # of each value, in a sketch

    @property
    def format(self) -> Format:
        if self.scale is None:
            return Format(self.data.dtype, self.dim)
        return Format(self.data.dtype, self.dim, self.scale.shape[-1], self.scale.dtype, self.bits)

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
        return self.data.shape[-1] * 8 // self.bits if self.bits else self.data.shape[-1]

    @property
    def has_fixed_scale(self) -> bool:
        """Whether the scale is expanded over tokens, so that writers read it and never write it."""
        return self.scale is not None and _is_expanded(self.scale)


def _is_expanded(scale: Tensor | Buffer) -> bool:
    strides = scale.stride()
    for axis in range(scale.ndim - 2):
        if strides[axis] == 0 and scale.shape[axis] > 1:
            return True
    return sum(strides) == 0


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, (*tensor.stride()[:-1], 1)).view(torch.uint8)


def _pickled(tensor: Tensor) -> tuple[Any, ...]:
    """As a view of bytes, since `torch.save` refuses views of one buffer that differ in dtype."""
    memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return memory, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _unpickled(memory: Tensor, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=memory.device).set_(memory.untyped_storage(), *layout)


def expect_token_shape(name: str, data: Tensor | Buffer) -> None:
    if data.ndim not in (3, 4) or 0 in data.shape[1:]:
        raise ValueError(
            f"{name} has shape {list(data.shape)}; it must be [pages, page_size, heads, dim] or [tokens, heads, dim], "
            "and only the first axis may be empty"
        )


def _expect_data(name: str, data: Tensor | Buffer, bits: int, device: torch.device | None = None) -> None:
    expect_tensor(name, data, (torch.uint8,) if bits else DATA_DTYPES, None, device)
    expect_token_shape(name, data)
    expect_dense_last_axis(name, data)


def _expect_sketch(data: Tensor, scale: Tensor | None, bits: int) -> None:
    expect_sketch_bits(bits)
    _expect_data("data", data, bits)
    Format.of_sketch(data.shape[-1] * 8 // bits, bits)
    expect_tensor("scale", scale, (torch.float16,), (*data.shape[:-1], 1), data.device)
    if scale is not None and scale.numel() and _is_expanded(scale):
        raise ValueError("scale is expanded over tokens; a sketch needs one for each")


def _levels(codes: Tensor, bits: int) -> Tensor:
    """A byte holds its first code in its lowest bits."""
    shifts, top = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device), (1 << bits) - 1
    return (codes[..., None] >> shifts & top).flatten(-2).float() - top / 2


def dequantize(data: Tensor, scale: Tensor | None, bits: int = 0) -> Tensor:
    """A sketch's values stay rotated."""
    values = _levels(data, bits) if bits else data.float()
    if scale is None:
        return values
    return (values.unflatten(-1, (scale.shape[-1], -1)) * scale.float()[..., None]).flatten(-2)


class Store:
    """A tensor of tokens with optional scales. It aliases both, whose shapes must not change.

    Build it outside compiled code.

    Args:
        data: `[pages, page_size, heads, dim]` or, packed, `[tokens, heads, dim]`; float32, float16, bfloat16,
            float8_e4m3fn or int8. Any strides, with the last one 1.
        scale: float32, float16 or float8_e8m0fnu, not negative, shaped like `data` with `groups` for `dim`. Each scale
            multiplies `dim / groups` neighbouring values. One that is expanded over tokens is used by `append`, never
            written.
        bits: 2 or 4, for a sketch. `data` is then uint8, with `dim * bits / 8` bytes for `dim`, and `scale` is one
            float16 for each vector.
    """

    def __init__(self, data: Tensor, scale: Tensor | None = None, *, bits: int | None = None) -> None:
        if bits is None:
            _expect_data("data", data, 0)
        else:
            _expect_sketch(data, scale, bits)
        if scale is not None:
            expect_tensor("scale", scale, SCALE_DTYPES, (*data.shape[:-1], "groups"), data.device)
            if scale.shape[-1] == 0 or data.shape[-1] % scale.shape[-1]:
                raise ValueError(f"scale has {scale.shape[-1]} groups; that must divide data's dim, {data.shape[-1]}")
            if not _is_expanded(scale):
                expect_dense_last_axis("scale", scale)
        self._tokens = Tokens(data, scale, bits or 0)
        self._described: tuple[Any, ...] = (data, scale, [None], None)  # for runtime/signature.py
        self._bytes = None
        if not torch.compiler.is_compiling():
            # torch.compile loses writes to differently typed views of one buffer, so it is given uint8 views.
            self._bytes = Tokens(_as_bytes(data), None if scale is None or _is_expanded(scale) else _as_bytes(scale))

    @property
    def data(self) -> Tensor:
        return self._tokens.data

    @property
    def scale(self) -> Tensor | None:
        return self._tokens.scale

    @property
    def bits(self) -> int | None:
        """None unless it is a sketch."""
        return self._tokens.bits or None

    @property
    def format(self) -> Format:
        return self._tokens.format

    def dequantize(self) -> Tensor:
        """The float32 values that the store stands for, shaped like `data`. A sketch gives approximate keys."""
        values = dequantize(*self._tokens)
        return rotate_back(values) if self.bits else values

    def __getstate__(self) -> dict[str, Any]:
        return {
            "data": _pickled(self.data),
            "scale": self.scale is not None and _pickled(self.scale),
            "bits": self.bits,
        }

    @torch.inference_mode(False)  # so that the copy can be written both inside and outside that mode
    def __setstate__(self, state: dict[str, Any]) -> None:
        scale = _unpickled(*state["scale"]) if state.get("scale") else None
        Store.__init__(self, _unpickled(*state["data"]), scale, bits=state.get("bits"))

    def __repr__(self) -> str:
        kind = f"bits={self.bits}" if self.bits else f"scales_per_vector={self.format.groups}"
        return f"Store({list(self.data.shape)}, {self.data.dtype}, {kind})"


def tokens_of(name: str, store: Any, device: torch.device | None = None, *, takes_sketch: bool = False) -> Tokens[Any]:
    """Checks an argument that may be a `Store` or a plain tensor."""
    tokens = store._tokens if isinstance(store, Store) else Tokens(store) if isinstance(store, Tensor) else store
    if not isinstance(tokens, Tokens):
        raise TypeError(f"{name} is a {type(store).__name__}; it must be a Store or a torch.Tensor")
    if tokens.bits and not takes_sketch:
        raise TypeError(f"{name} is a sketch, which only mass_select reads; pass the keys themselves")
    _expect_data(name, tokens.data, tokens.bits, device)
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
        rope_in_values: the values are `k` followed by `rope`, as in DeepSeek V4. `rope` must have no scales.
    """

    rope_in_values = False  # for one that was pickled without it

    def __init__(
        self,
        k: Store | Tensor,
        v: Store | Tensor | None = None,
        rope: Store | Tensor | None = None,
        *,
        rope_in_values: bool = False,
    ) -> None:
        self.k = _as_store("k", k)
        self.v = None if v is None else _as_store("v", v, self.k)
        self.rope = None if rope is None else _as_store("rope", rope, self.k)
        self.rope_in_values = bool(rope_in_values)
        if rope_in_values and (v is not None or self.rope is None or self.rope.scale is not None):
            raise ValueError("rope_in_values is True; that needs a rope with no scales, and no v")

    def __repr__(self) -> str:
        return f"KVCache(k={self.k}, v={self.v}, rope={self.rope}{', rope_in_values=True' * self.rope_in_values})"


torch.serialization.add_safe_globals([Store, KVCache])


class KVTokens(NamedTuple):
    """A `KVCache`, as operations see it."""

    k: Tokens
    v: Tokens | None
    rope: Tokens | None


def has_rope_in_values(kv: Any) -> bool:
    return isinstance(kv, KVCache) and kv.rope_in_values


def kv_stores(name: str, kv: Any) -> tuple[Any, Any, Any]:
    """`k`, `v` and `rope` of an argument that may also be `k` alone."""
    if isinstance(kv, KVCache | KVTokens):
        return kv.k, kv.v, kv.rope
    if not isinstance(kv, Store | Tensor):
        raise TypeError(f"{name} is a {type(kv).__name__}; it must be a keysift.KVCache")
    return kv, None, None
