"""Prefix sums in plain PyTorch."""

import torch
from torch import Tensor

from keysift.device.lookup import PIECE
from keysift.scan.job import Scan
from keysift.sizes import pieces

_HAVE_FLOAT64 = ("cpu", "cuda")


def cumsum(job: Scan[Tensor]) -> None:
    x, exclusive, out = job
    floats = torch.float64 if x.device.type in _HAVE_FLOAT64 else torch.float32
    wide = floats if x.is_floating_point() else torch.int64
    for rows in pieces(x.shape[0], PIECE // x.shape[1]):
        carry = torch.zeros_like(x[rows, :1], dtype=wide)
        for columns in pieces(x.shape[1], PIECE):
            sums = torch.cat([carry, x[rows, columns].to(wide)], 1).cumsum(1)
            carry = sums[:, -1:]
            kept = sums[:, :-1] if exclusive else sums[:, 1:]
            out[rows, columns] = kept.float() if x.is_floating_point() else kept
