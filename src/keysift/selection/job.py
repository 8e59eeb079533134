"""The tasks of the selectors, and how a scoring job hands its scores over to a ranking."""

from typing import Generic, NamedTuple

import torch

from keysift.buffer import Array, Buffer
from keysift.ranking.job import Ranking
from keysift.rows import BoundRows
from keysift.runtime.backend import L2_BYTES
from keysift.runtime.program import Program
from keysift.scoring.job import Query, Scoring
from keysift.store import Tokens


class Selection(NamedTuple):
    query: Query
    keys: Tokens
    scratch_bytes: int
    indices: Buffer  # contiguous int32 [T, G, k], written
    values: Buffer | None = None  # their float32 scores, written
    block_size: int = 1  # this and the next are for the selectors that choose blocks
    block_topk: int = 0
    pooled: Tokens | None = None
    block_offsets: Buffer | None = None

    @property
    def ranking_bytes(self) -> int:
        """Top-k's part of the scratch."""
        return self.scratch_bytes // 32

    @property
    def unranked(self) -> int:
        """The most tokens that a row can have for its scores not to matter."""
        return self.indices.shape[2] if self.values is None else 0

    def cut(self, part: slice) -> "Selection":
        values = self.values and self.values[part]
        return self._replace(query=self.query.cut(part), indices=self.indices[part], values=values)


class Expansion(NamedTuple, Generic[Array]):
    """The tokens of `blocks`, then the visible tokens after the last complete block, then `-1`."""

    blocks: Array
    rows: BoundRows[Array]
    block_keys: Tokens[Array]
    block_size: int
    out: Array


def with_ranges(program: Program, job: Scoring) -> Scoring:
    count, groups, _ = job.out.shape
    return job._replace(ranges=program.scratch((3, count * groups), torch.int32))


def ranking_of(job: Scoring, indices: Buffer, values: Buffer | None, scratch_bytes: int = 0) -> Ranking:
    """`indices` and `values` are `[T, G, k]`."""
    assert job.ranges is not None
    scores, best = job.out.flatten(2), (indices.flatten(2), values and values.flatten(2))
    # Top-k is faster for knowing that all ranges start at 0.
    from_zero = job.query.rows.starts is None and job.first_column == 0
    starts, numbers = (None, None) if from_zero else (job.ranges[0], job.ranges[2])
    lengths, is_in_l2 = job.ranges[1], scores.nbytes <= 2 * L2_BYTES  # for the most part
    ranking = Ranking(
        scores, *best, lengths, starts, numbers, skip_absent=True, discardable=is_in_l2, scratch_bytes=scratch_bytes
    )
    if job.blocks is None:
        return ranking
    # The list of blocks is a page table from columns to positions.
    table = job.blocks.flatten(2)[:, job.first_column // job.block_size :]
    return ranking._replace(offsets=None, page_table=table, page_size=job.block_size)
