"""Page lookup in plain PyTorch: the definition of what a row sees."""

from collections.abc import Iterator

import torch
from torch import Tensor

from keysift.rows import BoundRows
from keysift.store import Tokens, dequantize

# Plain PyTorch works in pieces of about this many elements, which bounds its memory.
PIECE = 1 << 22

Address = tuple[Tensor, ...]


def sequence_ids(rows: BoundRows[Tensor]) -> Tensor:
    if rows.sequences is not None:
        return rows.sequences.long()
    return torch.arange(rows.size, device=rows.ends.device) * rows.one_per_sequence


def visible_ranges(rows: BoundRows[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's start, end and sequence, clamped. All three are 0 for a row that sees nothing."""
    end = rows.ends.long().clamp(0, rows.limit)
    start = torch.zeros_like(end) if rows.starts is None else rows.starts.long().clamp(min=0)
    sequence = sequence_ids(rows)
    live = (start < end) & (sequence >= 0) & (sequence < rows.sequence_count)
    return start * live, end * live, sequence * live


def locate(
    rows: BoundRows[Tensor], store: Tokens[Tensor], sequence: Tensor, entry: Tensor, wanted: Tensor, block_size: int = 1
) -> tuple[Address, Tensor]:
    """Where entries lie in `store`, and which of the `wanted` ones are there. The others have no valid address.

    With `block_size`, the store has an entry per block, which lies with the page of the block's last token.
    """
    sequence, entry, wanted = torch.broadcast_tensors(sequence, entry, wanted)
    first = torch.zeros_like(entry)
    if rows.page_table is not None:
        last_token = entry * block_size + block_size - 1
        wanted = wanted & (last_token < rows.limit)
        first[wanted] = rows.page_table[sequence[wanted], last_token[wanted] // rows.page_size].long()
        address: Address = (first, last_token % rows.page_size // block_size)
    else:
        if rows.offsets is not None:
            first[wanted] = rows.offsets[sequence[wanted]].long() // block_size
        address = (first + entry,)
    return address, wanted & (address[0] >= 0) & (address[0] < store.data.shape[0])


def _entries(x: Tensor, address: Address, present: Tensor) -> Tensor:
    """`x[address]`, with the first entry for those not present."""
    if not x.is_cpu:
        return x[tuple(axis * present for axis in address)]
    # Indexing copies one number at a time, and `index_select` a whole entry.
    axes, strides = len(address), x.stride()
    offsets = sum(index * stride for index, stride in zip(address, strides, strict=False)) * present
    span = sum((size - 1) * stride for size, stride in zip(x.shape[:axes], strides, strict=False)) + 1
    every_offset = x.as_strided((span, *x.shape[axes:]), (1, *strides[axes:]))
    return every_offset.index_select(0, offsets.flatten()).view(*present.shape, *x.shape[axes:])


def read(store: Tokens[Tensor], address: Address, present: Tensor) -> Tensor:
    """Dequantised float32 entries, with zeros where not `present`. `address` may go on to index heads."""
    if not store.data.shape[0]:
        shape = (*present.shape, *store.data.shape[len(address) : -1], store.dim)
        return torch.zeros(shape, dtype=torch.float32, device=present.device)
    scale = None if store.scale is None else _entries(store.scale, address, present)
    values = dequantize(_entries(store.data, address, present), scale, store.bits)
    values.flatten(0, present.ndim - 1).index_fill_(0, (~present).flatten().nonzero()[:, 0], 0)
    return values


def runs(start: Tensor, end: Tensor, sequence: Tensor, most: int) -> Iterator[tuple[slice, int, int]]:
    """Adjacent rows of one sequence that see something, at most `most` at a time, and the range that they span."""
    starts, ends, sequences = start.tolist(), end.tolist(), sequence.tolist()
    first = 0
    while first < len(ends):
        stop = first + 1
        if starts[first] < ends[first]:
            last_allowed = min(first + most, len(ends))
            while stop < last_allowed and sequences[stop] == sequences[first] and starts[stop] < ends[stop]:
                stop += 1
            yield slice(first, stop), min(starts[first:stop]), max(ends[first:stop])
        first = stop
