"""Each row's best columns through a matrix of scores, in pieces that fit in the scratch."""

import math

import torch
from torch import Tensor

from keysift.buffer import Buffer
from keysift.ranking.kernels import rank
from keysift.ranking.merge import merge
from keysift.ranking.tuned import discards
from keysift.runtime.program import Program
from keysift.scoring.job import COLUMN_ALIGNMENT, Columns, Scoring
from keysift.scoring.kernels import SCORE
from keysift.selection.job import Selection, ranking_of, with_ranges
from keysift.selection.plan import plan_pieces
from keysift.sizes import ceil_div, pieces, round_length


def _score_and_rank(
    program: Program, job: Scoring, indices: Buffer, values: Buffer | None, ranking_bytes: int = 0
) -> None:
    job = with_ranges(program, job)
    ranking = ranking_of(job, indices, values, ranking_bytes)
    program.run(SCORE, job._replace(discarded=discards(program, ranking)))
    rank(program, ranking)


def _score_and_rank_in_windows(
    program: Program, job: Scoring, width: int, indices: Buffer, values: Buffer | None
) -> None:
    """For a row too long for the scratch: each window's winners are merged with the best so far."""
    pair, pair_values = (program.scratch((2, *indices.shape), dtype) for dtype in (torch.int32, torch.float32))
    program.call(Tensor.fill_, pair, -1)
    for first in range(0, width, job.out.shape[2]):
        _score_and_rank(program, job._replace(first_column=first), pair[1], pair_values[1])
        merge(program, pair, pair_values, pair[0].flatten(2), pair_values[0].flatten(2))
    program.call(Tensor.copy_, indices, pair[0])
    if values is not None:
        program.call(Tensor.copy_, values, pair_values[0])


def best_columns(
    program: Program, job: Selection, columns: Columns = Columns.TOKENS, blocks: Buffer | None = None
) -> None:
    """Fills `job.indices` with each row's best columns."""
    (count, groups, k), block_size = job.indices.shape, 1 if columns == Columns.TOKENS else job.block_size
    width = ceil_div(program.length.ask(round_length), block_size) if blocks is None else blocks.shape[2] * block_size
    piece = plan_pieces(count, groups, width, k, job.scratch_bytes)
    if blocks is not None and piece.columns < width:
        step = math.lcm(COLUMN_ALIGNMENT, block_size)  # a window of listed tokens holds whole blocks
        piece = piece._replace(columns=max(piece.columns // step, 1) * step)
    scratch = program.scratch((piece.rows, groups, piece.columns), torch.float32)
    for part in pieces(count, piece.rows):
        cut, out = job.cut(part), scratch[: part.stop - part.start]
        scoring = Scoring(cut.query, job.keys, out, piece.columns, columns, block_size, blocks and blocks[part])
        if piece.columns >= width:
            _score_and_rank(program, scoring, cut.indices, cut.values, job.ranking_bytes)
        else:
            _score_and_rank_in_windows(program, scoring, width, cut.indices, cut.values)
