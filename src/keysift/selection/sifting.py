"""Exact selection on Hopper that keeps scores out of memory when they outgrow L2. See docs/kernels/select.md."""

import math

import torch
from torch import Tensor

from keysift.device.backend import L2_BYTES
from keysift.device.layout import ceil_div
from keysift.device.lookup import pieces
from keysift.ranking import hopper as ranking
from keysift.ranking.plan import CAPACITY
from keysift.recording import new_tensor
from keysift.scoring import hopper as scoring
from keysift.scoring.job import Columns, Query, Scoring
from keysift.selection.job import ranking_of, with_ranges
from keysift.selection.matrix import best_columns
from keysift.selection.plan import Pieces, plan_pieces
from keysift.store import Tokens

_L2_SCORES = L2_BYTES // 4
_STRIDE = 64  # tokens to a sample
_LEAST_LENGTH = 3 * CAPACITY  # below this, lists are hardly shorter than rows
_MOST_LIST_BYTES = 1 << 34  # the kernel numbers entries in 32 bits
_LEAST_PIECE = 512  # cutting rows any finer does not repay the extra launches


def _depth(k: int) -> int:
    """The threshold's rank among the samples. The best `k` scores hold that many under once in a billion rows."""
    expected = k / _STRIDE
    return math.ceil(expected + 6 * math.sqrt(expected) + 8)


def _best_samples(query: Query, keys: Tokens, depth: int, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Also sets each row's first count in `sizes` to 0."""
    count, device = query.rows.size, query.q.device
    blocks, scores = (new_tensor((count, depth), dtype, device) for dtype in (torch.int32, torch.float32))
    samples = new_tensor((count, 1, ceil_div(query.rows.limit // _STRIDE, 32) * 32), torch.float32, device)
    job = with_ranges(Scoring(query, keys, samples, Columns.SAMPLED_TOKENS, _STRIDE))
    scoring.launch(job, scoring.Sifting(blocks, scores, _STRIDE, None, sizes), least_scores=_L2_SCORES + 1)
    ranking.rank(ranking_of(job, blocks, scores))
    return blocks, scores


def _sift_and_rank(query: Query, keys: Tokens, indices: Tensor, values: Tensor | None, retry_ends: Tensor) -> None:
    """Only the GPU knows the lengths. If L2 can hold their scores after all, every row is left to the retry."""
    (count, k), device = indices.shape, indices.device
    sizes = new_tensor((count, 32), torch.int32, device)
    blocks, scores = _best_samples(query, keys, _depth(k), sizes)
    lists = new_tensor((count, CAPACITY, 2), torch.int32, device)
    job = with_ranges(Scoring(query, keys, scores[:, :1, None].expand(count, 1, query.rows.limit)))
    scoring.launch(job, scoring.Sifting(blocks, scores, _STRIDE, lists, sizes), least_scores=_L2_SCORES + 1)
    ranking.rank_lists(ranking_of(job, indices, values), lists, sizes, retry_ends)


def _retry(query: Query, keys: Tokens, piece: Pieces, indices: Tensor, values: Tensor | None) -> None:
    """Through a matrix of scores. Nearly always, either every end is 0 or the rows are short and L2 holds them all."""
    scratch = new_tensor((min(piece.rows, len(indices)), 1, piece.columns), torch.float32, indices.device)
    for part in pieces(len(indices), piece.rows):
        job = with_ranges(Scoring(query.cut(part), keys, scratch[: part.stop - part.start]))
        best = ranking_of(job, indices[part], None if values is None else values[part])._replace(discardable=True)
        scoring.launch(job._replace(discarded=ranking.discards(best)), least_scores=1)
        ranking.rank(best, job.query.rows.ends)


def flat(query: Query, keys: Tokens, scratch_bytes: int, indices: Tensor, values: Tensor | None) -> bool:
    (count, groups, k), limit = indices.shape, query.rows.limit
    if count * limit <= _L2_SCORES or groups > 1 or query.q.shape[1] <= 16 or not scoring.covers(query, keys):
        return False
    if limit < _LEAST_LENGTH:
        best_columns(query, keys, min(scratch_bytes, L2_BYTES), indices, values)
        return True
    # A row needs room for its samples, and then for its list.
    piece = plan_pieces(count, 1, max(limit // _STRIDE, 2 * CAPACITY), k, min(scratch_bytes, _MOST_LIST_BYTES))
    retry_piece = plan_pieces(piece.rows, 1, limit, k, scratch_bytes)
    fits = piece.rows >= min(count, _LEAST_PIECE) and retry_piece.columns >= limit
    if k > CAPACITY // 4 or not fits:
        return False
    for part in pieces(count, piece.rows):
        cut, best = query.cut(part), (indices[part, 0], None if values is None else values[part, 0])
        # It is made first, so that in a replay the lists and the retry's matrix can share the memory after it.
        retry_ends = new_tensor((cut.rows.size,), torch.int32, indices.device)
        _sift_and_rank(cut, keys, *best, retry_ends)
        _retry(cut._replace(rows=cut.rows._replace(ends=retry_ends)), keys, retry_piece, *best)
    return True
