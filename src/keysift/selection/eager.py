"""From chosen blocks to their tokens, in plain PyTorch."""

import torch
from torch import Tensor

from keysift.device.lookup import PIECE, locate, visible_ranges
from keysift.selection.job import Expansion
from keysift.sizes import pieces


def expand_blocks(job: Expansion[Tensor]) -> None:
    blocks, rows, block_keys, block_size, out = job
    start, end, sequence = visible_ranges(rows)
    tail = start.maximum(end - end % block_size)
    if block_keys.paged:
        _, present = locate(rows, block_keys, sequence, tail, tail < end)
        end = end * present
    column = torch.arange(out.shape[2], device=out.device)
    for part in pieces(rows.size, PIECE // (out.shape[1] * out.shape[2])):
        listed = blocks[part].long()
        tokens = listed[..., (column // block_size).clamp(max=listed.shape[2] - 1)] * block_size + column % block_size
        past = column - (listed >= 0).sum(2, keepdim=True) * block_size
        after = tail[part, None, None] + past
        out[part] = torch.where(past < 0, tokens, torch.where(after < end[part, None, None], after, -1))
