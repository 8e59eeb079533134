"""The one scoring task that every back end performs, for `index_scores` and for the selections built on it."""

import enum
from typing import NamedTuple

from torch import Tensor

from keysift.device.backend import dispatch
from keysift.recording import rows_of
from keysift.rows import BoundRows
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


class Query(NamedTuple):
    q: Tensor  # [T, H, dim]
    weights: Tensor | None  # [T, H]
    rows: BoundRows
    relu: bool = True
    batch_invariant: bool = False
    keep_first: int = 0
    keep_last: int = 0

    def cut(self, part: slice) -> "Query":
        weights = None if self.weights is None else rows_of(self.weights, part)
        return self._replace(q=rows_of(self.q, part), weights=weights, rows=self.rows.cut(part))


class Scoring(NamedTuple):
    """Writes each row's range of columns, as far as it falls in `out`. Kept columns score `+inf`."""

    query: Query
    keys: Tokens  # one entry per token, or per block for the two kinds of block column
    out: Tensor  # float32 [T, G, width], for columns `first_column` onward
    columns: Columns = Columns.TOKENS
    block_size: int = 1
    blocks: Tensor | None = None  # for LISTED_TOKENS: contiguous int32 [T, G, count], ascending and then -1
    first_column: int = 0  # a multiple of COLUMN_ALIGNMENT
    fill: bool = False  # write -inf outside the range too
    # Contiguous int32 [3, T * G], written: where the range starts in `out`, its length, and its first column's number.
    # With it, a column that is not there holds ABSENT_BITS (but a touched block holds -inf); without, -inf.
    ranges: Tensor | None = None
    discarded: bool = False  # the next kernel reads `out` and drops it from L2, which may hold it until then


COLUMN_ALIGNMENT = 256


def score(job: Scoring) -> None:
    if job.out.numel():
        if job.fill:
            dispatch("scoring", "fill_outside", job.out.device, job)
        dispatch("scoring", "score", job.out.device, job)
