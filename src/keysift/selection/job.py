"""The tasks of the selectors, and how a scoring job hands its scores over to a ranking."""

from typing import Generic, NamedTuple

import torch

from keysift.buffer import Array, Buffer
from keysift.device.packing import Packing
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
    packing: Packing | None = None

    @property
    def ranking_bytes(self) -> int:
        """Top-k's part of the scratch."""
        return self.scratch_bytes // 32

    @property
    def unranked(self) -> Buffer | None:
        """Where rows that keep all their tokens may be written with no scoring."""
        return self.indices if self.values is None else None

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


def ranking_in(scores: Buffer, ranges: Buffer, starts_at_zero: bool, indices: Buffer, values: Buffer | None) -> Ranking:
    """`ranges` holds the starts and then the lengths in `scores`. `indices` and `values` are `[T, G, k]`."""
    starts = None if starts_at_zero else ranges[0]  # top-k is faster without them
    return Ranking(scores, indices.flatten(2), values and values.flatten(2), ranges[1], starts, offsets=starts)


def ranking_of(job: Scoring, indices: Buffer, values: Buffer | None, scratch_bytes: int = 0) -> Ranking:
    assert job.ranges is not None
    ranking = ranking_in(job.out.flatten(2), job.ranges, job.starts_at_zero, indices, values)
    is_in_l2 = job.out.nbytes <= 2 * L2_BYTES  # for the most part
    ranking = ranking._replace(skip_absent=True, discardable=is_in_l2, scratch_bytes=scratch_bytes)
    ranking = ranking._replace(leaves_short=job.unranked is not None, packing=job.packing)
    if job.blocks is None:
        return ranking._replace(offsets=None if job.starts_at_zero else job.ranges[2])
    # The list of blocks is a page table from columns to positions.
    table = job.blocks.flatten(2)[:, job.first_column // job.block_size :]
    return ranking._replace(offsets=None, page_table=table, page_size=job.block_size)
