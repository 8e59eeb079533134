"""Rows and stores as the structs of rows.cuh."""

from torch import Tensor

from keysift.device.nvrtc import Struct
from keysift.rows import BoundRows
from keysift.store import Tokens

_INT_LIMIT = 1 << 31


def is_addressable(rows: BoundRows, *stores: Tokens) -> bool:
    """Whether rows.cuh can address `stores`: it reads first entries in place of absent ones, and has 32-bit strides."""
    sizes = [rows.sequence_count, 0 if rows.page_table is None else rows.page_table.stride(0)]
    for store in stores:
        sizes.append(store.data.shape[0])
        for x in store[:2]:
            if x is not None:
                sizes.append(max(x.stride()[: x.ndim - 2]) * x.element_size())
    return max(sizes) < _INT_LIMIT and min(rows.sequence_count, rows.limit, stores[0].data.shape[0]) > 0


def rows_form(rows: BoundRows) -> dict[str, int]:
    """The macros that rows.cuh needs."""
    locator = rows.offsets if rows.page_table is None else rows.page_table
    return {
        "ENDS_BYTES": rows.ends.element_size(),
        "STARTS_BYTES": 0 if rows.starts is None else rows.starts.element_size(),
        "SEQUENCES_BYTES": 0 if rows.sequences is None else rows.sequences.element_size(),
        "LOCATOR_BYTES": 0 if locator is None else locator.element_size(),
        "PAGE_SIZE": rows.page_size,
    }


def rows_struct(rows: BoundRows, store: Tokens) -> Struct:
    table = rows.page_table
    return (
        rows.ends,
        rows.starts,
        rows.sequences,
        rows.offsets if table is None else table,
        rows.size,
        rows.limit,
        rows.sequence_count,
        0 if table is None else table.stride(0),
        store.data.shape[0],
    )


def strided_struct(x: Tensor | None) -> Struct:
    """`x` is a store's data or scale."""
    if x is None:
        return None, 0, 0, 0
    strides, size = x.stride(), x.element_size()
    return x, strides[0] * size, strides[1] * size if len(strides) == 4 else 0, strides[-2] * size


def matrix_struct(x: Tensor | None) -> Struct:
    """A pointer, and then the stride of its rows in elements."""
    return x, 0 if x is None else x.stride(0)
