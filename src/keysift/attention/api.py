"""`sparse_attention`, `paged_attention` and `merge_attention`."""

from typing import Any

import torch
from torch import Tensor

from keysift.arguments import (
    FLOATS,
    INTEGERS,
    MAX_LENGTH,
    expect_int,
    expect_number,
    expect_optional,
    expect_tensor,
    output,
)
from keysift.attention.job import Attention, Merging, Result, Source
from keysift.attention.kernels import ATTEND, MERGE
from keysift.buffer import Buffer, late
from keysift.rows import Rows, bind, max_length_of
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.store import KVCache, KVTokens, has_rope_in_values

MAX_HEAD_DIM = 1024
MAX_ROPE_DIM = 128
MAX_BLOCK_SIZE = 4096

Extra = tuple[KVCache, Rows] | tuple[KVCache, Rows, Tensor]
_NO_EXTRA = (None, None, None, False)
# The operations' arguments from `precision` on, at their defaults.
DEFAULT_TAIL = (None, None, 1, False, *_NO_EXTRA)


def _unpacked(extra: Extra) -> tuple[Any, ...]:
    if not isinstance(extra, tuple | list) or len(extra) not in (2, 3) or extra[0] is None or extra[1] is None:
        raise TypeError("extra must be (kv, rows) or (kv, rows, indices)")
    return *(*extra, None)[:3], has_rope_in_values(extra[0])


def sparse_attention(
    q: Tensor,
    kv: KVCache,
    rows: Rows,
    indices: Tensor,
    *,
    scale: float | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    gate: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    block_size: int = 1,
    extra: Extra | None = None,
    precision: str | None = None,
) -> Any:
    """Attention over chosen positions, as `[T, H, dim of v]` in `q`'s dtype. A row with none valid gives zeros.

    It has gradients for `q`, the cache's plain tensors, `sink` and `gate`, through both results.

    Args:
        q: `[T, H, dim of k + dim of rope]`, with `H` any multiple of the KV heads.
        indices: `[T, 1 or KV heads, width]` positions, in any order, each at most once. One that is negative, outside
            its row's range or on an absent page gets no attention.
        scale: multiplies `q . k`; by default `q.shape[-1] ** -0.5`.
        sink: `[H]`; adds `exp(sink)` to the softmax's denominator.
        softcap: makes each logit `softcap * tanh(logit / softcap)`.
        gate: shaped like the result, which it multiplies by `sigmoid(gate)`.
        return_lse: return `(out, lse)`, with `lse` float32 `[T, H]`: the natural log of the denominator, without
            the sink, and `-inf` for an empty row.
        batch_invariant: make a row's bits independent of the other rows, of `max_length` and of where pages lie.
        out: where to write, in `q`'s dtype or float32.
        block_size: `indices` name blocks of this many positions, and a row attends to those of them that it sees.
        extra: `(kv, rows)` of a second cache, all of whose visible positions join the same softmax; or
            `(kv, rows, indices)`, for only those positions. A call with it has no gradients.
        precision: `"fp8"` allows products in fp8, which speeds up an MLA prefill on Hopper and costs accuracy.
    """
    if indices is None:
        raise TypeError("indices is a NoneType; it must be a torch.Tensor")
    extra_kv, extra_rows, extra_indices, extra_rope = _NO_EXTRA if extra is None else _unpacked(extra)
    result, lse = SPARSE_ATTENTION(
        q, kv, rows, indices, None, scale, sink, softcap, gate, bool(return_lse), bool(batch_invariant), precision, out,
        block_size, has_rope_in_values(kv), extra_kv, extra_rows, extra_indices, extra_rope,
    )  # fmt: skip
    result = result if out is None else out
    return (result, lse) if return_lse else result


