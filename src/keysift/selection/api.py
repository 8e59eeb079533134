"""`select`, `hisa_select` and `qsa_select`."""

from typing import Any

import torch
from torch import Tensor

from keysift.arguments import INTEGERS, MAX_K, expect_int, expect_tensor
from keysift.device.layout import ceil_div
from keysift.device.operator import operator
from keysift.device.replay import replayed
from keysift.quant.pooling import MAX_BLOCK_SIZE, pooled_shape, pooled_tokens
from keysift.recording import new_tensor
from keysift.rows import BoundRows, Rows, bind
from keysift.scoring.api import expect_query, make_query
from keysift.selection import compose
from keysift.selection.plan import DEFAULT_SCRATCH_BYTES, MIN_SCRATCH_BYTES
from keysift.store import Store, Tokens, tokens_of


def _expect_scratch(max_scratch_bytes: int) -> None:
    expect_int("max_scratch_bytes", max_scratch_bytes, MIN_SCRATCH_BYTES, 1 << 40)


def _new_selection(
    q: Tensor, keys: Tokens, k: int, keep_first: int, keep_last: int, return_scores: bool
) -> tuple[Tensor, Tensor | None]:
    expect_int("k", k, 1, MAX_K)
    expect_int("keep_first", keep_first, 0, MAX_K)
    expect_int("keep_last", keep_last, 0, MAX_K)
    if keep_first + keep_last > k:
        raise ValueError(f"keep_first + keep_last is {keep_first + keep_last}; it must fit in k, which is {k}")
    indices = new_tensor((q.shape[0], keys.heads, k), torch.int32, q.device)
    return indices, new_tensor(indices.shape, torch.float32, q.device) if return_scores else None


@operator("indices", "values")
def _select(
    q: Tensor,
    keys: Tokens,
    rows: BoundRows,
    weights: Tensor | None,
    relu: bool,
    batch_invariant: bool,
    keep_first: int,
    keep_last: int,
    scratch_bytes: int,
    indices: Tensor,
    values: Tensor | None,
) -> None:
    if rows.size:
        query = make_query(q, weights, rows, relu, batch_invariant, keep_first, keep_last)
        compose.flat(query, keys, scratch_bytes, indices, values)


