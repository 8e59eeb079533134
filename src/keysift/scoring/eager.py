"""Index scores in plain PyTorch."""

import torch
from torch import Tensor

from keysift.device.lookup import PIECE, locate, read, runs, visible_ranges
from keysift.ranking.job import ABSENT_BITS
from keysift.scoring.job import Columns, Scoring

# Tiles have one size and are aligned, so a row that is scored alone always meets the same arithmetic.
_TILE = 2048


def _column_ranges(job: Scoring[Tensor], start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's range of columns, then where its kept head ends and its kept tail starts."""
    size, first, last = job.block_size, job.query.keep_first, job.query.keep_last
    if job.columns == Columns.TOUCHED_BLOCKS:
        head, tail = start + max(first, 1), end - max(last, 1)
        return start // size, -(-end // size), -(-head // size), tail // size
    if job.columns == Columns.WHOLE_BLOCKS:
        return -(-start // size), end // size, torch.zeros_like(end), end
    if job.blocks is not None:
        return torch.zeros_like(end), (end > 0) * job.blocks.shape[2] * size, start + first, end - last
    return start, end, start + first, end - last


def _products(job: Scoring[Tensor], part: slice, keys: Tensor) -> Tensor:
    """`[rows, G, tile]` scores against `[G, tile, dim]` keys."""
    groups, weights = job.keys.heads, job.query.weights
    q = job.query.q[part].float().unflatten(1, (groups, -1)).transpose(0, 1)
    dots = (q.flatten(1, 2) @ keys.transpose(1, 2)).unflatten(1, q.shape[1:3]).transpose(0, 1)
    if job.query.relu:
        dots.relu_()
    if weights is not None:
        dots *= weights[part].float().unflatten(1, (groups, -1))[..., None]
    return dots.sum(2)


def fill_outside(job: Scoring[Tensor]) -> None:
    job.out.fill_(-torch.inf)


def score(job: Scoring[Tensor]) -> None:
    query, (_, groups, width), device = job.query, job.out.shape, job.out.device
    start, end, sequence = visible_ranges(query.rows)
    low, high, head_end, tail_start = _column_ranges(job, start, end)
    low = low.clamp(job.first_column, job.first_column + width)
    high = high.clamp(max=job.first_column + width).maximum(low)
    if job.ranges is not None:
        job.ranges[:] = torch.stack([low - job.first_column, high - low, low]).repeat_interleave(groups, 1)

    alone = query.batch_invariant or job.blocks is not None
    marks_absent = job.ranges is not None and job.columns != Columns.TOUCHED_BLOCKS
    head = torch.arange(groups, device=device)[:, None]
    for part, first, stop in runs(low, high, sequence, 1 if alone else max(PIECE // (_TILE * query.q.shape[1]), 1)):
        row = part.start
        for tile in range(first - first % _TILE, stop, _TILE):
            column = torch.arange(tile, tile + _TILE, device=device)
            entry, wanted, entry_size = column.expand(groups, -1), (column >= first) & (column < stop), job.block_size
            if job.blocks is not None:
                block = job.blocks[row, :, column * wanted // job.block_size].long()
                entry, entry_size = block * job.block_size + column % job.block_size, 1
                wanted = wanted & (entry >= start[row]) & (entry < end[row])
            address, present = locate(query.rows, job.keys, sequence[row], entry, wanted, entry_size)
            scores = _products(job, part, read(job.keys, (*address, head), present)).masked_fill(~present, -torch.inf)

            kept = (entry < head_end[part, None, None]) | (entry >= tail_start[part, None, None])
            scores.masked_fill_(kept if job.columns == Columns.TOUCHED_BLOCKS else kept & present, torch.inf)
            if marks_absent:
                scores.masked_fill_(scores.isnan(), torch.nan).view(torch.int32).masked_fill_(~present, ABSENT_BITS)
            scores.masked_fill_((column < low[part, None, None]) | (column >= high[part, None, None]), -torch.inf)
            a, b = max(tile, first), min(tile + _TILE, stop)
            job.out[part, :, a - job.first_column : b - job.first_column] = scores[..., a - tile : b - tile]
