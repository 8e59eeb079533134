"""Weighing tokens by their sketches in CUDA: one kernel for the logits, and one for their sum over heads."""

import math
from dataclasses import dataclass

import torch

from keysift.buffer import Buffer
from keysift.device.packing import PackingConfig, packing_struct
from keysift.device.shares import MOST_STEPS, Balance, balance_struct
from keysift.device.struct_args import RowsConfig, require_addressable, rows_struct, strided_struct, unranked_struct
from keysift.quant.job import Rotating
from keysift.quant.kernels import ROTATE
from keysift.rotation import SIGN_MODULUS, SIGN_OFFSET
from keysift.runtime.backend import Gpu
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Program, Struct, require
from keysift.selection.mass.job import Weighing
from keysift.sizes import ceil_div, ceil_pow2

# As in the sources.
_CHUNK, _STAGE, _TILE = 256, 64, 16
_SUM_THREADS, _SUM_STEP = 512, 1024
_SHARED_BYTES = 256
_LOG2_E = math.log2(math.e)

_MOST_WARPS = 8
_MOST_STAGES = 5  # which also keeps a third block off a multiprocessor
_MOST_QUERIES = 16  # for one warp, which holds them in registers
_MOST_QUERY_WORDS = 32  # of one lane
_SUM_START_COST = 4  # steps
_EARLY_BYTES = 20 << 20
_MOST_FOR_ONE_BLOCK = 2 << 20  # scores, up to which blocks that start early beat more of them
_MOST_ROWS = 8192  # every block reads the ends of all