@replayed
def select(
    q: Tensor,
    keys: Store | Tensor,
    rows: Rows,
    k: int,
    *,
    weights: Tensor | None = None,
    relu: bool = True,
    keep_first: int = 0,
    keep_last: int = 0,
    return_scores: bool = False,
    batch_invariant: bool = False,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Any:
    """The exact top `k` of `index_scores` over each row's range, as int32 `[T, G, k]`: ascending positions, then `-1`.

    Ties go to the lower position. A token on an absent page is never selected.

    Args:
        q, keys, weights, relu, batch_invariant: as in `index_scores`.
        keep_first, keep_last: this many positions at each end of the range score `+inf`. They must fit in `k`.
        return_scores: return `(indices, float32 scores)`, with `-inf` at the padding.
        max_scratch_bytes: the most temporary memory to use, from 1 MiB. The result does not depend on it.
    """
    tokens = tokens_of("keys", keys)
    bound = bind(rows, "keys", tokens)
    expect_query(q, weights, "keys", tokens, bound)
    _expect_scratch(max_scratch_bytes)
    indices, values = _new_selection(q, tokens, k, keep_first, keep_last, return_scores)
    options = (bool(relu), bool(batch_invariant), keep_first, keep_last, max_scratch_bytes)
    _select(q, tokens, bound, weights, *options, indices, values)
    return (indices, values) if return_scores else indices


@operator("indices", "values")
def _hisa_select(
    q: Tensor,
    keys: Tokens,
    pooled: Tokens | None,
    rows: BoundRows,
    weights: Tensor | None,
    relu: bool,
    batch_invariant: bool,
    keep_first: int,
    keep_last: int,
    scratch_bytes: int,
    block_size: int,
    block_topk: int,
    indices: Tensor,
    values: Tensor | None,
) -> None:
    if rows.size:
        query = make_query(q, weights, rows, relu, batch_invariant, keep_first, keep_last)
        compose.hierarchical(query, keys, pooled, block_size, block_topk, scratch_bytes, indices, values)


def _most_forced_blocks(rows: Rows, block_size: int, keep_first: int, keep_last: int) -> int:
    first, last = max(keep_first, 1), max(keep_last, 1)
    leading = ceil_div(first, block_size) if rows.starts is None else ceil_div(first - 1, block_size) + 1
    return leading + ceil_div(last - 1, block_size) + 1


@replayed
def hisa_select(
    q: Tensor,
    keys: Store | Tensor,
    rows: Rows,
    k: int,
    *,
    block_size: int = 128,
    block_topk: int = 64,
    pooled: Store | Tensor | None = None,
    weights: Tensor | None = None,
    relu: bool = True,
    keep_first: int = 0,
    keep_last: int = 0,
    return_scores: bool = False,
    batch_invariant: bool = False,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Any:
    """Approximate `select`: chooses blocks by their mean keys, and then tokens inside those (HISA, arXiv 2603.28458).

    Of the blocks that touch a row's range it keeps the first, the last, any with a kept position, and then those that
    score best. A range that touches at most `block_topk` blocks gets `select`'s answer.

    Args:
        block_size: block `j` is positions `[j * block_size, (j + 1) * block_size)`.
        block_topk: how many blocks to keep. It must cover the forced ones.
        pooled: what `pool_keys` maintains. Without it the call pools, which reads every key and needs room for the
            pooled keys beside `max_scratch_bytes`.

    The other arguments and the result are as in `select`.
    """
    tokens = tokens_of("keys", keys)
    bound = bind(rows, "keys", tokens)
    expect_query(q, weights, "keys", tokens, bound)
    _expect_scratch(max_scratch_bytes)
    pooled_shape(tokens, block_size)
    means = None if pooled is None else pooled_tokens("pooled", pooled, tokens, block_size)
    indices, values = _new_selection(q, tokens, k, keep_first, keep_last, return_scores)
    expect_int("block_topk", block_topk, 1, MAX_K)
    forced = min(_most_forced_blocks(rows, block_size, keep_first, keep_last), ceil_div(bound.limit, block_size))
    if block_topk < forced:
        raise ValueError(
            f"block_topk is {block_topk}; it must be at least {forced}, for the first, last and kept blocks"
        )
    options = (bool(relu), bool(batch_invariant), keep_first, keep_last, max_scratch_bytes)
    _hisa_select(q, tokens, means, bound, weights, *options, block_size, block_topk, indices, values)
    return (indices, values) if return_scores else indices


@operator("indices")
def _qsa_select(
    q: Tensor,
    block_keys: Tokens,
    rows: BoundRows,
    block_offsets: Tensor | None,
    block_size: int,
    block_topk: int,
    batch_invariant: bool,
    scratch_bytes: int,
    indices: Tensor,
) -> None:
    if rows.size:
        if block_offsets is not None:
            rows = rows._replace(offsets=block_offsets.long() * block_size)
        query = make_query(q, None, rows, True, batch_invariant)
        compose.whole_blocks(query, block_keys, block_size, block_topk, scratch_bytes, indices)


@replayed
def qsa_select(
    q: Tensor,
    block_keys: Store | Tensor,
    rows: Rows,
    *,
    block_size: int = 4,
    block_topk: int = 512,
    block_offsets: Tensor | None = None,
    batch_invariant: bool = False,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Tensor:
    """Qwen's selector, as int32 `[T, G, block_topk * block_size + block_size - 1]`: ascending positions, then `-1`.

    A row ranks the complete blocks inside its range (unit weights, ReLU). It gets all tokens of the best `block_topk`,
    and the `ends % block_size` tokens after the last complete block. Tokens on absent pages are left out.

    Args:
        block_keys: one key per complete block. Paged, it shares the page table of `rows`, which counts tokens, so
            its pages hold `page_size / block_size` entries.
        block_offsets: packed, where each sequence's entries begin; by default `offsets // block_size`.

    The other arguments are as in `select`.
    """
    tokens = tokens_of("block_keys", block_keys)
    expect_int("block_size", block_size, 1, MAX_BLOCK_SIZE)
    expect_int("block_topk", block_topk, 1, MAX_K)
    bound = bind(rows, "block_keys", tokens, tokens_per_entry=block_size)
    expect_query(q, None, "block_keys", tokens, bound)
    _expect_scratch(max_scratch_bytes)
    if block_offsets is not None:
        if bound.offsets is None:
            raise ValueError("block_offsets is given, but rows has no offsets; it is only for packed sequences")
        expect_tensor("block_offsets", block_offsets, INTEGERS, bound.offsets.shape, q.device)
    shape = (bound.size, tokens.heads, block_topk * block_size + block_size - 1)
    indices = new_tensor(shape, torch.int32, q.device)
    options = (block_size, block_topk, bool(batch_invariant), max_scratch_bytes)
    _qsa_select(q, tokens, bound, block_offsets, *options, indices)
    return indices
