"""Weighing tokens by their sketches on Hopper: one kernel for the logits, and one for their sum over heads."""

import math
from dataclasses import dataclass

import torch

from keysift.device.shares import MOST_STEPS, Balance, balance_struct
from keysift.device.struct_args import RowsConfig, require_addressable, rows_struct, strided_struct
from keysift.quant.job import Rotating
from keysift.quant.kernels import ROTATE
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program, require
from keysift.selection.mass.job import Weighing
from keysift.sizes import ceil_div

# As in the sources.
_CHUNK, _TILE, _SUM_THREADS = 256, 16, 256
_SUM_STEP = 8 * _SUM_THREADS

_MOST_WARPS = 8
_MOST_QUERIES = 16  # for one warp, which holds them in registers
_MOST_QUERY_WORDS = 32  # of one lane
_MOST_ROWS = 8192  # every block reads the ends of all


@dataclass(frozen=True)
class LogitsConfig(Config):
    source = "selection/mass/sketch_logits.cu"
    batch: RowsConfig
    dim: int
    bits: int
    key_heads: int
    group: int
    block_heads: int
    warps: int
    run_rows: int
    capped: bool
    vector_loads: bool


@dataclass(frozen=True)
class SumConfig(Config):
    source = "selection/mass/sum_heads.cu"
    batch: RowsConfig
    key_heads: int
    group: int
    has_sink: bool


def _require_covered(job: Weighing, most_queries: int) -> None:
    keys, (count, heads, _) = job.keys, job.q.shape
    require(keys.paged and keys.page_size % _TILE == 0, f"keys are not in pages of a multiple of {_TILE} tokens")
    require(keys.dim <= 256 and keys.dim % 16 == 0, f"keys hold {keys.format}, and not up to 256 in multiples of 16")
    require(heads // keys.heads <= most_queries, f"q has over {most_queries} heads for each head of keys")
    require(count <= _MOST_ROWS, f"rows has over {_MOST_ROWS} rows")
    require(count * keys.heads * (job.out.shape[1] // _CHUNK + 1) < MOST_STEPS, "rows has too many positions")
    require_addressable(job.rows, "keys", keys, alignment=4)


def weigh(program: Program, job: Weighing) -> None:
    keys, rows, (count, heads, dim), (units, width) = job.keys, job.rows, job.q.shape, job.out.shape
    lane_words = ceil_div(keys.format.vector_bytes, 16)
    most_queries = min(_MOST_QUERY_WORDS // (lane_words * 8 // keys.bits) * 4, _MOST_QUERIES)
    _require_covered(job, most_queries)
    group, chunks, multiprocessors = heads // keys.heads, width // _CHUNK, program.gpu.multiprocessors

    rotated = program.scratch((count, keys.heads, group, dim), torch.float32)
    program.run(ROTATE, Rotating(job.q, rotated))
    sink = job.sink
    if sink and sink.dtype != torch.float32:
        program.call(torch.Tensor.copy_, sink := program.scratch(sink.shape, torch.float32), job.sink)

    # The warps of a block read the same tokens for different heads, which lie side by side.
    block_heads = max(n for n in range(1, _MOST_WARPS + 1) if keys.heads % n == 0)
    warps, head_sets = _MOST_WARPS // block_heads * block_heads, keys.heads // block_heads
    run_rows = 1 if rows.one_per_sequence else min(rows.query_length, most_queries // group)
    vector_loads = keys.format.vector_bytes % 16 == 0 and keys.data.is_aligned()
    logits = program.scratch((count, heads, width), torch.float16)
    partial_sums = program.scratch((count, heads, chunks, 2), torch.float32)
    shares = min(max(2 * multiprocessors // head_sets, 1), count * chunks)
    batch = RowsConfig.of(rows)
    cap = job.softcap or 0.0
    program.launch(
        LogitsConfig(batch, dim, keys.bits, keys.heads, group, block_heads, warps, run_rows, cap > 0, vector_loads),
        (head_sets, shares),
        32 * warps,
        256,
        rows=rows_struct(rows, keys),
        balance=balance_struct(Balance(shares, 1)),
        codes=strided_struct(keys.data),
        scales=strided_struct(keys.scale),
        q=rotated,
        logits=logits,
        partial_sums=partial_sums,
        width=width,
        scale=job.scale / cap if cap else job.scale * math.log2(math.e),
        cap=cap * math.log2(math.e),
    )
    shares = min(4 * multiprocessors, units * ceil_div(width, _SUM_STEP))
    program.launch(
        SumConfig(batch, keys.heads, group, sink is not None),
        (shares,),
        _SUM_THREADS,
        256,
        rows=rows_struct(rows, keys),
        balance=balance_struct(Balance(shares, 1)),
        logits=logits,
        partial_sums=partial_sums,
        sink=sink,
        width=width,
        keep_first=job.keep_first,
        keep_last=job.keep_last,
        out=job.out,
        starts=job.ranges[0],
        lengths=job.ranges[1],
    )
