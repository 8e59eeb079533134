"""Rows: what each query token sees, and where those tokens lie."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from keysift.arguments import INTEGERS, MAX_LENGTH, expect_int, expect_optional, expect_tensor
from keysift.buffer import Array, late
from keysift.store import Tokens

MAX_ROWS = 1 << 30


def _sequence_count(page_table: Array | None, offsets: Array | None) -> int:
    locator = page_table if page_table is not None else offsets
    return 1 if locator is None else locator.shape[0]


def _expect_locators(page_table: Tensor | None, offsets: Tensor | None, device: torch.device) -> None:
    expect_optional("page_table", page_table, INTEGERS, ("sequences", "pages"), device)
    expect_optional("offsets", offsets, INTEGERS, ("sequences",), device)
    if page_table is not None and offsets is not None:
        raise ValueError("page_table and offsets are both given; a store is paged or packed, so pass only one")


class Rows:
    """Row `t` is one query token, and sees positions `[starts[t], ends[t])` of sequence `sequences[t]`.

    The tensors are int32 or int64, and are aliased: updating them in place updates the rows.

    Args:
        ends: `[T]`.
        starts: `[T]`, by default 0.
        sequences: `[T]`. With `page_table` or `offsets` the default is `arange(T)`; with neither, the store is
            one sequence.
        page_table: position `p` of sequence `b` is at `[page_table[b, p // page_size], p % page_size]`. `-1` marks
            an absent page.
        offsets: position `p` of sequence `b` is token `offsets[b] + p` of a packed store.
        max_length: a host-side bound on `ends`, by default the table's or the store's capacity. Reads clamp to it.
        max_query_length: the most rows in one sequence. It only steers the choice of kernel.
    """

    def __init__(
        self,
        ends: Tensor,
        *,
        starts: Tensor | None = None,
        sequences: Tensor | None = None,
        page_table: Tensor | None = None,
        offsets: Tensor | None = None,
        max_length: int | None = None,
        max_query_length: int | None = None,
    ) -> None:
        expect_tensor("ends", ends, INTEGERS, ("T",))
        expect_int("the number of rows", ends.shape[0], 0, MAX_ROWS)
        expect_optional("starts", starts, INTEGERS, ends.shape, ends.device)
        expect_optional("sequences", sequences, INTEGERS, ends.shape, ends.device)
        _expect_locators(page_table, offsets, ends.device)
        count = _sequence_count(page_table, offsets)
        if sequences is None and (page_table is not None or offsets is not None) and count != ends.shape[0]:
            raise ValueError(
                f"{'offsets' if page_table is None else 'page_table'} has {count} sequences; without `sequences` "
                f"it must have one for each of the {ends.shape[0]} rows"
            )
        if max_length is not None:
            expect_int("max_length", max_length, 0, MAX_LENGTH)
        if max_query_length is not None:
            expect_int("max_query_length", max_query_length, 0, MAX_ROWS)
        self.ends = ends
        self.starts = starts
        self.sequences = sequences
        self.page_table = page_table
        self.offsets = offsets
        self.max_length = max_length
        self.max_query_length = max_query_length

    @classmethod
    def causal(
        cls,
        query_offsets: Tensor,
        kv_lengths: Tensor,
        num_rows: int,
        *,
        page_table: Tensor | None = None,
        offsets: Tensor | None = None,
        max_length: int | None = None,
        max_query_length: int | None = None,
    ) -> "Rows":
        """Rows that each see themselves and all before. It computes when called, so call it inside a CUDA graph.

        Sequence `b` has `kv_lengths[b]` tokens, of which the last are rows `query_offsets[b]:query_offsets[b + 1]`.
        Rows past `query_offsets[-1]` are padding and see nothing.
        """
        expect_tensor("kv_lengths", kv_lengths, INTEGERS, ("sequences",))
        count, device = kv_lengths.shape[0], kv_lengths.device
        expect_tensor("query_offsets", query_offsets, INTEGERS, (count + 1,), device)
        expect_int("num_rows", num_rows, 0, MAX_ROWS)
        _expect_locators(page_table, offsets, device)
        if count > _sequence_count(page_table, offsets):
            raise ValueError(
                f"kv_lengths has {count} sequences; page_table or offsets must locate each, "
                f"but locates {_sequence_count(page_table, offsets)}"
            )
        row = torch.arange(num_rows, dtype=query_offsets.dtype, device=device)
        # Bucket b + 1 is sequence b; the first and last buckets hold rows that no sequence owns.
        bucket = torch.searchsorted(query_offsets.contiguous(), row, right=True)
        shifts = torch.nn.functional.pad(kv_lengths - query_offsets[1:] + 1, (1, 1), value=-MAX_ROWS)
        return cls(
            (row + shifts[bucket]).clamp(min=0),
            sequences=(bucket - 1).clamp(0, max(count - 1, 0)).int(),
            page_table=page_table,
            offsets=offsets,
            max_length=max_length,
            max_query_length=max_query_length,
        )

    def __repr__(self) -> str:
        layout = "packed" if self.page_table is None else "paged"
        count = _sequence_count(self.page_table, self.offsets)
        return f"Rows({self.ends.shape[0]} rows, {count} {layout} sequences, max_length={self.max_length})"


def rows_fields(name: str, rows: Rows) -> tuple[Any, ...]:
    if not isinstance(rows, Rows):
        raise TypeError(f"{name} is a {type(rows).__name__}; it must be a keysift.Rows")
    return rows.ends, rows.starts, rows.sequences, rows.page_table, rows.offsets, rows.max_length, rows.max_query_length


def rows_of_fields(*fields: Any) -> Rows:
    """Undoes `rows_fields`, with no check."""
    rows = object.__new__(Rows)
    rows.ends, rows.starts, rows.sequences, rows.page_table, rows.offsets, rows.max_length, rows.max_query_length = (
        fields
    )
    return rows


class BoundRows(NamedTuple, Generic[Array]):
    """`Rows` checked against one store, as operations see them."""

    ends: Array
    starts: Array | None
    sequences: Array | None
    page_table: Array | None
    offsets: Array | None
    page_size: int  # in tokens; 0 when packed
    limit: Any  # an int, or late. Ends are clamped to it, so a visible position never runs off the page table.
    query_length: int  # an estimate of how many adjacent rows share a sequence

    @property
    def size(self) -> int:
        return self.ends.shape[0]

    @property
    def sequence_count(self) -> int:
        return _sequence_count(self.page_table, self.offsets)

    @property
    def one_per_sequence(self) -> bool:
        """Whether row `t` is implicitly sequence `t`."""
        return self.sequences is None and (self.page_table is not None or self.offsets is not None)

    def cut(self, part: slice) -> "BoundRows[Array]":
        """The same rows, restricted to `part`."""
        count = 5 if self.one_per_sequence else 3
        fields: Any = self
        return BoundRows(*[None if x is None else x[part] for x in fields[:count]], *fields[count:])  # type: ignore[arg-type]

    def map(self, function: Callable[[Any], Any]) -> "BoundRows[Array]":
        """The same rows with `function` of each tensor, or of None."""
        return BoundRows(*map(function, self[:5]), *self[5:])  # type: ignore[call-arg]


def _limit(name: str, unit: int, capacity: int, max_length: int | None) -> int:
    limit = capacity * unit
    if max_length is not None:
        return limit if limit < max_length else max_length if max_length > 0 else 0
    if limit > MAX_LENGTH:
        raise ValueError(f"rows can reach {limit} positions of {name}; pass a max_length of at most {MAX_LENGTH}")
    return limit


def bind(rows: Rows, name: str, store: Tokens[Array], *, tokens_per_entry: int = 1) -> BoundRows[Array]:
    """Checks that `rows` can address `store`, whose entries may each stand for several tokens."""
    ends, starts, sequences, table, offsets, max_length, query_length = rows_fields("rows", rows)
    if ends.device != store.data.device:
        raise ValueError(f"rows is on {ends.device}; it must be on {store.data.device}, with {name}")
    if store.paged != (table is not None):
        wanted = "[tokens, heads, dim] without" if store.paged else "[pages, page_size, heads, dim] with"
        raise ValueError(f"{name} has shape {list(store.data.shape)}; it must be {wanted} a page_table in rows")
    page_size = store.page_size * tokens_per_entry
    # In a packed store, a last, incomplete block has tokens but no entry.
    capacity = table.shape[1] if store.paged else (store.data.shape[0] + 1) * tokens_per_entry - 1
    if query_length is None:
        query_length = -(-ends.shape[0] // max(_sequence_count(table, offsets), 1))
    limit = late(functools.partial(_limit, name, page_size or 1), capacity, max_length)
    return BoundRows(ends, starts, sequences, table, offsets, page_size, limit, max(query_length, 1))


def max_length_of(rows: Rows, bound: BoundRows) -> Any:
    """The width of tensors that have a column for every position."""
    return bound.limit if rows.max_length is None else rows.max_length
