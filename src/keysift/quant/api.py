"""`quantize`, `sketch`, `append` and `pool_keys`."""

import torch
from torch import Tensor

from keysift.arguments import FLOATS, expect_int, expect_tensor, expect_writable
from keysift.buffer import Buffer
from keysift.formats import Format
from keysift.quant.job import Appending, Pooling
from keysift.quant.kernels import APPEND, APPEND_SKETCH
from keysift.quant.pooling import expect_pooled, new_pooled, pool, shares_scale
from keysift.rows import Rows, bind
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.runtime.signature import AnyTokens
from keysift.store import Store, Tokens, expect_token_shape, tokens_of

MAX_DIM = 16384


def quantize(x: Tensor, dtype: torch.dtype, *, group: int | None = None, pow2_scale: bool = False) -> Store:
    """A new store that holds `x`, which is `[pages, page_size, heads, dim]` or `[tokens, heads, dim]`.

    Args:
        dtype: int8 gets a float16 scale of `absmax / 127`, and float8_e4m3fn a float32 one of `absmax / 448`. Codes
            are rounded to nearest even. Other store dtypes are plain casts, with no scale.
        group: how many neighbouring values share a scale; by default the whole vector.
        pow2_scale: round each scale up to a power of two.
    """
    data, scale = _QUANTIZE(x, dtype, group, bool(pow2_scale))
    return Store(data, scale if data.dtype.itemsize == 1 else None)


def _check_quantize(x: Buffer, dtype: torch.dtype, group: int | None, pow2_scale: bool) -> Checked[Appending]:
    expect_tensor("x", x, FLOATS, None)
    expect_token_shape("x", x)
    expect_int("the dim of x", x.shape[-1], 1, MAX_DIM)
    return _filling_new_store(x, Format.choose(dtype, x.shape[-1], group), pow2_scale)


def _filling_new_store(x: Buffer, form: Format, pow2_scale: bool) -> Checked[Appending]:
    data = Buffer.new((*x.shape[:-1], form.vector_bytes // form.dtype.itemsize), form.dtype, x.device)
    scale = Buffer.new((*x.shape[:-1], form.groups), form.scale_dtype, x.device) if form.scale_dtype else None
    packed = Tokens(data.flatten(x.ndim - 2), scale and scale.flatten(x.ndim - 2), form.bits)
    return Checked(Appending(x, packed, None, pow2_scale), (data, scale))


def _prepare_append(program: Program, job: Appending) -> None:
    if job.x.numel() and job.store.data.numel():
        rows = job.rows and job.rows.map(program.dense)
        kernels = APPEND_SKETCH if job.store.bits else APPEND
        program.run(kernels, job._replace(x=program.flat(job.x, job.x.ndim - 2), rows=rows))


_QUANTIZE = Operation("quantize", _check_quantize, _prepare_append, results=2)


def sketch(keys: Tensor, *, bits: int = 2) -> Store:
    """A new store with a rough copy of `keys`, for `mass_select`. They are shaped as in `quantize`.

    Each key is rotated, and rounded to levels that lie evenly about 0, a fixed multiple of its RMS apart.

    Args:
        bits: 2 or 4, for each value. A key also has a float16 scale.
    """
    data, scale = _SKETCH(keys, bits)
    return Store(data, scale, bits=bits)


def _check_sketch(keys: Buffer, bits: int) -> Checked[Appending]:
    expect_tensor("keys", keys, FLOATS, None)
    expect_token_shape("keys", keys)
    return _filling_new_store(keys, Format.of_sketch(keys.shape[-1], bits), False)


_SKETCH = Operation("sketch", _check_sketch, _prepare_append, results=2)


def append(store: Store | Tensor, x: Tensor, rows: Rows, *, pow2_scale: bool = False) -> None:
    """Quantises `x[t]`, of `[T, heads, dim]`, into position `ends[t] - 1` of row `t`'s sequence.

    Nothing is written for a row that is empty, ends past `max_length` or falls on an absent page. No two rows may
    write the same slot. Scales are as in `quantize`; an expanded one is used as it is, and the codes saturate. A
    sketch takes the keys themselves.
    """
    _APPEND(store, x, rows, bool(pow2_scale))


def _check_append(store: AnyTokens, x: Buffer, rows: Rows, pow2_scale: bool) -> Checked[Appending]:
    if store.bits and pow2_scale:
        raise ValueError("pow2_scale is True; a sketch's scales cannot be rounded")
    expect_writable("store", store.data)
    expect_int("the dim of store", store.dim, 1, MAX_DIM)
    bound = bind(rows, "store", store)
    expect_tensor("x", x, FLOATS, (bound.size, store.heads, store.dim), store.data.device)
    return Checked(Appending(x, store, bound, pow2_scale), (), bound.limit)


_APPEND = Operation("append", _check_append, _prepare_append, results=0, writes="store")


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
    data, scale = _POOL_KEYS(keys, rows, block_size, bool(pow2_scale), out)
    if out is not None:
        return out if isinstance(out, Store) else Store(out)
    if not isinstance(keys, Store) or keys.scale is None:
        return Store(data)
    if shares_scale(tokens_of("keys", keys)):
        scale = keys.scale[(0,) * (data.ndim - 2)].expand(*data.shape[:-1], -1)
    return Store(data, scale)


def _check_pool_keys(
    keys: Tokens, rows: Rows, block_size: int, pow2_scale: bool, out: Tokens | None
) -> Checked[Pooling]:
    expect_int("the dim of keys", keys.dim, 1, MAX_DIM)
    bound = bind(rows, "keys", keys)
    if out is not None:
        expect_pooled("out", out, keys, block_size)
        expect_writable("out", out.data)
    pooled = out or new_pooled(keys, block_size)
    return Checked(Pooling(keys, bound, block_size, out is not None, pow2_scale, pooled), pooled[:2], bound.limit)


def _prepare_pool_keys(program: Program, job: Pooling) -> None:
    for x in job.out[:2]:
        if x and x.base is None:
            program.call(Tensor.zero_, x)
    pool(program, job)


_POOL_KEYS = Operation("pool_keys", _check_pool_keys, _prepare_pool_keys, results=2, writes="out")
