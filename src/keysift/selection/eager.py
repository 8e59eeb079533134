"""From chosen blocks to their tokens, in plain PyTorch."""

import torch
from torch import Tensor

from keysift.device.lookup import PIECE, locate, pieces, visible_ranges
from keysift.rows import BoundRows
from keysift.store import Tokens


def expand_blocks(blocks: Tensor, rows: BoundRows, block_keys: Tokens, block_size: int, out: Tensor) -> None:
    """The tokens of `blocks`, then the visible tokens after the last complete block, then `-1`."""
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
