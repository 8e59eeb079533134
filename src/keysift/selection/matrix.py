"""Each row's best columns through a matrix of scores, in pieces that fit in the scratch."""

import math

import torch
from torch import Tensor

from keysift.device.layout import ceil_div
from keysift.device.lookup import pieces
from keysift.ranking.job import discards, rank
from keysift.ranking.merge import merge
from keysift.recording import new_tensor
from keysift.scoring.job import COLUMN_ALIGNMENT, Columns, Query, Scoring, score
from keysift.selection.job import ranking_of, with_ranges
from keysift.selection.plan import plan_pieces
from keysift.store import Tokens


def _score_and_rank(job: Scoring, indices: Tensor, values: Tensor | None) -> None:
    job = with_ranges(job)
    ranking = ranking_of(job, indices, values)
    score(job._replace(discarded=discards(ranking)))
    rank(ranking)


def _score_and_rank_in_windows(job: Scoring, width: int, indices: Tensor, values: Tensor | None) -> None:
    """For a row too long for the scratch: each window's winners are merged with the best so far."""
    k = indices.shape[1]
    pair = indices.new_full((indices.shape[0], 2 * k), -1)
    pair_values = torch.zeros_like(pair, dtype=torch.float32)
    for first in range(0, width, job.out.shape[2]):
        _score_and_rank(job._replace(first_column=first), pair[:, k:], pair_values[:, k:])
        merge(pair, pair_values, pair[:, :k], pair_values[:, :k])
    indices.copy_(pair[:, :k])
    if values is not None:
        values.copy_(pair_values[:, :k])


def best_columns(
    query: Query,
    keys: Tokens,
    scratch_bytes: int,
    indices: Tensor,
    values: Tensor | None = None,
    columns: Columns = Columns.TOKENS,
    block_size: int = 1,
    blocks: Tensor | None = None,
) -> None:
    """Fills `indices`, which is `[T, G, k]`, with each row's best columns."""
    count, groups, k = indices.shape
    width = ceil_div(query.rows.limit, block_size) if blocks is None else blocks.shape[2] * block_size
    piece = plan_pieces(count, groups, width, k, scratch_bytes)
    if blocks is not None and piece.columns < width:
        step = math.lcm(COLUMN_ALIGNMENT, block_size)  # a window of listed tokens holds whole blocks
        piece = piece._replace(columns=max(piece.columns // step, 1) * step)
    scratch = new_tensor((piece.rows, groups, piece.columns), torch.float32, indices.device)
    whole = Scoring(query, keys, scratch, columns, block_size, blocks)
    for part in pieces(count, piece.rows):
        job, best, best_values = whole, indices, values
        if piece.rows < count:
            job = whole._replace(
                query=query.cut(part),
                out=scratch[: part.stop - part.start],
                blocks=None if blocks is None else blocks[part],
            )
            best, best_values = indices[part], None if values is None else values[part]
        best, best_values = best.flatten(0, 1), None if best_values is None else best_values.flatten(0, 1)
        if piece.columns >= width:
            _score_and_rank(job, best, best_values)
        else:
            _score_and_rank_in_windows(job, width, best, best_values)
