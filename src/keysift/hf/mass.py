"""Selection for attention with no indexer: the tokens that get the most from a KV head's query heads together."""

import torch
from torch import Tensor

import keysift
from keysift import Rows, Store
from keysift.hf.options import Options

# This many logits are held at a time, or one row's if that is more.
MOST_LOGITS = 1 << 25


def _exact_mass(queries: Tensor, keys: Store, each_head: Rows, group: int, scale: float) -> Tensor:
    logits = keysift.index_scores(queries, keys, each_head, relu=False).mul_(scale)
    return logits.softmax(-1).unflatten(0, (-1, group)).sum(1)


def _hierarchical_mass(
    queries: Tensor, keys: Store, each_head: Rows, group: int, scale: float, pooled: Store, options: Options
) -> Tensor:
    """Each query head finds its own tokens. In a sum of logits, the others would drown one head's strong match."""
    assert options.block_topk is not None
    assert each_head.max_length is not None
    positions, logits = keysift.hisa_select(
        queries,
        keys,
        each_head,
        options.k,
        block_size=options.block_size,
        block_topk=options.block_topk,
        pooled=pooled,
        relu=False,
        return_scores=True,
    )
    positions = positions.clamp_(min=0).long().unflatten(0, (-1, group))  # padding adds 0 to position 0
    weights = logits.mul_(scale).softmax(-1).unflatten(0, (-1, group))
    mass = weights.new_zeros(len(weights), queries.shape[1], each_head.max_length)
    for head in range(group):  # one at a time, so that the order of addition is fixed
        mass.scatter_add_(2, positions[:, head], weights[:, head])
    return mass


def _kept_positions(starts: Tensor, ends: Tensor, options: Options) -> Tensor:
    first = starts[:, None] + torch.arange(options.keep_first, device=starts.device)
    last = ends[:, None] - torch.arange(1, options.keep_last + 1, device=starts.device)
    return torch.cat([first, last], 1)


def heaviest(q: Tensor, keys: Store, pooled: Store | None, rows: Rows, options: Options, scale: float) -> Tensor:
    """`[T, KV heads, k]` positions. It is exact unless `pooled` keys are given."""
    assert rows.sequences is not None
    assert rows.max_length is not None
    kv_heads = keys.data.shape[2]
    group, count = q.shape[1] // kv_heads, max(MOST_LOGITS // (q.shape[1] * rows.max_length), 1)
    all_starts = torch.zeros_like(rows.ends) if rows.starts is None else rows.starts
    indices = rows.ends.new_empty((len(q), kv_heads, options.k))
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
        if pooled is None:
            mass = _exact_mass(queries, keys, each_head, group, scale).flatten(0, 1)
        else:
            mass = _hierarchical_mass(queries, keys, each_head, group, scale, pooled, options).flatten(0, 1)

        starts, ends = spans[:2].repeat_interleave(kv_heads, 1)
        mass.scatter_(1, _kept_positions(starts, ends, options).clamp_(0, rows.max_length - 1), torch.inf)
        out = indices[part].flatten(0, 1)
        keysift.topk(mass, options.k, lengths=ends - starts, starts=starts, offsets=starts, out=out)
    return indices
