"""Top-k in plain PyTorch."""

import torch
from torch import Tensor

from keysift.device.lookup import PIECE
from keysift.ranking.job import ABSENT_BITS, Ranking
from keysift.sizes import pieces

_LOW = (1 << 31) - 1
_NONE = -1


def _sort_keys(scores: Tensor, column: Tensor) -> Tensor:
    """Distinct positive int64 keys whose order is the ranking: the score, and then the lower column."""
    bits = (scores.float() + 0.0).view(torch.int32).long()  # adding 0.0 turns -0.0 into 0.0
    ordered = torch.where(bits < 0, ~bits, bits + (1 << 31)).masked_fill(scores.isnan(), 1)
    return ordered << 31 | (_LOW - column)


def _best_columns(scores: Tensor, low: Tensor, high: Tensor, k: int, skip_absent: bool) -> Tensor:
    """The best `k` columns of `[low, high)` in ascending order, and then `_LOW`."""
    best = torch.full((scores.shape[0], k), _NONE, device=scores.device)
    for part in pieces(int(high.max()), PIECE):
        column = torch.arange(part.start, part.stop, device=scores.device)
        candidate = (column >= low) & (column < high)
        if skip_absent:
            candidate &= scores[:, part].view(torch.int32) != ABSENT_BITS
        keys = _sort_keys(scores[:, part], column).masked_fill(~candidate, _NONE)
        best = torch.cat([best, keys], 1).topk(k, sorted=False).values
    return torch.where(best == _NONE, _LOW, _LOW - (best & _LOW)).sort().values


def _through_table(number: Tensor, table: Tensor, page_size: int, sequence: Tensor) -> Tensor:
    sequence, column = torch.broadcast_tensors(sequence, number // page_size)
    inside = (sequence >= 0) & (sequence < table.shape[0]) & (column < table.shape[1])
    page = torch.full_like(number, -1)
    page[inside] = table[sequence[inside], column[inside]].long()
    slot = number % page_size
    return torch.where((page < 0) | (page > (_LOW - slot) // page_size), -1, page * page_size + slot)


def rank(job: Ranking[Tensor]) -> None:
    (count, width), k = job.scores.shape, job.indices.shape[1]
    row = torch.arange(count, device=job.scores.device)[:, None]
    start = torch.zeros_like(row) if job.starts is None else job.starts.long()[:, None]
    end = torch.full_like(row, width) if job.lengths is None else start + job.lengths.long()[:, None]
    low, high = start.clamp(0, width), end.clamp(0, width)
    sequence = row if job.sequences is None else job.sequences.long()[:, None]

    for part in pieces(count, PIECE // (width + k)):
        column = _best_columns(job.scores[part], low[part], high[part], k, job.skip_absent)
        found = column != _LOW
        number = (column - low[part]) * found
        if job.offsets is not None:
            offset = job.offsets[part, None].long()
            number = torch.where((offset >= -_LOW) & (number <= _LOW - offset), number + offset, -1)
        if job.page_table is not None:
            number = _through_table(number, job.page_table, job.page_size, sequence[part])
        number.masked_fill_(~found, -1)
        if job.out_rows is None:
            job.indices[part] = number
        else:
            target = job.out_rows[part]
            writes = (high[part] > low[part])[:, 0] & (target >= 0) & (target < len(job.indices))
            job.indices[target[writes]] = number[writes].int()
        if job.values is not None:
            job.values[part] = -torch.inf
            if width:
                job.values[part] = job.scores[part].gather(1, column * found).float().masked_fill(~found, -torch.inf)
