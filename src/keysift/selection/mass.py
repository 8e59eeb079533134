"""Selection for attention with no indexer: the tokens that get the most from a KV head's query heads together."""

from typing import NamedTuple

import torch
from torch import Tensor

from keysift.ranking.api import topk
from keysift.rows import Rows
from keysift.scoring.api import index_scores
from keysift.selection.api import hisa_select
from keysift.store import Store

# This many logits are held at a time, or one row's if that is more.
MOST_LOGITS = 1 << 25


class Blocks(NamedTuple):
    """The arguments with which `hisa_select` finds each query head's candidates."""

    pooled: Store
    block_size: int
    block_topk: int


def _exact_mass(queries: Tensor, keys: Store, each_head: Rows, group: int, scale: float) -> Tensor:
    logits = index_scores(queries, keys, each_head, relu=False).mul_(scale)
    return logits.softmax(-1).unflatten(0, (-1, group)).sum(1)


def _hierarchical_mass(
    queries: Tensor, keys: Store, each_head: Rows, group: int, scale: float, k: int, blocks: Blocks
) -> Tensor:
    """Each query head finds its own tokens. In a sum of logits, the others would drown one head's strong match."""
    assert each_head.max_length is not None
    positions, logits = hisa_select(queries, keys, each_head, k, relu=False, return_scores=True, **blocks._asdict())
    positions = positions.clamp_(min=0).long().unflatten(0, (-1, group))  # padding adds 0 to position 0
    weights = logits.mul_(scale).softmax(-1).unflatten(0, (-1, group))
    mass = weights.new_zeros(len(weights), queries.shape[1], each_head.max_length)
    for head in range(group):  # one at a time, so that the order of addition is fixed
        mass.scatter_add_(2, positions[:, head], weights[:, head])
    return mass


def _kept_positions(starts: Tensor, ends: Tensor, keep_first: int, keep_last: int) -> Tensor:
    first = starts[:, None] + torch.arange(keep_first, device=starts.device)
    last = ends[:, None] - torch.arange(1, keep_last + 1, device=starts.device)
    return torch.cat([first, last], 1)


def heaviest(
    q: Tensor, keys: Store, rows: Rows, k: int, scale: float, keep: tuple[int, int], blocks: Blocks | None
) -> Tensor:
    """`[T, KV heads, k]` positions. `keep` is `select`'s two numbers. It is exact unless `blocks` are given."""
    assert rows.sequences is not None
    assert rows.max_length is not None
    kv_heads = keys.data.shape[2]
    group, count = q.shape[1] // kv_heads, max(MOST_LOGITS // (q.shape[1] * rows.max_length), 1)
    all_starts = torch.zeros_like(rows.ends) if rows.starts is None else rows.starts
    indices = rows.ends.new_empty((len(q), kv_heads, k))
    for first in range(0, len(q), count):
        part = slice(first, first + count)
        spans = torch.stack([all_starts[part], rows.ends[part], rows.sequences[part]])
        # Each query head of a group is a row of its own, which keeps their logits apart and reads the keys once.
        starts, ends, sequences = spans.repeat_interleave(group, 1)
        each_head = Rows(
            ends,
            starts=starts,
            sequences=sequences,
            page_table=rows.page_table,
            max_length=rows.max_length,
            max_query_length=group * (rows.max_query_length or len(q)),
        )
        queries = q[part].unflatten(1, (kv_heads, group)).transpose(1, 2).flatten(0, 1)
        if blocks is None:
            mass = _exact_mass(queries, keys, each_head, group, scale).flatten(0, 1)
        else:
            mass = _hierarchical_mass(queries, keys, each_head, group, scale, k, blocks).flatten(0, 1)

        starts, ends = spans[:2].repeat_interleave(kv_heads, 1)
        mass.scatter_(1, _kept_positions(starts, ends, *keep).clamp_(0, rows.max_length - 1), torch.inf)
        out = indices[part].flatten(0, 1)
        topk(mass, k, lengths=ends - starts, starts=starts, offsets=starts, out=out)
    return indices
