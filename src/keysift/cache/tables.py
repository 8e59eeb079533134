"""Turns the host's record of each sequence into `Rows` on a device: new ones, or ones that keep their addresses."""

from typing import Any, NamedTuple

import numpy as np
import torch

from keysift.arguments import MAX_LENGTH, expect_int
from keysift.rows import Rows

MAX_PAGES = 1 << 26
MAX_PAGE_SIZE = 1 << 16
MAX_TABLE_ENTRIES = 1 << 28

# Tables widen in steps of this many pages, so that compiled code seldom meets a new shape.
_TABLE_ALIGNMENT = 16


class Held(NamedTuple):
    """What a sequence holds."""

    pages: np.ndarray  # replaced and never changed in place, as forks and static rows share it
    length: int
    freed: int = 0  # leading pages that were given back, and are now -1


EMPTY = Held(np.empty(0, np.int32), 0)

Batch = dict[int, tuple[Held, int]]  # by id: the sequence, and its count of rows


def new_rows(batch: Batch, device: torch.device | str) -> Rows:
    widest = max([len(held.pages) for held, _ in batch.values()], default=0)
    table = np.full((len(batch), (widest // _TABLE_ALIGNMENT + 1) * _TABLE_ALIGNMENT), -1, np.int32)
    ends = [np.empty(0, np.int32)]
    for index, (held, count) in enumerate(batch.values()):
        table[index, : len(held.pages)] = held.pages
        ends.append(np.arange(held.length - count + 1, held.length + 1, dtype=np.int32))
    sizes = [count for _, count in batch.values()]

    def upload(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    return Rows(
        upload(np.concatenate(ends)),
        sequences=upload(np.arange(len(batch), dtype=np.int32).repeat(sizes)),
        page_table=upload(table),
        max_length=max([held.length for held, _ in batch.values()], default=0),
        max_query_length=max(sizes, default=0),
    )


class StaticRows(Rows):
    """Rows whose ends, sequences and table lie in one buffer, in that order, so that one copy refills them.

    The host keeps a mirror of the buffer. Most steps take no new page, and then the copy stops before the table.
    """

    def __init__(
        self, num_rows: int, max_length: int, page_size: int, max_query_length: int, device: torch.device | str
    ) -> None:
        expect_int("max_length", max_length, 1, MAX_LENGTH)
        width = -(-max_length // page_size)
        expect_int("num_rows", num_rows, 1, MAX_TABLE_ENTRIES // width)
        expect_int("max_query_length", max_query_length, 1, num_rows)
        self._num_rows, self._width, self._page_size, self._max_length = num_rows, width, page_size, max_length
        self._mirror = np.full(num_rows * (2 + width), -1, np.int32)
        self._mirror[: 2 * num_rows] = 0
        self._listed = [EMPTY.pages] * num_rows  # the pages in each line of the mirror's table
        self._lines_used = 0
        self._unsent = 2 * num_rows  # how much of the mirror the next copy must cover
        with torch.inference_mode(False):  # so that they can be refilled both inside and outside that mode
            self._buffer = torch.from_numpy(self._mirror).to(device, copy=True)
        ends, sequences, table = self._views()
        super().__init__(
            ends, sequences=sequences, page_table=table, max_length=max_length, max_query_length=max_query_length
        )

    def expect_room(self, batch: Batch, page_size: int) -> None:
        if page_size != self._page_size:
            raise ValueError(f"out is for pages of {self._page_size} tokens; the cache's have {page_size}")
        total = 0
        for sequence, (held, count) in batch.items():
            total += count
            if held.length > self._max_length:
                raise ValueError(
                    f"the rows do not fit in out: sequence {sequence} would have {held.length} tokens, "
                    f"and its max_length is {self._max_length}"
                )
        if total > self._num_rows or len(batch) > self._num_rows:
            raise ValueError(
                f"the rows do not fit in out: there are {total}, of {len(batch)} sequences, "
                f"and its num_rows is {self._num_rows}"
            )
        if self._buffer.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot capture the refilling of out; do that before each replay")

    def refill(self, batch: Batch) -> None:
        ends: list[int] = []
        lines: list[int] = []
        lines_used, self._lines_used = self._lines_used, max(self._lines_used, len(batch))
        for line, (held, count) in enumerate(batch.values()):
            ends += range(held.length - count + 1, held.length + 1)
            lines += [line] * count
            if held.pages is not self._listed[line]:
                self._list_pages(line, held.pages)
        for line in range(len(batch), lines_used):
            self._list_pages(line, EMPTY.pages)
        self._lines_used = len(batch)
        spare = [0] * (self._num_rows - len(ends))
        self._mirror[: 2 * self._num_rows] = ends + spare + lines + spare
        self._send()

    def _list_pages(self, line: int, pages: np.ndarray) -> None:
        start = 2 * self._num_rows + line * self._width
        stop = start + max(len(pages), len(self._listed[line]))
        self._unsent = max(self._unsent, stop)
        self._mirror[start + len(pages) : stop] = -1
        self._mirror[start : start + len(pages)] = pages
        self._listed[line] = pages

    def _send(self) -> None:
        # The next refill may come while this copy is still queued, so each copy has a source of its own. PyTorch
        # recycles pinned memory only once the copies from it have run.
        staged = torch.empty(self._unsent, dtype=torch.int32, device="cpu", pin_memory=self._buffer.is_cuda)
        staged.numpy()[:] = self._mirror[: self._unsent]
        self._buffer[: self._unsent].copy_(staged, non_blocking=True)
        self._unsent = 2 * self._num_rows

    def _views(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        count = self._num_rows
        return self._buffer[:count], self._buffer[count : 2 * count], self._buffer[2 * count :].view(count, -1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`pickle` gives each view memory of its own."""
        self.__dict__.update(state)
        self.ends, self.sequences, self.page_table = self._views()