def paged_attention(
    q: Tensor,
    kv: KVCache,
    rows: Rows,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    gate: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    extra: Extra | None = None,
) -> Any:
    """Dense attention over every position that a row sees, in a paged or packed store.

    Args:
        mask: added to the logits, after `softcap`. It broadcasts to `[T, H, max_length]`. A call with a mask has
            no gradients.

    The other arguments and the result are as in `sparse_attention`.
    """
    extra_kv, extra_rows, extra_indices, extra_rope = _NO_EXTRA if extra is None else _unpacked(extra)
    result, lse = PAGED_ATTENTION(
        q, kv, rows, None, mask, scale, sink, softcap, gate, bool(return_lse), bool(batch_invariant), None, out,
        1, has_rope_in_values(kv), extra_kv, extra_rows, extra_indices, extra_rope,
    )  # fmt: skip
    result = result if out is None else out
    return (result, lse) if return_lse else result


def _expect_broadcast(mask: Buffer, count: int, heads: int, width: int) -> None:
    shape = [count, heads, width]
    if mask.ndim > 3 or any(
        size != 1 and size != wanted for size, wanted in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"mask has shape {list(mask.shape)}; it must broadcast to [T, H, max_length], {shape}")


def _source(
    prefix: str, kv: KVTokens, rows: Rows, indices: Buffer | None, rope_in_values: bool, block_size: int
) -> Source:
    k, v, rope = kv
    for name, store, limit in (("k", k, MAX_HEAD_DIM), ("v", v, MAX_HEAD_DIM), ("rope", rope, MAX_ROPE_DIM)):
        if store is not None:
            expect_int(f"the dim of {prefix}kv.{name}", store.dim, 1, limit)
    source = Source(k, v, rope, bind(rows, f"{prefix}kv", k), indices, rope_in_values, block_size)
    expect_int(f"the dim of the values of {prefix}kv", source.value_dim, 1, MAX_HEAD_DIM)
    if indices is not None:
        name = f"{prefix}indices"
        expect_tensor(name, indices, INTEGERS, (source.rows.size, "1 or KV heads", "width"), k.data.device)
        if indices.shape[1] != 1 and indices.shape[1] != k.heads:
            raise ValueError(f"{name} has {indices.shape[1]} heads; it must have 1, or {k.heads} as kv does")
        expect_int(f"the width of {name}{' x block_size' * (block_size > 1)}", source.width, 0, MAX_LENGTH)
    return source


def _expect_alike(extra: Source, source: Source) -> None:
    found, wanted = [[x.rows.size, x.k.heads, x.key_dim, x.value_dim] for x in (extra, source)]
    if found != wanted:
        raise ValueError(f"extra has {found} as its rows, KV heads, key dim and value dim; it must have {wanted}")
    if extra.k.data.device != source.k.data.device:
        raise ValueError(f"extra is on {extra.k.data.device}; it must be on {source.k.data.device}, with kv")


