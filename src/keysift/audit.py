"""`check`: finds the mistakes in rows that kernels pass over in silence."""

import torch
from torch import Tensor

from keysift.device.lookup import PIECE, sequence_ids
from keysift.rows import Rows, bind
from keysift.sizes import pieces
from keysift.store import KVCache, Store, tokens_of


def _first(faults: Tensor) -> list[int] | None:
    found = faults.nonzero()
    return found[0].tolist() if len(found) else None


def check(rows: Rows, store: Store | KVCache | Tensor) -> None:
    """Raises `ValueError`, naming the row, on an end past the capacity or a sequence or page id out of range.

    Absent pages (`-1`) and empty rows are fine. This is the one call that waits for the GPU.
    """
    tokens = tokens_of("store", store.k if isinstance(store, KVCache) else store, takes_sketch=True)
    bound = bind(rows, "store", tokens)
    size = tokens.data.shape[0]
    end, sequence = bound.ends.long(), sequence_ids(bound)
    start = torch.zeros_like(end) if bound.starts is None else bound.starts.long().clamp(min=0)
    live = start < end

    if at := _first(live & ((sequence < 0) | (sequence >= bound.sequence_count))):
        raise ValueError(f"row {at[0]} is in sequence {int(sequence[at[0]])}; there are {bound.sequence_count}")
    if at := _first(live & (end > bound.limit)):
        raise ValueError(f"row {at[0]} ends at {int(end[at[0]])}, past the capacity of {bound.limit} positions")

    row = live.nonzero()[:, 0]
    start, end, sequence = start[row], end[row], sequence[row]
    if bound.offsets is not None:
        low, high = bound.offsets[sequence] + start, bound.offsets[sequence] + end
        if at := _first((low < 0) | (high > size)):
            span = f"{int(low[at[0]])} to {int(high[at[0]])}"
            raise ValueError(f"row {int(row[at[0]])} covers tokens {span}, outside the store's capacity of {size}")
    if bound.page_table is not None:
        column = torch.arange(bound.page_table.shape[1], device=end.device)
        for part in pieces(len(row), PIECE // max(len(column), 1)):
            pages = bound.page_table[sequence[part]]
            seen = (column >= start[part, None] // bound.page_size) & (column * bound.page_size < end[part, None])
            if at := _first(seen & ((pages < -1) | (pages >= size))):
                raise ValueError(
                    f"row {int(row[part][at[0]])} sees page id {int(pages[at[0], at[1]])} in column {at[1]} of the "
                    f"page table; the store has {size} pages"
                )
