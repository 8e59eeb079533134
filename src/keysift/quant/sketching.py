"""Writing sketches, and rotating queries to match, in plain PyTorch."""

import torch
from torch import Tensor

from keysift import rotation
from keysift.device.lookup import PIECE, Address
from keysift.formats import SKETCH_STEPS
from keysift.quant.job import Rotating
from keysift.sizes import ceil_pow2, pieces
from keysift.store import Tokens


def _sum_in_pairs(x: Tensor) -> Tensor:
    """Over the last axis, in the order that the kernel adds in."""
    x = torch.nn.functional.pad(x, (0, ceil_pow2(x.shape[-1]) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x


def write(store: Tokens[Tensor], address: Address, keys: Tensor) -> None:
    assert store.scale is not None
    bits, rotated = store.bits, rotation.rotate(keys)
    step = _sum_in_pairs(rotated * rotated).sqrt() * (SKETCH_STEPS[bits] * store.dim**-0.5)
    scale = step.clamp(max=torch.finfo(torch.float16).max).half()
    half = 1 << (bits - 1)
    codes = ((rotated / scale.float()).nan_to_num(0).clamp(-half, half - 1).floor() + half).to(torch.uint8)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=keys.device)
    store.data[address] = (codes.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)
    store.scale[address] = scale


def rotate(job: Rotating[Tensor]) -> None:
    for part in pieces(len(job.x), PIECE // job.x[0].numel()):
        job.out[part] = rotation.rotate(job.x[part]).view_as(job.out[part])