@dataclass(frozen=True)
class LogitsConfig(FromAmpere):
    source = "selection/mass/sketch_logits.cu"
    batch: RowsConfig
    packing: PackingConfig
    dim: int
    bits: int
    key_heads: int
    group: int
    block_heads: int
    warps: int
    run_rows: int
    capped: bool
    rotates: bool
    operand: str
    sign_offset: int
    sign_modulus: int
    head_major: bool
    copy_bytes: int
    stages: int
    code_stride: int  # between slots, in bytes
    scale_stride: int
    resident: int  # blocks that the registers allow without spills. Past two, the room is for sum_heads.cu.

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.warps * _stage_bytes(self.dim * self.bits // 8) + _SHARED_BYTES


@dataclass(frozen=True)
class SumConfig(FromAmpere):
    source = "selection/mass/sum_heads.cu"
    batch: RowsConfig
    packing: PackingConfig
    key_heads: int
    group: int
    has_sink: bool


def _stage_bytes(key_bytes: int) -> int:
    return _STAGE * (max(ceil_pow2(key_bytes), 16) + 4)


def most_rows(key_heads: int, width: int) -> int:
    """In one job."""
    return min((MOST_STEPS - 1) // (key_heads * (width // _CHUNK + 1)), _MOST_ROWS)


def _require_covered(job: Weighing, most_queries: int) -> None:
    keys, heads = job.keys, job.q.shape[1]
    require(keys.paged and keys.page_size % _TILE == 0, f"keys are not in pages of a multiple of {_TILE} tokens")
    require(keys.dim <= 256 and keys.dim % 16 == 0, f"keys hold {keys.format}, and not up to 256 in multiples of 16")
    require(heads // keys.heads <= most_queries, f"q has over {most_queries} heads for each head of keys")
    require_addressable(job.rows, "keys", keys, alignment=4)
    assert keys.scale is not None
    require(keys.scale.stride(0) % 2 == 0, "the pages of keys.scale are not a multiple of 4 bytes apart")


def _rotates(job: Weighing) -> bool:
    """Whether the kernel rotates the queries itself, while its first keys are on their way."""
    return job.keys.dim in (64, 128, 256) and job.q.dtype.itemsize == 2


def _queries(program: Program, job: Weighing) -> Buffer:
    if _rotates(job):
        return program.aligned(job.q)
    count, heads, dim = job.q.shape
    rotated = program.scratch(job.q.shape, torch.float32)
    program.run(ROTATE, Rotating(job.q, rotated.as_strided((count, 1, heads, dim), (heads * dim, 0, dim, 1))))
    return rotated


def _logits_config(gpu: Gpu, job: Weighing) -> LogitsConfig:
    keys, rows, group = job.keys, job.rows, job.q.shape[1] // job.keys.heads
    tile_words = ceil_div(keys.format.vector_bytes, 16) * 8 // keys.bits  # of one lane, for four queries
    most_queries = min(_MOST_QUERY_WORDS // tile_words * 4, _MOST_QUERIES)
    _require_covered(job, most_queries)
    assert keys.scale is not None
    # The warps of a block read the same tokens for different heads, which lie side by side.
    block_heads = max(n for n in range(1, _MOST_WARPS + 1) if keys.heads % n == 0)
    run_rows = 1 if rows.one_per_sequence else min(rows.query_length, most_queries // group)
    warps, key_bytes = _MOST_WARPS // block_heads * block_heads, keys.format.vector_bytes
    query_words = ceil_div(run_rows * group, 4) * tile_words
    copy_bytes = 16 if key_bytes % 16 == 0 and keys.data.is_aligned() else 4
    return LogitsConfig(
        RowsConfig.of(rows),
        PackingConfig.of(job.packing),
        dim=keys.dim,
        bits=keys.bits,
        key_heads=keys.heads,
        group=group,
        block_heads=block_heads,
        warps=warps,
        run_rows=run_rows,
        capped=job.softcap is not None,
        rotates=_rotates(job),
        operand="Operand::f16" if job.q.dtype == torch.float16 else "Operand::bf16",
        sign_offset=SIGN_OFFSET,
        sign_modulus=SIGN_MODULUS,
        head_major=keys.data.stride(2) > keys.data.stride(1),
        copy_bytes=copy_bytes,
        stages=max(min(gpu.shared_bytes // 2 // (warps * _stage_bytes(key_bytes)), _MOST_STAGES), 2),
        code_stride=keys.data.stride(1),
        scale_stride=2 * keys.scale.stride(1),
        resident=4 if query_words <= 8 and copy_bytes == 16 else 2 if query_words <= 16 else 1,
    )


def _shares(blocks: int, units: int, steps: int) -> int:
    """If that leaves few blocks idle, a multiple of the units: with equal lengths no block then starts on two."""
    return min(blocks - blocks % units if blocks % units <= blocks // 16 else blocks, units * steps)


def _early_pages(job: Weighing) -> dict[str, int]:
    """None are prefetched unless a page's codes, and its scales, each lie together."""
    assert job.keys.scale is not None
    sizes = [_page_bytes(x) for x in (job.keys.data, job.keys.scale)]
    pages = _EARLY_BYTES // (sum(sizes) * job.rows.size) if all(sizes) else 0
    return {"early_pages": pages, "code_bytes": sizes[0], "scale_bytes": sizes[1]}


def _page_bytes(x: Buffer) -> int:
    count, size = math.prod(x.shape[1:]), x.dtype.itemsize
    span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape[1:], x.strides[1:], strict=True))
    is_aligned = (x.alignment | x.offset | x.stride(0) * size | count * size) % 16 == 0
    return count * size if span == count and is_aligned else 0


def _layout_struct(job: Weighing, logits: Buffer) -> Struct:
    return logits.shape[2], *unranked_struct(job.unranked), *packing_struct(job.packing)


def _sum_heads(program: Program, job: Weighing, logits: Buffer, partial_sums: Buffer, sink: Buffer | None) -> None:
    (units, width), key_heads, packing = job.out.shape, job.keys.heads, PackingConfig.of(job.packing)
    blocks = program.gpu.multiprocessors * (1 if units * width <= _MOST_FOR_ONE_BLOCK else 2)
    shares = _shares(blocks, units, ceil_div(width, _SUM_STEP))
    program.launch(
        SumConfig(RowsConfig.of(job.rows), packing, key_heads, job.q.shape[1] // key_heads, sink is not None),
        (shares,),
        _SUM_THREADS,
        _SHARED_BYTES,
        rows=rows_struct(job.rows, job.keys),
        balance=balance_struct(Balance(shares, _SUM_START_COST)),
        logits=logits,
        partial_sums=partial_sums,
        sink=sink,
        layout=_layout_struct(job, logits),
        keep_first=job.keep_first,
        keep_last=job.keep_last,
        out=job.out,
        starts=job.ranges[0],
        lengths=job.ranges[1],
    )


def weigh(program: Program, job: Weighing) -> None:
    config, keys, (count, heads, dim), width = _logits_config(program.gpu, job), job.keys, job.q.shape, job.out.shape[1]
    sink = job.sink
    if sink and sink.dtype != torch.float32:
        program.call(torch.Tensor.copy_, sink := program.scratch(sink.shape, torch.float32), job.sink)
    q, scale = _queries(program, job), job.scale * (dim**-0.5 if config.rotates else 1)

    lines, columns = (1, job.packing.columns) if job.packing and job.packing.origins else (count, width)
    logits = program.scratch((lines, heads, columns), torch.float16)
    partial_sums = program.scratch((lines, heads, columns // _CHUNK, 2), torch.float32)
    head_sets = keys.heads // config.block_heads
    resident = min(config.resident, 2, max(program.gpu.shared_bytes // config.shared_bytes, 1))
    shares = _shares(max(resident * program.gpu.multiprocessors // head_sets, 1), count, width // _CHUNK)
    program.launch(
        config,
        (head_sets, shares),
        32 * config.warps,
        config.shared_bytes,
        rows=rows_struct(job.rows, keys),
        balance=balance_struct(Balance(shares, 1)),
        codes=strided_struct(keys.data),
        scales=strided_struct(keys.scale),
        q=(q, q.stride(0) * q.dtype.itemsize, q.stride(1) * q.dtype.itemsize),
        logits=logits,
        partial_sums=partial_sums,
        layout=_layout_struct(job, logits),
        scale=scale / job.softcap if job.softcap else scale * _LOG2_E,
        cap=(job.softcap or 0) * _LOG2_E,
        **_early_pages(job),
    )
    _sum_heads(program, job, logits, partial_sums, sink)
