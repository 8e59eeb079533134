"""Rows and stores as the structs of rows.cuh."""

from dataclasses import dataclass

from keysift.buffer import VECTOR_BYTES, Buffer, Late
from keysift.rows import BoundRows
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Struct, require
from keysift.store import Tokens

_INT_LIMIT = 1 << 31


def require_aligned(name: str, x: Buffer | None, size: int = VECTOR_BYTES) -> None:
    require(x is None or x.is_aligned(size), f"the vectors of {name} do not all start at multiples of {size} bytes")


def require_addressable(rows: BoundRows, name: str, store: Tokens, alignment: int = VECTOR_BYTES) -> None:
    """rows.cuh reads first entries in place of absent ones, and has 32-bit strides."""
    table = rows.page_table
    require(rows.sequence_count and (table is None or table.shape[1]), "rows has an empty page_table or offsets")
    stride = 0 if table is None or isinstance(table.stride(0), Late) else table.stride(0)
    require(max(rows.sequence_count, stride) < _INT_LIMIT, "rows has a page_table or offsets of 2^31 entries or more")
    strides = [max(x.strides[:-2]) * x.dtype.itemsize for x in store[:2] if x is not None]
    require(store.data.shape[0], f"{name} is empty")
    require(max(store.data.shape[0], *strides) < _INT_LIMIT, f"{name} has a size or a stride of 2^31 or more")
    require_aligned(name, store.data, alignment)


def element_bytes(x: Buffer | None) -> int:
    return 0 if x is None else x.dtype.itemsize


@dataclass(frozen=True)
class RowsConfig(Config):
    """The macros of rows.cuh. A tensor of 0 bytes is missing."""

    ends_bytes: int
    starts_bytes: int
    sequences_bytes: int
    locator_bytes: int
    page_size: int

    @classmethod
    def of(cls, rows: BoundRows) -> "RowsConfig":
        ends, starts, sequences, locator = map(element_bytes, (*rows[:3], rows.page_table or rows.offsets))
        return cls(ends, starts, sequences, locator, rows.page_size)


def rows_struct(rows: BoundRows, store: Tokens) -> Struct:
    table = rows.page_table
    sizes = (rows.size, rows.limit, rows.sequence_count, table and table.stride(0), store.data.shape[0])
    return rows.ends, rows.starts, rows.sequences, table or rows.offsets, *sizes


def strided_struct(x: Buffer | None) -> Struct:
    """`x` is a store's data or scale."""
    if x is None:
        return None, 0, 0, 0
    strides, size = x.strides, x.dtype.itemsize
    return x, strides[0] * size, strides[1] * size if len(strides) == 4 else 0, strides[-2] * size


def unranked_struct(indices: Buffer | None) -> Struct:
    return indices, indices and indices.shape[2]


def matrix_struct(x: Buffer | None) -> Struct:
    """A pointer, and then the stride of its rows in elements."""
    return x, x and x.stride(0)
