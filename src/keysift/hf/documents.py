"""Packed batches: where their documents begin, and the rows that keep each token inside its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keysift import Rows

# What a collator may add for kernels that take no mask. keysift reads the boundaries, and the model sees none of it.
_FOR_KERNELS = ("cu_seq_lens_q", "seq_idx", "cu_seq_lens_k", "max_length_q", "max_length_k")


def _restarts(positions: Tensor, real: np.ndarray, counts_jumps: bool) -> np.ndarray:
    """Real tokens whose position does not follow from that of the real token before."""
    found, at = np.zeros(real.size, bool), np.flatnonzero(real)
    own = np.broadcast_to(positions.cpu().numpy(), real.shape).ravel()[at]
    steps = np.diff(own)
    found[at[1:]] = (steps != 1 if counts_jumps else (steps < 0) | (own[1:] == 0)) & (np.diff(at // real.shape[1]) == 0)
    return found.reshape(real.shape)


def pop_beginnings(call: dict[str, Any], real: np.ndarray, counts_jumps: bool) -> np.ndarray:
    """`[batch, columns]`: where a document begins, as one does in every first column.

    Args:
        counts_jumps: whether positions that jump forward begin one, and not only those that start again.
    """
    offsets, numbers, *_ = [call.pop(name, None) for name in _FOR_KERNELS]
    begins, positions = np.zeros(real.shape, bool), call.get("position_ids")
    begins[:, 0] = True
    if positions is not None and positions.ndim == 3 and len(positions) == 4:  # the text's, then three for images
        positions = positions[0]
    if positions is not None and positions.shape in (real.shape, (1, real.shape[1])):
        begins |= _restarts(positions, real, counts_jumps)
    if offsets is not None:
        bounds = offsets.cpu().numpy().ravel()
        if not len(bounds) or bounds[0] != 0 or bounds[-1] != real.size or (np.diff(bounds) < 0).any():
            raise ValueError(f"cu_seq_lens_q is {bounds}; it must rise from 0 to the number of tokens, {real.size}")
        begins.flat[bounds[bounds < real.size]] = True
    if numbers is not None:
        if numbers.shape != real.shape:
            raise ValueError(f"seq_idx has shape {list(numbers.shape)}; it must be {list(real.shape)}")
        begins[:, 1:] |= np.diff(numbers.cpu().numpy()) != 0
    return begins


def document_rows(real: np.ndarray, begins: np.ndarray, page_size: int, window: int | None) -> Rows:
    """As `History.reserve` gives them, but with a sequence for each document, on pages numbered from 0."""
    is_real, firsts = real.ravel(), np.flatnonzero(begins)
    document, before = begins.cumsum() - 1, is_real.cumsum() - is_real
    first = firsts[document]
    ends, starts = (before - before[first] + 1) * is_real, None
    if window is not None:  # it counts columns, padding included
        starts = before[np.maximum(np.arange(real.size) + 1 - window, first)] - before[first]
    pages = -(-np.add.reduceat(is_real, firsts, dtype=np.int64) // page_size)
    column = np.arange(pages.max())
    table = np.where(column < pages[:, None], (pages.cumsum() - pages)[:, None] + column, -1)
    return Rows(
        torch.from_numpy(ends).int(),
        starts=None if starts is None else torch.from_numpy(starts).int(),
        sequences=torch.from_numpy(document).int(),
        page_table=torch.from_numpy(table).int(),
        max_length=int(ends.max()),
        max_query_length=int(np.diff(firsts, append=real.size).max()),
    )
