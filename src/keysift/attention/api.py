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
from keysift.attention.job import Attention, Result
from keysift.device.backend import dispatch
from keysift.device.layout import dense_last_axis
from keysift.device.operator import operator
from keysift.device.replay import replayed
from keysift.recording import new_tensor
from keysift.rows import BoundRows, Rows, bind, max_length_of
from keysift.store import KVCache, Store, Tokens, tokens_of

MAX_HEAD_DIM = 512
MAX_ROPE_DIM = 128


@operator("out", "lse")
def _attention(
    q: Tensor,
    k: Tokens,
    v: Tokens | None,
    rope: Tokens | None,
    rows: BoundRows,
    indices: Tensor | None,
    mask: Tensor | None,
    scale: float,
    softcap: float | None,
    batch_invariant: bool,
    sink: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    if rows.size:
        result = Result(out, lse, dense_last_axis(sink), dense_last_axis(gate))
        q, rows, indices = dense_last_axis(q), rows.contiguous(), dense_last_axis(indices)
        job = Attention(q, k, v, rope, rows, indices, mask, scale, softcap, batch_invariant, result)
        dispatch("attention", "attend", q.device, job)


def _stores(kv: KVCache | Store | Tensor) -> tuple[Tokens, Tokens | None, Tokens | None]:
    if not isinstance(kv, KVCache | Store | Tensor):
        raise TypeError(f"kv is a {type(kv).__name__}; it must be a keysift.KVCache")
    kv = kv if isinstance(kv, KVCache) else KVCache(kv)
    k = tokens_of("kv.k", kv.k)
    v = None if kv.v is None else tokens_of("kv.v", kv.v)
    rope = None if kv.rope is None else tokens_of("kv.rope", kv.rope)
    for name, store, limit in (("k", k, MAX_HEAD_DIM), ("v", v, MAX_HEAD_DIM), ("rope", rope, MAX_ROPE_DIM)):
        if store is not None:
            expect_int(f"the dim of kv.{name}", store.dim, 1, limit)
    return k, v, rope


def _expand_mask(mask: Tensor, shape: tuple[int, int, int], device: torch.device) -> Tensor:
    expect_tensor("mask", mask, FLOATS, None, device)
    fits = mask.ndim <= 3
    for size, wanted in zip(mask.shape[::-1], shape[::-1], strict=False):
        fits = fits and (size == 1 or size == wanted)
    if not fits:
        raise ValueError(f"mask has shape {list(mask.shape)}; it must broadcast to [T, H, max_length], {list(shape)}")
    return mask.expand(shape)


def _attend(
    q: Tensor,
    kv: KVCache,
    rows: Rows,
    indices: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    sink: Tensor | None,
    softcap: float | None,
    gate: Tensor | None,
    return_lse: bool,
    batch_invariant: bool,
    out: Tensor | None,
) -> Any:
    k, v, rope = _stores(kv)
    bound, device = bind(rows, "kv", k), k.data.device
    expect_tensor("q", q, FLOATS, (bound.size, "heads", k.dim + (0 if rope is None else rope.dim)), device)
    heads = q.shape[1]
    if heads == 0 or heads % k.heads:
        raise ValueError(f"q has {heads} heads; that must be a positive multiple of the {k.heads} heads of kv")
    if indices is not None:
        expect_tensor("indices", indices, INTEGERS, (bound.size, "1 or KV heads", "width"), device)
        if indices.shape[1] != 1 and indices.shape[1] != k.heads:
            raise ValueError(f"indices has {indices.shape[1]} heads; it must have 1, or {k.heads} as kv does")
        expect_int("the width of indices", indices.shape[2], 0, MAX_LENGTH)
    if mask is not None:
        mask = _expand_mask(mask, (bound.size, heads, max_length_of(rows, bound)), device)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    expect_number("scale", scale)
    if softcap is not None:
        expect_number("softcap", softcap, positive=True)
        softcap = float(softcap)
    shape = (bound.size, heads, (k if v is None else v).dim)
    expect_optional("sink", sink, FLOATS, (heads,), device)
    expect_optional("gate", gate, FLOATS, shape, device)
    out = output(out, (q.dtype, torch.float32), shape, device)
    lse = new_tensor(shape[:2], torch.float32, device) if return_lse else None
    _attention(q, k, v, rope, bound, indices, mask, float(scale), softcap, bool(batch_invariant), sink, gate, out, lse)
    return (out, lse) if return_lse else out


@replayed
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
) -> Any:
    """Attention over chosen positions, as `[T, H, dim of v]` in `q`'s dtype. A row with none valid gives zeros.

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
    """
    expect_tensor("indices", indices, INTEGERS, None)
    return _attend(q, kv, rows, indices, None, scale, sink, softcap, gate, return_lse, batch_invariant, out)


@replayed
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
) -> Any:
    """Dense attention over every position that a row sees, in a paged or packed store.

    Args:
        mask: added to the logits, after `softcap`. It broadcasts to `[T, H, max_length]`.

    The other arguments and the result are as in `sparse_attention`.
    """
    return _attend(q, kv, rows, None, mask, scale, sink, softcap, gate, return_lse, batch_invariant, out)


@operator("out", "lse")
def _merge_attention(outs: Tensor, lses: Tensor, sink: Tensor | None, out: Tensor, lse: Tensor) -> None:
    if out.numel():
        result = Result(out, lse, dense_last_axis(sink))
        dispatch("attention", "merge", outs.device, dense_last_axis(outs), lses, result)


def merge_attention(outs: Tensor, lses: Tensor, *, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of tokens into `(out, lse)`. Parts with an infinite `lse` are ignored.

    Args:
        outs: `[parts, T, H, dim]`, each computed without a sink.
        lses: `[parts, T, H]`, natural logs.
        sink: `[H]`, as in `sparse_attention`.
    """
    expect_tensor("outs", outs, FLOATS, ("parts", "T", "H", "dim"))
    expect_int("the dim of outs", outs.shape[3], 1, MAX_HEAD_DIM)
    expect_tensor("lses", lses, FLOATS, outs.shape[:3], outs.device)
    expect_optional("sink", sink, FLOATS, (outs.shape[2],), outs.device)
    out = outs.new_empty(outs.shape[1:])
    lse = outs.new_empty(outs.shape[1:3], dtype=torch.float32)
    _merge_attention(outs, lses, sink, out, lse)
    return out, lse
