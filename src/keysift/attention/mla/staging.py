"""A prefill reads each latent many times, so it pays to convert them once, into scratch."""

from dataclasses import dataclass

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention, Source
from keysift.attention.mla.forms import FormConfig
from keysift.attention.plan import pages_of_each
from keysift.attention.softmax import SoftmaxConfig
from keysift.device.struct_args import RowsConfig, rows_struct, strided_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Length, Program
from keysift.sizes import ceil_div
from keysift.store import Tokens

_MOST_BYTES = 256 << 20
_LEAST_READS = 8  # of a token, on average. Codes gain twice as much from each.
_MOST_SEQUENCES = 65535
_THREADS = 256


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


def _most_tokens(source: Source, to_codes: bool) -> int:
    """That fit in the scratch, and are read often enough to repay their conversion."""
    rows, most = source.rows, _MOST_BYTES // (648 if to_codes else 1152)
    if source.indices is None:
        return most if rows.size >= 4 * _LEAST_READS * rows.sequence_count else 0
    return min(most, rows.size * source.width * (1 + to_codes) // _LEAST_READS)


def _extent(source: Source, length: Length | None, to_codes: bool) -> tuple[int, int] | None:
    """The pages of a copy that pays, and those of each sequence, or 0 if it is of the whole store."""
    rows, size, pages = source.rows, max(source.rows.page_size, 1), source.k.data.shape[0]
    most_pages = _most_tokens(source, to_codes) // size
    if length is not None and source.k.paged and rows.sequence_count <= _MOST_SEQUENCES:
        fitting = min(most_pages, pages - 1) // rows.sequence_count
        each = pages_of_each(length, size, fitting)
        if each <= fitting:
            return rows.sequence_count * each, each
    return (pages, 0) if pages <= most_pages else None


def _copy(program: Program, job: Attention, source: Source, pages: int, each: int, to_codes: bool) -> Source:
    k, rows, size, form = source.k, source.rows, max(source.rows.page_size, 1), FormConfig.of(source, job.q.dtype)
    table = program.scratch((rows.sequence_count, each), torch.int32) if each else None
    tokens, sequences = (pages, *k.data.shape[1:-1]), rows.sequence_count if table else 1
    latents = program.scratch((*tokens, 512), FP8 if to_codes else job.q.dtype)
    ropes = program.scratch((*tokens, 64), torch.bfloat16 if to_codes else job.q.dtype) if form.rope else None
    scales = program.scratch((*tokens, 2), torch.float32) if to_codes else None
    program.launch(
        StageConfig(RowsConfig.of(rows), SoftmaxConfig.of(job), form, to_codes),
        (ceil_div(pages * size // sequences, _THREADS // 32), sequences),
        _THREADS,
        rows=rows_struct(rows, k),
        k=strided_struct(k.data),
        scale=strided_struct(k.scale),
        rope=strided_struct(source.rope and source.rope.data),
        positions=pages * size // sequences,
        latents=latents,
        ropes=ropes,
        scales=scales,
        table=table,
    )
    rows, rope = rows._replace(page_table=table or rows.page_table), None if ropes is None else Tokens(ropes)
    return source._replace(k=Tokens(latents, scales), rope=rope, rows=rows, rope_in_values=False)


def staged(program: Program, job: Attention, *, to_codes: bool) -> Attention | None:
    """The job on a copy of its latents, as `codes.cuh` has them or else in the dtype of `q`, if that pays.

    The copy is of the whole store or, if they are fewer, of the pages that the table may name. An extra cache is
    copied whole, since no plan can ask about its length.
    """
    own = None if job.batch_invariant else _extent(job.source, program.length, to_codes)
    other = job.extra and _extent(job.extra, None, to_codes)
    if own is None or (job.extra and other is None):
        return None
    extra = _copy(program, job, job.extra, *other, to_codes) if job.extra and other else None
    return job.over(_copy(program, job, job.source, *own, to_codes))._replace(extra=extra)
