"""Rows and stores as the structs of paging.cuh."""

from torch import Tensor

from keysift.device.layout import ceil_div
from keysift.device.nvrtc import ints
from keysift.rows import BoundRows
from keysift.store import Tokens


def rows_struct(rows: BoundRows, store: Tokens) -> tuple[int, ...]:
    # Division by the page size is a multiplication and a shift (Granlund and Montgomery, 1994).
    page_size = max(rows.page_size, 1)
    shift = 31 + (page_size - 1).bit_length()
    return (
        *ints(rows.ends),
        *ints(rows.starts),
        *ints(rows.sequences),
        *ints(rows.page_table),
        *ints(rows.offsets),
        rows.size,
        rows.limit,
        rows.sequence_count,
        rows.one_per_sequence,
        0 if rows.page_table is None else rows.page_table.stride(0),
        rows.page_size,
        ceil_div(1 << shift, page_size),
        shift,
        store.data.shape[0],
    )


def strided_struct(x: Tensor | None) -> tuple[int, ...]:
    """`x` is a store's data or scale."""
    if x is None:
        return 0, 0, 0, 0
    strides, size = x.stride(), x.element_size()
    return x.data_ptr(), strides[0] * size, strides[1] * size if x.ndim == 4 else 0, strides[-2] * size
