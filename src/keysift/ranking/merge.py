"""Ranks candidates that carry their own indices."""

import torch
from torch import Tensor

from keysift.ranking.job import ABSENT_BITS, Ranking, rank


def merge(indices: Tensor, scores: Tensor, best_indices: Tensor, best_scores: Tensor) -> None:
    """`[R, width]` candidates in any order, negative indices being padding, into `[R, k]` results."""
    # Once sorted by index, the lowest column is the lowest index, and the indices serve as a page table.
    table, order = indices.sort(dim=1, stable=True)
    scores = scores.float().gather(1, order)
    bits = scores.masked_fill(scores.isnan(), torch.nan).view(torch.int32).masked_fill(table < 0, ABSENT_BITS)
    rank(Ranking(bits.view(torch.float32), best_indices, best_scores, page_table=table, skip_absent=True))
