"""The one scoring task that every back end performs, for `index_scores` and for the selections built on it."""

import enum
from typing import Generic, NamedTuple

from keysift.buffer import Array, Buffer
from keysift.device.packing import Packing
from keysift.rows import BoundRows
from keysift.runtime.program import Program
from keysift.store import Tokens


class Columns(enum.IntEnum):
    """What a row's columns stand for."""

    TOKENS = 0
    # Blocks that touch the row's range, by their pooled keys. The first, the last and those with kept tokens are kept.
    TOUCHED_BLOCKS = 1
    # Blocks that lie wholly inside the range.
    WHOLE_BLOCKS = 2
    # The tokens of the row's own list of blocks, block after block.
    LISTED_TOKENS = 3
    # One token of each block that lies wholly inside the range. Only the Hopper kernel has it.
    SAMPLED_TOKENS = 4


class Query(NamedTuple, Generic[Array]):
    q: Array  # [T, H, dim]
    weights: Array | None  # [T, H]
    rows: BoundRows[Array]
    relu: bool = True
    batch_invariant: bool = False
    keep_first: int = 0
    keep_last: int = 0

    def cut(self, part: slice) -> "Query[Array]":
        weights = None if self.weights is None else self.weights[part]
        return self._replace(q=self.q[part], weights=weights, rows=self.rows.cut(part))

    def readable(self: "Query[Buffer]", program: Program) -> "Query[Buffer]":
        """With a copy of any tensor that kernels could not read, or that would change a batch-invariant call's bits."""
        q = program.aligned(self.q) if self.batch_invariant else program.dense(self.q)
        return self._replace(q=q, weights=program.dense(self.weights), rows=self.rows.map(program.dense))


class Scoring(NamedTuple, Generic[Array]):
    """Writes each row's range of columns, as far as it falls in `out`. Kept columns score `+inf`."""

    query: Query[Array]
    keys: Tokens[Array]  # one entry per token, or per block for the two kinds of block column
    out: Array  # float32 [T, G, width], for columns `first_column` onward
    planned_width: int  # about the most columns that a row has
    columns: Columns = Columns.TOKENS
    block_size: int = 1
    blocks: Array | None = None  # for LISTED_TOKENS: contiguous int32 [T, G, count], ascending and then -1
    first_column: int = 0  # a multiple of COLUMN_ALIGNMENT
    # Contiguous int32 [3, T * G], written: where the range starts in `out`, its length, and its first column's number.
    # With it, a column that is not there holds ABSENT_BITS (but a touched block holds -inf); without, -inf.
    ranges: Array | None = None
    discarded: bool = False  # the next kernel reads `out` and drops it from L2, which may hold it until then
    # Only the CUDA kernel takes these two. The first is a selection's contiguous int32 [T, G, k]. With it, a row of
    # 1 to k TOKENS gets its positions there, and no scores.
    unranked: Array | None = None
    packing: Packing | None = None

    @property
    def starts_at_zero(self) -> bool:
        """Whether every row's range is known to start at the first column of `out`, and that is number 0."""
        return self.query.rows.starts is None and self.first_column == 0


COLUMN_ALIGNMENT = 256
