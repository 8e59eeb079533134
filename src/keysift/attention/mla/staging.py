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
_LEAST_READS = 16  # of a token, on average
_MOST_SEQUENCES = 65535
_THREADS = 256


@dataclass(frozen=True)
class StageConfig(Config):
    source = "attention/mla/stage_latents.cu"
    rows: RowsConfig
    softmax: SoftmaxConfig
    quantised: bool
    to_codes: bool


def _staged_shape(program: Program, job: Attention, token_bytes: int) -> tuple[int, ...] | None:
    """`[sequences, pages, page_size]`, or the tokens of a packed store. None if there are too many to repay it."""
    rows, most = job.rows, _MOST_BYTES // token_bytes
    if job.indices is not None:
        most = min(most, rows.size * job.indices.shape[2] // _LEAST_READS)
    elif rows.size < 2 * _LEAST_READS * rows.sequence_count:
        return None
    if not job.k.paged:
        return job.k.data.shape[:1] if job.k.data.shape[0] <= most else None
    most_pages = most // (rows.sequence_count * rows.page_size)
    pages = program.length.ask(lambda n: min(ceil_div(round_length(n), rows.page_size), most_pages + 1))
    return (rows.sequence_count, pages, rows.page_size) if pages <= most_pages else None


def staged(program: Program, job: Attention, *, to_codes: bool) -> Attention | None:
    """The job on a copy of its latents: as `codes.cuh` has them, or else in the dtype of `q`."""
    assert job.rope is not None
    shape = _staged_shape(program, job, 648 if to_codes else 1152)
    if shape is None or job.batch_invariant or job.rows.sequence_count > _MOST_SEQUENCES:
        return None
    sequences, positions = (shape[0], shape[1] * shape[2]) if job.k.paged else (1, shape[0])
    tokens = (shape[0] * shape[1], shape[2], 1) if job.k.paged else (*shape, 1)
    latents = program.scratch((*tokens, 512), FP8 if to_codes else job.q.dtype)
    ropes = program.scratch((*tokens, 64), torch.bfloat16 if to_codes else job.q.dtype)
    scales = program.scratch((*tokens, 2), torch.float32) if to_codes else None
    table = program.scratch(shape[:2], torch.int32) if job.k.paged else None
    program.launch(
        StageConfig(RowsConfig.of(job.rows), SoftmaxConfig.of(job), job.k.scale is not None, to_codes),
        (ceil_div(positions, _THREADS // 32), sequences),
        _THREADS,
        rows=rows_struct(job.rows, job.k),
        k=strided_struct(job.k.data),
        scale=strided_struct(job.k.scale),
        rope=strided_struct(job.rope.data),
        positions=positions,
        latents=latents,
        ropes=ropes,
        scales=scales,
        table=table,
    )
    return job._replace(k=Tokens(latents, scales), rope=Tokens(ropes), rows=job.rows._replace(page_table=table))
