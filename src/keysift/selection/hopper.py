"""Exact selection for a prefill on Hopper, with no matrix of scores. See docs/kernels/select.md."""

import math

import torch
from torch import Tensor

from keysift.device.layout import ceil_div
from keysift.device.lookup import pieces
from keysift.ranking import hopper as ranking
from keysift.ranking.job import Ranking
from keysift.ranking.plan import CAPACITY
from keysift.scoring import hopper as scoring
from keysift.scoring.job import Columns, Query, Scoring
from keysift.selection.plan import plan_pieces
from keysift.store import Tokens

_STRIDE = 64  # tokens to a sample
_LEAST_LENGTH = 3 * CAPACITY  # below this, lists are hardly shorter than rows
_MOST_LIST_BYTES = 1 << 34  # the kernel numbers entries in 32 bits
_LEAST_ROWS = 512  # fewer do not repay the extra launches


def _depth(k: int) -> int:
    """The bar is the so-manyth best sample. The best `k` scores hold that many less than once in a billion rows."""
    expected = k / _STRIDE
    return math.ceil(expected + 6 * math.sqrt(expected) + 8)


def _ranges(query: Query) -> Tensor:
    return torch.empty((3, query.rows.size), dtype=torch.int32, device=query.q.device)


def _score_and_rank(job: Scoring, indices: Tensor, values: Tensor | None, wanted: Tensor | None = None) -> None:
    ranges = _ranges(job.query)
    scoring.launch(job._replace(ranges=ranges), seldom=wanted is not None)
    ranking.rank(Ranking(job.out[:, 0], indices, values, ranges[1], ranges[0], ranges[2], skip_absent=True), wanted)


def _best_samples(query: Query, keys: Tokens, depth: int) -> tuple[Tensor, Tensor]:
    blocks = torch.empty((query.rows.size, depth), dtype=torch.int32, device=query.q.device)
    scores = torch.empty_like(blocks, dtype=torch.float32)
    samples = scores.new_empty(query.rows.size, 1, ceil_div(query.rows.limit // _STRIDE, 4) * 4)
    _score_and_rank(Scoring(query, keys, samples, Columns.SAMPLED_TOKENS, _STRIDE), blocks, scores)
    return blocks, scores


def _sift_and_rank(query: Query, keys: Tokens, indices: Tensor, values: Tensor | None) -> Tensor:
    """Gives the ends of the rows that are still to be done, and 0 for the others."""
    count, k = indices.shape
    sizes, ranges = indices.new_zeros(count, 32), _ranges(query)
    blocks, scores = _best_samples(query, keys, _depth(k))
    lists, unwritten = indices.new_empty(count, CAPACITY, 2), scores[:, :1, None].expand(count, 1, query.rows.limit)
    scoring.launch(
        Scoring(query, keys, unwritten, ranges=ranges), scoring.Sifting(blocks, scores, _STRIDE, lists, sizes)
    )
    return ranking.rank_lists(lists, sizes, ranges, indices, values)


def _retry(query: Query, keys: Tokens, scratch_bytes: int, indices: Tensor, values: Tensor | None) -> None:
    """Through a matrix of scores. Nearly always every end is 0, and the kernels return at once."""
    piece = plan_pieces(len(indices), 1, query.rows.limit, indices.shape[1], scratch_bytes)
    scratch = torch.empty((piece.rows, 1, piece.columns), dtype=torch.float32, device=indices.device)
    for part in pieces(len(indices), piece.rows):
        job = Scoring(query.cut(part), keys, scratch[: part.stop - part.start])
        _score_and_rank(job, indices[part], None if values is None else values[part], job.query.rows.ends)


def flat(query: Query, keys: Tokens, scratch_bytes: int, indices: Tensor, values: Tensor | None) -> bool:
    (count, groups, k), rows = indices.shape, query.rows
    if rows.query_length < _LEAST_ROWS or rows.limit < _LEAST_LENGTH or groups > 1 or query.q.shape[1] <= 16:
        return False
    # A row needs room for its samples, and then for its list.
    piece = plan_pieces(count, 1, max(rows.limit // _STRIDE, 2 * CAPACITY), k, min(scratch_bytes, _MOST_LIST_BYTES))
    if k > CAPACITY // 4 or piece.rows < _LEAST_ROWS or not scoring.covers(query, keys):
        return False
    for part in pieces(count, piece.rows):
        cut, best = query.cut(part), (indices[part, 0], None if values is None else values[part, 0])
        retry_ends = _sift_and_rank(cut, keys, *best)
        _retry(cut._replace(rows=cut.rows._replace(ends=retry_ends)), keys, scratch_bytes, *best)
    return True
