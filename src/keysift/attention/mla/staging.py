"""A prefill reads each latent many times, so it pays to convert them once, into scratch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention, Source
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import START_COST, leftover_balance
from keysift.attention.mla.staging_plan import MOST_ALLOTTED_SEQUENCES, Extent, StagingPlan
from keysift.attention.softmax import SoftmaxConfig
from keysift.buffer import Buffer
from keysift.device.struct_args import RowsConfig, rows_struct, strided_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program
from keysift.sizes import ceil_div
from keysift.store import Tokens

# The speed on the cache itself as a share of that on the copy, by `forms`.
_LEFTOVER_PACE = {(True, False): 0.68, (True, True): 0.5, (False, True): 0.68}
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


class _Stager(StagingPlan):
    def allot(self, extent: Extent, wave: int | None) -> Staged:
        (program, job, _), rows = self, self.job.rows
        sizes = rows.sequence_count + 1, rows.size, rows.size + 1, rows.size + 1, rows.size + 1, 2
        first_pages, ends, listed_rows, next_rows, round_rows, head_start = (
            program.scratch((size,), torch.int32) for size in sizes
        )
        program.launch(
            AllotConfig(RowsConfig.of(rows)),
            (1,),
            MOST_ALLOTTED_SEQUENCES,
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

    def copy(self, source: Source, extent: Extent, first_pages: Buffer | None = None) -> Source:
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
