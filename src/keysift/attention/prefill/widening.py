"""prefill.cu multiplies 16-bit values. It reads each many times, so it pays to widen 8-bit ones once, into scratch."""

from dataclasses import dataclass

import torch

from keysift.attention.job import Attention
from keysift.attention.plan import pages_of_each
from keysift.attention.softmax import SoftmaxConfig
from keysift.buffer import Buffer
from keysift.device.struct_args import RowsConfig, rows_struct, strided_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program, require
from keysift.store import Tokens

_MOST_BYTES = 256 << 20
_LEAST_READS = 16  # of a token, on average
_THREADS = 256


@dataclass(frozen=True)
class WidenConfig(Config):
    source = "attention/prefill/widen_kv.cu"
    rows: RowsConfig
    softmax: SoftmaxConfig
    dim: int
    integer_codes: bool
    groups: int
    half_scales: bool


def widened(program: Program, job: Attention, sizes: Buffer) -> Attention:
    """The job on a copy of its 8-bit stores, whose format the decode kernel must cover. It declines if none pays.

    Nothing is copied unless one of the unions' `sizes` is positive.
    """
    k, v, rows, form = job.k, job.values, job.rows, job.k.format
    most = min(_MOST_BYTES // (4 * k.heads * k.dim), rows.size * job.source.width // _LEAST_READS)
    extent, table = k.data.shape[:-2], None
    if k.paged:
        require(rows.sequence_count)
        each = pages_of_each(program.length, rows.page_size, most // (rows.page_size * rows.sequence_count))
        extent = (rows.sequence_count * each, rows.page_size)
        table = program.scratch((rows.sequence_count, each), torch.int32)
    tokens = extent[0] * max(rows.page_size, 1)
    require(tokens <= most)
    copies = program.scratch((2, *extent, k.heads, k.dim), job.q.dtype)
    is_integer, is_half = form.dtype == torch.int8, form.scale_dtype == torch.float16
    program.launch(
        WidenConfig(RowsConfig.of(rows), SoftmaxConfig.of(job), k.dim, is_integer, form.groups, is_half),
        (8 * program.gpu.multiprocessors,),
        _THREADS,
        rows=rows_struct(rows, k),
        k=strided_struct(k.data) + strided_struct(k.scale),
        v=strided_struct(v.data) + strided_struct(v.scale),
        heads=k.heads,
        positions=tokens // max(rows.sequence_count, 1),
        tokens=tokens,
        sizes=sizes,
        unions=sizes.numel(),
        copies=copies,
        table=table,
    )
    return job._replace(k=Tokens(copies[0]), v=Tokens(copies[1]), rows=rows._replace(page_table=table))
