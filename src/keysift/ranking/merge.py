"""Ranks candidates that carry their own indices."""

import torch
from torch import Tensor

from keysift.buffer import Buffer
from keysift.ranking.job import ABSENT_BITS, Ranking
from keysift.ranking.kernels import rank
from keysift.runtime.program import Program


def _sort_by_index(indices: Tensor, scores: Tensor, table: Tensor, bits: Tensor) -> None:
    indices, scores = (x.movedim(0, -2).reshape(table.shape) for x in (indices, scores))
    table[:], order = indices.sort(dim=1, stable=True)
    scores = scores.float().gather(1, order)
    bits[:] = scores.masked_fill(scores.isnan(), torch.nan).view(torch.int32).masked_fill(table < 0, ABSENT_BITS)


def merge(program: Program, indices: Buffer, scores: Buffer, best_indices: Buffer, best_scores: Buffer) -> None:
    """`[parts, ..., width]` candidates in any order, negative indices being padding, into `[R, k]` results."""
    shape = (best_indices.shape[0], indices.shape[0] * indices.shape[-1])
    table, ordered = program.scratch(shape, indices.dtype), program.scratch(shape, torch.float32)
    # Once sorted by index, the lowest column is the lowest index, and the indices serve as a page table.
    program.call(_sort_by_index, indices, scores, table, ordered.view(torch.int32))
    rank(program, Ranking(ordered, best_indices, best_scores, page_table=table, skip_absent=True))
