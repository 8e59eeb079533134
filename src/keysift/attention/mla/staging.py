"""A prefill reads each latent many times, so it pays to convert them once, into scratch."""

from dataclasses import dataclass

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention
from keysift.attention.softmax import SoftmaxConfig
from keysift.device.struct_args import RowsConfig, rows_struct, strided_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program
from keysift.sizes import ceil_div, round_length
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
    quantised: bool
    to_codes: bool


def _most_tokens(job: Attention, to_codes: bool) -> int:
    """That fit in the scratch, and are read often enough to repay their conversion."""
    rows, most = job.rows, _MOST_BYTES // (648 if to_codes else 1152)
    if job.indices is None:
        return most if rows.size >= 4 * _LEAST_READS * rows.sequence_count else 0
    return min(most, rows.size * job.indices.shape[2] * (1 + to_codes) // _LEAST_READS)


def staged(program: Program, job: Attention, *, to_codes: bool) -> Attention | None:
    """The job on a copy of its latents, as `codes.cuh` has them or else in the dtype of `q`, if that pays.

    The copy is of the whole store or, if they are fewer, of the pages that the table may name.
    """
    assert job.rope is not None
    rows, size, pages = job.rows, max(job.rows.page_size, 1), job.k.data.shape[0]
    most_pages, table = 0 if job.batch_invariant else _most_tokens(job, to_codes) // size, None
    if job.k.paged and rows.sequence_count <= _MOST_SEQUENCES:
        fitting = min(most_pages, pages - 1) // rows.sequence_count
        each = program.length.ask(lambda n: min(ceil_div(round_length(n), size), fitting + 1))
        if each <= fitting:
            pages, table = rows.sequence_count * each, program.scratch((rows.sequence_count, each), torch.int32)
    if pages > most_pages:
        return None
    tokens, sequences = (pages, *job.k.data.shape[1:-1]), rows.sequence_count if table else 1
    latents = program.scratch((*tokens, 512), FP8 if to_codes else job.q.dtype)
    ropes = program.scratch((*tokens, 64), torch.bfloat16 if to_codes else job.q.dtype)
    scales = program.scratch((*tokens, 2), torch.float32) if to_codes else None
    program.launch(
        StageConfig(RowsConfig.of(rows), SoftmaxConfig.of(job), job.k.scale is not None, to_codes),
        (ceil_div(pages * size // sequences, _THREADS // 32), sequences),
        _THREADS,
        rows=rows_struct(rows, job.k),
        k=strided_struct(job.k.data),
        scale=strided_struct(job.k.scale),
        rope=strided_struct(job.rope.data),
        positions=pages * size // sequences,
        latents=latents,
        ropes=ropes,
        scales=scales,
        table=table,
    )
    rows = rows._replace(page_table=table or rows.page_table)
    return job._replace(k=Tokens(latents, scales), rope=Tokens(ropes), rows=rows)
