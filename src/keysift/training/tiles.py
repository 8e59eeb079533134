"""Walks over rows and their columns in bounded tiles, in plain PyTorch.

Tensors with a part for each query are `[G, rows, query heads of a key head, ...]`. With indices each row has keys of
its own; without, adjacent rows of a sequence share theirs, and so one matrix product.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from keysift.device.lookup import PIECE, Address, locate, read, runs, visible_ranges
from keysift.rows import BoundRows
from keysift.sizes import pieces
from keysift.store import Tokens

_TILE = 256


def grouped(x: Tensor, groups: int) -> Tensor:
    """`[rows, H, ...]` as float32 `[G, rows, H / G, ...]`."""
    return x.unflatten(1, (groups, -1)).transpose(0, 1).float().contiguous()


def ungrouped(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2)


def _add_rows(sums: Tensor, index: Tensor, rows: Tensor) -> None:
    """`sums[index] += rows`, in a fixed order. Each of PyTorch's two ways has one on only one kind of device."""
    if sums.is_cpu:
        sums.index_add_(0, index, rows)
    else:
        sums.index_put_((index,), rows, accumulate=True)  # it sorts the index, where index_add_ would use atomics


class Tile(NamedTuple):
    """`B` is the number of rows, or 1 if they share keys."""

    columns: slice
    address: Address  # of `[G, B, columns]`, with the head last
    present: Tensor  # [G, B, columns]
    hidden: Tensor  # [G, rows, 1, columns]

    def read(self, *stores: Tokens[Tensor] | None) -> Tensor:
        """The stores' vectors side by side, as `[G, B, columns, dim]`."""
        parts = [read(store, self.address, self.present) for store in stores if store is not None]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def dots(self, x: Tensor, vectors: Tensor) -> Tensor:
        """Each query's product with each column's vector."""
        return (self._stacked(x) @ vectors.mT).view(*x.shape[:3], -1)

    def mix(self, weights: Tensor, vectors: Tensor) -> Tensor:
        """Each query's weighted sum of the vectors. Hidden columns must have the weight 0."""
        weights, vectors = self._confined(weights, vectors, lambda is_bad: is_bad[:, :, None])
        return (self._stacked(weights) @ vectors).view(*weights.shape[:3], -1)

    def gather(self, weights: Tensor, x: Tensor) -> Tensor:
        """Each column's weighted sum over the queries, as `[G, B, columns, dim]`."""
        weights, x = self._confined(weights, x, lambda is_bad: is_bad[..., None])
        return self._stacked(weights).mT @ self._stacked(x)

    def add_to(self, sums: Tensor | None, vectors: Tensor) -> None:
        """Adds a result of `gather` where its columns lie in a store."""
        if sums is not None:
            index = torch.zeros_like(self.address[0])
            for axis, size in zip(self.address, sums.shape, strict=False):
                index = index * size + axis
            _add_rows(sums.flatten(0, -2), index[self.present], vectors[self.present])

    def _stacked(self, x: Tensor) -> Tensor:
        return x.view(*self.present.shape[:2], -1, x.shape[-1])

    def _confined(self, weights: Tensor, x: Tensor, spread: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """A vector that is not finite must reach only the pairs that see each other, but 0 x NaN would reach all."""
        if self.present.shape[1] == weights.shape[1] or not (is_bad := ~x.isfinite().all(-1)).any():
            return weights, x
        return weights.masked_fill(spread(is_bad) & ~self.hidden, torch.nan), x.masked_fill(is_bad[..., None], 0)


def walk(
    q: Tensor, store: Tokens[Tensor], rows: BoundRows[Tensor], indices: Tensor | None
) -> Iterator[tuple[slice, Iterator[Tile]]]:
    """Pieces of the rows, each with its tiles. It may leave out rows and columns that are wholly hidden."""
    (count, heads, dim), groups = q.shape, store.heads
    start, end, sequence = visible_ranges(rows)
    head = torch.arange(groups, device=q.device)[:, None, None]

    def tile(part: slice, columns: slice, position: Tensor) -> Tile:
        inside = (position >= start[part, None]) & (position < end[part, None])
        if indices is None:
            address, present = locate(rows, store, sequence[part.start], position, inside.any(1, keepdim=True))
        else:
            address, present = locate(rows, store, sequence[part, None], position, inside)
        return Tile(columns, (*address, head), present, ~(inside & present)[:, :, None])

    def listed(part: slice, indices: Tensor) -> Iterator[Tile]:
        for columns in pieces(indices.shape[2], _TILE):
            yield tile(part, columns, indices[part, :, columns].long().transpose(0, 1).expand(groups, -1, -1))

    def spanned(part: slice, first: int, stop: int) -> Iterator[Tile]:
        for low in range(first, stop, _TILE):
            high = min(low + _TILE, stop)
            yield tile(part, slice(low, high), torch.arange(low, high, device=q.device).expand(groups, 1, -1))

    if indices is None:
        most = max(min(PIECE // (heads * max(_TILE, dim)), _TILE), 1)
        for part, first, stop in runs(start, end, sequence, most):
            yield part, spanned(part, first, stop)
    else:
        width = min(max(indices.shape[2], 1), _TILE)
        for part in pieces(count, PIECE // max(width * groups * dim, heads * width, heads * dim)):
            yield part, listed(part, indices)