def check_attention(
    q: Buffer,
    kv: KVTokens,
    rows: Rows,
    indices: Buffer | None,
    mask: Buffer | None,
    scale: float | None,
    sink: Buffer | None,
    softcap: float | None,
    gate: Buffer | None,
    return_lse: bool,
    batch_invariant: bool,
    precision: str | None,
    out: Buffer | None,
    block_size: int = 1,
    rope_in_values: bool = False,
    extra_kv: KVTokens | None = None,
    extra_rows: Rows | None = None,
    extra_indices: Buffer | None = None,
    extra_rope_in_values: bool = False,
) -> Checked[Attention]:
    expect_int("block_size", block_size, 1, MAX_BLOCK_SIZE)
    source = _source("", kv, rows, indices, rope_in_values, block_size)
    k, bound, device = source.k, source.rows, source.k.data.device
    expect_tensor("q", q, FLOATS, (bound.size, "heads", source.key_dim), device)
    heads = q.shape[1]
    if heads == 0 or heads % k.heads:
        raise ValueError(f"q has {heads} heads; that must be a positive multiple of the {k.heads} heads of kv")
    extra = None
    if extra_kv is not None and extra_rows is not None:
        extra = _source("extra ", extra_kv, extra_rows, extra_indices, extra_rope_in_values, 1)
        _expect_alike(extra, source)
        if mask is not None:
            raise ValueError("mask and extra are both given; a mask has no columns for the extra tokens")
    fits = None
    if mask is not None:
        expect_tensor("mask", mask, FLOATS, None, device)
        expanded = (bound.size, heads, max_length_of(rows, bound))
        fits = late(_expect_broadcast, mask, *expanded)
        strides = [0 if size == 1 else stride for size, stride in zip(mask.shape, mask.strides, strict=True)]
        mask = mask.as_strided(expanded, [0, 0, 0, *strides][-3:])
    if scale is not None:
        expect_number("scale", scale)
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    if softcap is not None:
        expect_number("softcap", softcap, positive=True)
        softcap = float(softcap)
    if precision not in (None, "fp8"):
        raise ValueError(f'precision is {precision!r}; it must be None or "fp8"')
    shape = (bound.size, heads, source.value_dim)
    expect_optional("sink", sink, FLOATS, (heads,), device)
    expect_optional("gate", gate, FLOATS, shape, device)
    out = output(out, (q.dtype, torch.float32), shape, device)
    lse = Buffer.new(shape[:2], torch.float32, device) if return_lse else None
    result, allows_fp8 = Result(out, lse, sink, gate), precision is not None
    job = Attention(q, *source[:5], mask, scale, softcap, batch_invariant, result, allows_fp8, *source[5:], extra)
    return Checked(job, (out, lse), bound.limit, fits)


def _readable(program: Program, source: Source) -> Source:
    return source._replace(rows=source.rows.map(program.dense), indices=program.dense(source.indices))


def prepare_attention(program: Program, job: Attention) -> None:
    if not job.rows.size:
        return
    # An unaligned tensor would get another kernel, and so other bits.
    readable, (out, lse, sink, gate) = program.aligned if job.batch_invariant else program.dense, job.result
    if job.batch_invariant and not out.is_aligned():
        out = program.scratch(out.shape, out.dtype)
    result = Result(out, lse, program.dense(sink), readable(gate))
    source, extra = _readable(program, job.source), job.extra and _readable(program, job.extra)
    program.run(ATTEND, job.over(source)._replace(q=readable(job.q), result=result, extra=extra))
    if out is not job.result.out:
        program.call(Tensor.copy_, job.result.out, out)


SPARSE_ATTENTION = Operation("sparse_attention", check_attention, prepare_attention, results=2, writes="out")
PAGED_ATTENTION = Operation("paged_attention", check_attention, prepare_attention, results=2, writes="out")


def merge_attention(outs: Tensor, lses: Tensor, *, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of tokens into `(out, lse)`. Parts with an infinite `lse` are ignored.

    Args:
        outs: `[parts, T, H, dim]`, each computed without a sink.
        lses: `[parts, T, H]`, natural logs.
        sink: `[H]`, as in `sparse_attention`.
    """
    out, lse = _MERGE_ATTENTION(outs, lses, sink)
    return out, lse


def _check_merge(outs: Buffer, lses: Buffer, sink: Buffer | None) -> Checked[Merging]:
    expect_tensor("outs", outs, FLOATS, ("parts", "T", "H", "dim"))
    expect_int("the dim of outs", outs.shape[3], 1, MAX_HEAD_DIM)
    expect_tensor("lses", lses, FLOATS, outs.shape[:3], outs.device)
    expect_optional("sink", sink, FLOATS, (outs.shape[2],), outs.device)
    out = Buffer.new(outs.shape[1:], outs.dtype, outs.device)
    lse = Buffer.new(outs.shape[1:3], torch.float32, outs.device)
    return Checked(Merging(outs, lses, Result(out, lse, sink)), (out, lse))


def _prepare_merge(program: Program, job: Merging) -> None:
    if job.result.out.numel():
        result = job.result._replace(sink=program.dense(job.result.sink))
        program.run(MERGE, Merging(program.dense(job.outs), job.lses, result))


_MERGE_ATTENTION = Operation("merge_attention", _check_merge, _prepare_merge, results=2)
