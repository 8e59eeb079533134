"""A prefill reads each latent many times, so it pays to convert them once, into scratch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention, Source
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import START_COST, TILE, WIDE, leftover_balance
from keysift.attention.plan import pages_of_each
from keysift.attention.segments import MOST_DRAFT_ROWS, can_balance
from keysift.attention.softmax import SoftmaxConfig
from keysift.buffer import Buffer
from keysift.device.struct_args import RowsConfig, rows_struct, strided_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Length, Program
from keysift.sizes import ceil_div
from keysift.store import Tokens

_MOST_BYTES = 512 << 20
# Reads of a token by a block of heads, on average, for its copy to pay: by whether the cache and the copy hold codes.
_LEAST_READS = {(True, False): 12, (True, True): 5, (False, True): 12}
# The same where the GPU chooses. Rows that it leaves over are slower than those of a call that makes no copy.
_LEAST_ALLOTTED_READS = {(True, False): 9, (True, True): 4.5, (False, True): 11}
# Likewise, the speed on the cache itself as a share of that on the copy.
_LEFTOVER_PACE = {(True, False): 0.68, (True, True): 0.5, (False, True): 0.68}
# Likewise, in waves of blocks: what a chunk must pass for any copy to pay, and a batch for the GPU's choosing to.
_FEW_WAVES = {(True, False): 0.24, (True, True): 0.5, (False, True): 1}
_FEW_ALLOTTED_WAVES = {(True, False): 3, (True, True): 1, (False, True): 3}
_USUAL_WIDTH = 2048  # of the rows in those waves
_ROW_TOKENS = 10 * TILE  # on whose conversion a copy saves as much as on starting a row
_LEAST_WAVE_TOKENS = 8 * TILE  # for each multiprocessor
_LEAST_DENSE_ROWS = 32  # of a sequence
_FEW_TOKENS = 8  # for each row: copying them takes less time than choosing among them
_MOST_TABLE_ENTRIES = 1 << 22
_MOST_ALLOTTED_ROWS = 65536  # each block that takes the leftovers looks at all of them
_MOST_ALLOTTED_SEQUENCES = 1024  # the threads of allot_pages.cu
_WARPS, _RESIDENT = 8, 6  # as in stage_latents.cu


@dataclass(frozen=True)
class AllotConfig(Config):
    source = "attention/mla/allot_pages.cu"
    rows: RowsConfig


@dataclass(frozen=True)
class StageConfig(Config):
    source = "attention/mla/stage_latents.cu"
    rows: RowsConfig
    softmax: SoftmaxConfig
    form: FormConfig
    to_codes: bool

    @property
    def since(self) -> int | None:
        return None if self.to_codes else 80


class Leftovers(NamedTuple):
    """From allot_pages.cu."""

    next_rows: Buffer
    round_rows: Buffer
    head_start: Buffer
    overtake: bool  # they start beside the last wave of the other rows, which are taken in turns


class Staged(NamedTuple):
    job: Attention  # on the copy
    leftovers: Leftovers | None = None  # which see nothing in `job`
    listed_rows: Buffer | None = None  # all others, if they are taken in turns


class _Extent(NamedTuple):
    pages: int
    each: int = 0  # pages of one sequence in the copy's table, or 0 if it is of the whole store


class _Stager(NamedTuple):
    program: Program
    job: Attention
    to_codes: bool

    @property
    def forms(self) -> tuple[bool, bool]:
        return self.job.k.scale is not None, self.to_codes

    @property
    def waves(self) -> float:
        count, heads, _ = self.job.q.shape
        return count * ceil_div(heads, WIDE) / self.program.gpu.multiprocessors

    def repays_a_launch(self) -> bool:
        """Any call that fills the GPU does, and a smaller sparse chunk if its rows are long enough."""
        (program, job, _), (count, heads, _) = self, self.job.q.shape
        if count >= program.gpu.multiprocessors:
            return True
        is_chunk = job.rows.query_length > MOST_DRAFT_ROWS and job.extra is None and heads > WIDE // 2
        if not (program.gpu.has_wgmma and is_chunk and self.waves > _FEW_WAVES[self.forms]):
            return False
        least = int(_LEAST_WAVE_TOKENS / self.waves)
        return job.source.width >= least and program.length.exceeds(least - 1)

    def repays_allotting(self) -> bool:
        """That costs a call 10 to 25 us, and gains nothing if its contexts turn out long."""
        if self.job.indices is None:
            return True
        row = (self.job.source.width + _ROW_TOKENS) / (_USUAL_WIDTH + _ROW_TOKENS)
        return self.waves * row > _FEW_ALLOTTED_WAVES[self.forms]

    def least_reads(self, *, allotted: bool) -> float:
        reads = (_LEAST_ALLOTTED_READS if allotted else _LEAST_READS)[self.forms]
        return reads / ceil_div(self.job.q.shape[1], WIDE)

    def most_pages(self, source: Source, *, allotted: bool) -> int:
        """That fit in the scratch, and may be read often enough to repay their conversion."""
        rows, most = source.rows, _MOST_BYTES // (644 if self.to_codes else 1152)
        if source.indices is not None:
            most = min(most, int(rows.size * source.width / self.least_reads(allotted=allotted)))
        return most // max(rows.page_size, 1)

    def extent(self, source: Source, length: Length | None) -> _Extent | None:
        """Of a copy of all that the rows may see, if that pays."""
        rows, pages, most = source.rows, source.k.data.shape[0], self.most_pages(source, allotted=False)
        if source.indices is None and rows.size < _LEAST_DENSE_ROWS * rows.sequence_count:
            return None
        if length is not None and source.k.paged:
            fitting = min(most, pages - 1) // rows.sequence_count
            if (each := pages_of_each(length, rows.page_size, fitting)) <= fitting:
                return _Extent(rows.sequence_count * each, each)
        return _Extent(pages) if pages <= most else None

    def allotted_extent(self, whole: _Extent | None) -> _Extent | None:
        """Of a copy for the sequences that the GPU chooses, if that can do better than the `whole`."""
        (program, job, _), rows = self, self.job.rows
        if not (program.gpu.has_wgmma and job.k.paged and job.extra is None and rows.query_length > MOST_DRAFT_ROWS):
            return None
        if not (1 < rows.sequence_count <= _MOST_ALLOTTED_SEQUENCES and self.repays_allotting()):
            return None
        if whole and whole.pages * rows.page_size <= _FEW_TOKENS * max(rows.size, 2048):
            return None
        most = self.most_pages(job.source, allotted=True)
        if not (most and can_balance(rows.size, program.length, _MOST_ALLOTTED_ROWS)):
            return None
        each = pages_of_each(program.length, rows.page_size, most)
        fits = rows.sequence_count * each <= _MOST_TABLE_ENTRIES
        return _Extent(min(most, rows.sequence_count * each), each) if fits else None

    def allot(self, extent: _Extent, wave: int | None) -> Staged:
        (program, job, _), rows = self, self.job.rows
        sizes = rows.sequence_count + 1, rows.size, rows.size + 1, rows.size + 1, rows.size + 1, 2
        first_pages, ends, listed_rows, next_rows, round_rows, head_start = (
            program.scratch((size,), torch.int32) for size in sizes
        )
        program.launch(
            AllotConfig(RowsConfig.of(rows)),
            (1,),
            _MOST_ALLOTTED_SEQUENCES,
            10 << 10,
            rows=rows_struct(rows, job.k),
            width=rows.limit if job.indices is None else job.source.width,
            least_reads=self.least_reads(allotted=True),
            capacity=extent.pages,
            wave=wave or 1,
            pace=_LEFTOVER_PACE[self.forms],
            start_cost=START_COST,
            shares=leftover_balance(program.gpu, job.q.shape[1]).shares,
            first_pages=first_pages,
            copied_ends=ends,
            listed_rows=listed_rows,
            next_rows=next_rows,
            round_rows=round_rows,
            head_start=head_start,
        )
        source = self.copy(job.source, extent, first_pages)
        on_copy = job.over(source._replace(rows=source.rows._replace(ends=ends)))
        leftovers = Leftovers(next_rows, round_rows, head_start, overtake=bool(wave))
        return Staged(on_copy, leftovers, listed_rows if wave else None)

    def copy(self, source: Source, extent: _Extent, first_pages: Buffer | None = None) -> Source:
        (program, job, to_codes), (pages, each) = self, extent
        k, rows, size, form = source.k, source.rows, max(source.rows.page_size, 1), FormConfig.of(source, job.q.dtype)
        table = program.scratch((rows.sequence_count, each), torch.int32) if each else None
        tokens = (pages, *k.data.shape[1:-1])
        # Beside codes the rope stays in bfloat16, and so takes two of their elements a value.
        vectors = program.scratch((*tokens, 512 + form.rope_dim * (1 + to_codes)), FP8 if to_codes else job.q.dtype)
        scales = program.scratch((*tokens, 1), torch.float32) if to_codes else None
        program.launch(
            StageConfig(RowsConfig.of(rows), SoftmaxConfig.of(job), form, to_codes),
            (min(ceil_div(pages * size, _WARPS), _RESIDENT * program.gpu.multiprocessors),),
            32 * _WARPS,
            rows=rows_struct(rows, k),
            k=strided_struct(k.data),
            scale=strided_struct(k.scale),
            rope=strided_struct(source.rope and source.rope.data),
            tokens=pages * size,
            positions=each * size,
            first_pages=first_pages,
            vectors=vectors,
            scales=scales,
            table=table,
        )
        whole, rows = (slice(None),) * len(tokens), rows._replace(page_table=table or rows.page_table)
        rope = Tokens(vectors[(*whole, slice(512, None))]) if form.rope_dim else None
        return source._replace(
            k=Tokens(vectors[(*whole, slice(512))], scales), rope=rope, rows=rows, rope_in_values=False
        )


def staged(program: Program, job: Attention, *, to_codes: bool, wave: int | None) -> Staged | None:
    """The job on a copy of its latents, as `codes.cuh` has them or else in the dtype of `q`, if that pays.

    Only the GPU knows which of several sequences repay their copy, so it chooses. Otherwise the copy is of the whole
    store or, if they are fewer, of the pages that the table may name. An extra cache is copied whole, since no plan
    can ask about its length. `wave` is the rows that a persistent kernel takes at once, if one will take them.
    """
    stager = _Stager(program, job, to_codes)
    if job.batch_invariant or not stager.repays_a_launch():
        return None
    own, other = stager.extent(job.source, program.length), job.extra and stager.extent(job.extra, None)
    if allotted := stager.allotted_extent(own):
        return stager.allot(allotted, wave)
    if own is None or (job.extra and other is None):
        return None
    extra = stager.copy(job.extra, other) if job.extra and other else None
    return Staged(job.over(stager.copy(job.source, own))._replace(extra=extra))
