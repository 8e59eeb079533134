"""The fixed rotation behind sketches, which spreads a key's few large channels over all of them.

It flips pseudo-random signs, applies Hadamard's matrix within blocks of the largest power of two that divides the dim,
and reflects across those blocks. Saved sketches depend on every detail. Only elementwise steps are used, in a fixed
order, so a vector's bits depend neither on its neighbours nor on the back end.
"""

import functools

import torch
from torch import Tensor

# Column `c` is negated if `(c + SIGN_OFFSET) ** 3 % SIGN_MODULUS` is odd.
SIGN_OFFSET, SIGN_MODULUS = 389, 1019


def block_size(dim: int) -> int:
    return dim & -dim


def _flip_signs(x: Tensor) -> Tensor:
    column = torch.arange(x.shape[-1], device=x.device, dtype=torch.int32) + SIGN_OFFSET
    return x * (1 - column * column * column % SIGN_MODULUS % 2 * 2)


def _mix(x: Tensor) -> Tensor:
    """Its own inverse."""
    dim, step = x.shape[-1], 1
    size = block_size(dim)
    while step < size:
        first, second = x.unflatten(-1, (-1, 2, step)).unbind(-2)
        x, step = torch.stack([first + second, first - second], -2).flatten(-3), 2 * step
    if dim > size:
        blocks = x.unflatten(-1, (-1, size))
        total = functools.reduce(torch.add, blocks.unbind(-2))
        x = (blocks - total[..., None, :] * (2 * size / dim)).flatten(-2)
    return x * size**-0.5


def rotate(x: Tensor) -> Tensor:
    return _mix(_flip_signs(x.float()))


def rotate_back(x: Tensor) -> Tensor:
    return _flip_signs(_mix(x))
