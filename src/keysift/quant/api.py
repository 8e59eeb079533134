"""`quantize`, `append` and `pool_keys`."""

import torch
from torch import Tensor

from keysift.arguments import FLOATS, expect_int, expect_tensor, expect_writable
from keysift.device.backend import dispatch
from keysift.device.layout import dense_last_axis
from keysift.device.operator import operator
from keysift.quant.formats import DEFAULT_SCALE_DTYPES
from keysift.quant.pooling import new_pooled, pool, pooled_tokens
from keysift.rows import BoundRows, Rows, bind
from keysift.store import DATA_DTYPES, Store, Tokens, tokens_of

MAX_DIM = 16384


@operator("store")
def _quantize(x: Tensor, store: Tokens, pow2_scale: bool) -> None:
    if x.numel():
        dispatch("quant", "append", x.device, dense_last_axis(x), store, None, pow2_scale)


def quantize(x: Tensor, dtype: torch.dtype, *, group: int | None = None, pow2_scale: bool = False) -> Store:
    """A new store that holds `x`, which is `[pages, page_size, heads, dim]` or `[tokens, heads, dim]`.

    Args:
        dtype: int8 gets a float16 scale of `absmax / 127`, and float8_e4m3fn a float32 one of `absmax / 448`. Codes
            are rounded to nearest even. Other store dtypes are plain casts, with no scale.
        group: how many neighbouring values share a scale; by default the whole vector.
        pow2_scale: round each scale up to a power of two.
    """
    expect_tensor("x", x, FLOATS, None)
    shape = tokens_of("x", dense_last_axis(x) if x.ndim else x).data.shape
    expect_int("the dim of x", shape[-1], 1, MAX_DIM)
    if dtype not in DATA_DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be float32, float16, bfloat16, float8_e4m3fn or int8")
    group = shape[-1] if group is None else group
    expect_int("group", group, 1, shape[-1])
    if shape[-1] % group:
        raise ValueError(f"group is {group}; it must divide the dim of x, {shape[-1]}")
    data, scale = x.new_empty(shape, dtype=dtype), None
    if dtype in DEFAULT_SCALE_DTYPES:
        scale = x.new_empty((*shape[:-1], shape[-1] // group), dtype=DEFAULT_SCALE_DTYPES[dtype])
    packed = Tokens(data.flatten(0, -3), None if scale is None else scale.flatten(0, -3))
    _quantize(x.flatten(0, -3), packed, bool(pow2_scale))
    return Store(data, scale)


@operator("store")
def _append(x: Tensor, store: Tokens, rows: BoundRows, pow2_scale: bool) -> None:
    if rows.size and store.data.numel():
        dispatch("quant", "append", x.device, dense_last_axis(x), store, rows.contiguous(), pow2_scale)


def append(store: Store | Tensor, x: Tensor, rows: Rows, *, pow2_scale: bool = False) -> None:
    """Quantises `x[t]`, of `[T, heads, dim]`, into position `ends[t] - 1` of row `t`'s sequence.

    Nothing is written for a row that is empty, ends past `max_length` or falls on an absent page. No two rows may
    write the same slot. Scales are as in `quantize`; an expanded one is used as it is, and the codes saturate.
    """
    tokens = tokens_of("store", store)
    expect_writable("store", tokens.data)
    expect_int("the dim of store", tokens.dim, 1, MAX_DIM)
    bound = bind(rows, "store", tokens)
    expect_tensor("x", x, FLOATS, (bound.size, tokens.heads, tokens.dim), tokens.data.device)
    _append(x, tokens, bound, bool(pow2_scale))


@operator("out")
def _pool_keys(
    ends: Tensor, keys: Tokens, rows: BoundRows, block_size: int, update: bool, pow2_scale: bool, out: Tokens
) -> None:
    pool(keys, rows, block_size, update, pow2_scale, out)


def pool_keys(
    keys: Store | Tensor,
    rows: Rows,
    *,
    block_size: int = 128,
    pow2_scale: bool = False,
    out: Store | Tensor | None = None,
) -> Store:
    """The mean key of every complete block below the rows' ends, in the format of `keys`. Other entries are zero.

    Paged, one of `page_size` and `block_size` divides the other, the result is
    `[pages, max(page_size // block_size, 1), heads, dim]`, and a block's entry lies with the page of its last token.
    Tokens on absent pages are left out of the mean. Packed, the result is `[tokens // block_size, heads, dim]`, and
    a sequence's entries begin at `offsets[b] // block_size`.

    Args:
        out: pooled keys to update. Only blocks whose last token is some row's last position are written, so the
            call follows `append` with the same `rows`, and its cost does not grow with the context.
    """
    tokens = tokens_of("keys", keys)
    expect_int("the dim of keys", tokens.dim, 1, MAX_DIM)
    bound = bind(rows, "keys", tokens)
    if out is None:
        pooled = new_pooled(tokens, block_size, zeroed=True)
    else:
        pooled = pooled_tokens("out", out, tokens, block_size)
        expect_writable("out", pooled.data)
    _pool_keys(bound.ends, tokens, bound, block_size, out is not None, bool(pow2_scale), pooled)
    return out if isinstance(out, Store) else Store(pooled.data, pooled.scale)
