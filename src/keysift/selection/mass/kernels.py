"""Weighs and ranks rows, in pieces that fit in the scratch. Only sketches have kernels of their own."""

from typing import NamedTuple

import torch

from keysift.ranking import tuned as tuned_ranking
from keysift.ranking.job import Ranking
from keysift.ranking.kernels import rank
from keysift.ranking.plan import MOST_K
from keysift.runtime.program import Fallback, Kernel, Program
from keysift.selection import packing
from keysift.selection.job import Selection, ranking_in
from keysift.selection.mass import compose, tuned
from keysift.selection.mass.job import Softmax, Weighing
from keysift.sizes import pieces, round_length


class _Room(NamedTuple):
    job: Selection
    logit_bytes: int

    def _bytes(self) -> tuple[int, int, int]:
        """That there are, that a position takes, and that a row's rotated queries do."""
        (_, heads, dim), scratch = self.job.query.q.shape, self.job.scratch_bytes
        # The rest is for each softmax's partial sums, the ranking kernel's own scratch and the allocator's rounding.
        return scratch - scratch // 8, self.logit_bytes * heads + 4 * self.job.keys.heads, 4 * heads * dim

    def piece_rows(self, width: int) -> int:
        """A piece ends between sequences if they all have their draft rows."""
        (room, position, queries), rows = self._bytes(), self.job.query.rows
        most = max(room // (position * width + queries), 1)
        return most - most % rows.query_length if rows.query_length <= most < rows.size else most

    def packed_columns(self) -> int:
        room, position, queries = self._bytes()
        return (room - self.job.query.rows.size * queries) // position


def _steps(program: Program, job: Selection, softmax: Softmax, width: int) -> tuple[Weighing, Ranking]:
    q, _, rows, _, batch_invariant, keep_first, keep_last = job.query
    mass = packing.new_scores(program, job, width).flatten(2)
    ranges = program.scratch((2, mass.shape[0]), torch.int32)
    weighing = Weighing(q, job.keys, rows, *softmax, keep_first, keep_last, batch_invariant, mass, ranges)
    ranking = ranking_in(mass, ranges, rows.starts is None, job.indices, job.values)
    return weighing, ranking._replace(skip_absent=True, discardable=True, scratch_bytes=job.ranking_bytes)


def _weigh_sketches_and_rank(program: Program, job: Selection, softmax: Softmax, width: int) -> None:
    weighing, ranking = _steps(program, job, softmax, width)
    if job.indices.shape[2] > MOST_K:
        tuned.weigh(program, weighing)
        return rank(program, ranking)
    tuned.weigh(program, weighing._replace(unranked=job.unranked, packing=job.packing))
    tuned_ranking.rank(program, ranking._replace(leaves_short=job.unranked is not None, packing=job.packing))


def _on_sketches(program: Program, task: tuple[Selection, Softmax]) -> None:
    (job, softmax), width = task, program.length.ask(round_length)
    (count, groups, k), room = job.indices.shape, _Room(job, logit_bytes=2)
    piece_rows, columns, most_rows = room.piece_rows(width), room.packed_columns(), tuned.most_rows(groups, width)
    if packing.may_pay(job, piece_rows) and count <= most_rows and k <= MOST_K and columns >= width:
        packed, job = packing.pack(program, job, columns)
        _weigh_sketches_and_rank(program, packed, softmax, width)
    for part in pieces(count, min(piece_rows, most_rows)):
        _weigh_sketches_and_rank(program, job.cut(part), softmax, width)


TUNED = Kernel("cuda", _on_sketches)


def select(program: Program, job: Selection, softmax: Softmax) -> None:
    reason = program.attempt(TUNED, (job, softmax)) if job.keys.bits else ""
    if reason:
        program.fallbacks.append(Fallback("cuda", reason, "torch" if "triton" in program.barred else "triton"))
    if reason is not None:
        width = program.length.ask(round_length)
        for part in pieces(job.query.rows.size, _Room(job, logit_bytes=4).piece_rows(width)):
            weighing, ranking = _steps(program, job.cut(part), softmax, width)
            compose.weigh(program, weighing)
            rank(program, ranking)
