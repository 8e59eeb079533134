"""Exact selection on Hopper that keeps the scores of long rows out of memory. See docs/kernels/select.md."""

import math
from functools import partial

import torch

from keysift.buffer import Buffer
from keysift.ranking import tuned as ranking
from keysift.ranking.plan import CAPACITY
from keysift.rows import BoundRows
from keysift.runtime.backend import L2_BYTES
from keysift.runtime.program import Program, require
from keysift.scoring import tuned as scoring
from keysift.scoring.job import Columns, Scoring
from keysift.selection import flat
from keysift.selection.job import Selection, ranking_of, with_ranges
from keysift.selection.plan import plan_pieces
from keysift.sizes import ceil_div, pieces, round_length

_L2_SCORES = L2_BYTES // 4
_STRIDE = 64  # tokens to a sample
_LEAST_LENGTH = 48 << 10  # of the rows, on average. Shorter ones are faster through a matrix.
# A decode step's rows are often far shorter than its `max_length`, and its scores are a small part of its traffic.
_LEAST_DECODE_LIMIT = 256 << 10
_LEAST_MIXED_SCORES = 1 << 28  # that several sequences may have. Their `max_length` is often one decode row's.
_LEAST_PREFILL_ROWS = 16  # to a sequence
_MOST_LIST_BYTES = 1 << 34  # the kernel numbers entries in 32 bits
_LEAST_PIECE = 512  # cutting rows any finer does not repay the extra launches


def _depth(k: int) -> int:
    """The threshold's rank among the samples. The best `k` scores hold that many under once in a billion rows."""
    expected = k / _STRIDE
    return math.ceil(expected + 6 * math.sqrt(expected) + 8)


def _least_scores(rows: int) -> int:
    """That so many rows must have in all, to be sifted."""
    return min(max(_L2_SCORES + 1, rows * _LEAST_LENGTH), scoring.MOST_COUNTED)


def _sift_and_rank(program: Program, job: Selection, width: int, retry_ends: Buffer) -> None:
    """Only the GPU knows the lengths. If they are short after all, every row is left to the retry."""
    count, _, k = job.indices.shape
    least, plain = _least_scores(count), partial(Scoring, job.query, job.keys, packing=job.packing)
    blocks, scores = (program.scratch((count, 1, _depth(k)), dtype) for dtype in (torch.int32, torch.float32))
    sifting = scoring.Sifting(blocks, scores, _STRIDE, None, program.scratch((count, 32), torch.int32))
    samples = program.scratch((count, 1, ceil_div(width // _STRIDE, 32) * 32), torch.float32)
    sample = with_ranges(program, plain(samples, samples.shape[2], Columns.SAMPLED_TOKENS, _STRIDE))
    scoring.score(program, sample, sifting, least_scores=least)
    ranking.rank(program, ranking_of(sample, blocks, scores))

    lists = program.scratch((count, CAPACITY, 2), torch.int32)
    sift = with_ranges(program, plain(scores.as_strided((count, 1, width), (0, 0, 0)), width))
    scoring.score(program, sift, sifting._replace(lists=lists), least_scores=least)
    ranking.rank_lists(program, ranking_of(sift, job.indices, job.values), lists, sifting.sizes, retry_ends)


def _least_limit(rows: BoundRows) -> int:
    """The `max_length` past which sifting may pay."""
    least = max(_L2_SCORES // rows.size, _LEAST_LENGTH)
    if rows.query_length < _LEAST_PREFILL_ROWS:
        return max(least, _LEAST_DECODE_LIMIT)
    return max(least, min(_LEAST_MIXED_SCORES // rows.size, _LEAST_DECODE_LIMIT)) if rows.sequence_count > 1 else least


def select(program: Program, job: Selection) -> None:
    count, groups, k = job.indices.shape
    require(groups == 1 and job.query.q.shape[1] > 16 and program.length.exceeds(_least_limit(job.query.rows)))
    scoring.require_covered(job.query, job.keys)
    # A row needs room for its samples, and then for its list.
    width = program.length.ask(round_length)
    piece = plan_pieces(count, 1, max(width // _STRIDE, 2 * CAPACITY), k, min(job.scratch_bytes, _MOST_LIST_BYTES))
    retry_piece = plan_pieces(piece.rows, 1, width, k, job.scratch_bytes)
    require(k <= CAPACITY // 4 and piece.rows >= min(count, _LEAST_PIECE) and retry_piece.columns >= width)
    job = flat.try_packed(program, job, retry_piece, _least_scores(count) - 1)
    for cut in map(job.cut, pieces(count, piece.rows)):
        retry_ends = program.scratch((cut.query.rows.size,), torch.int32)
        _sift_and_rank(program, cut, width, retry_ends)
        again = cut._replace(query=cut.query._replace(rows=cut.query.rows._replace(ends=retry_ends)))
        flat.in_pieces(program, again, retry_piece, is_retry=True)
