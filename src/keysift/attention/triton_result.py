"""Writing attention's results in Triton, and merging partial ones."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from keysift.attention.job import Merging, Result
from keysift.buffer import Buffer
from keysift.device.triton_args import FUSED
from keysift.device.triton_formats import FLOAT_MAX, INF, narrow
from keysift.runtime.program import Program
from keysift.sizes import ceil_div

_PARTS = 32
_COLUMNS = 64


class ResultArg(NamedTuple):
    out: Buffer
    lse: Buffer | None
    sink: Buffer | None
    gate: Buffer | None
    row_stride: int
    head_stride: int
    gate_row_stride: int
    gate_head_stride: int
    HEADS: Any
    DIM: Any


def result_arg(result: Result) -> ResultArg:
    gate_strides = (0, 0) if result.gate is None else result.gate.stride()[:2]
    return ResultArg(*result, *result.out.stride()[:2], *gate_strides, *map(tl.constexpr, result.out.shape[1:]))


@triton.jit
def write_result(
    result: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    writes: tl.tensor,
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
) -> None:
    """Finishes a softmax whose `[queries, columns]` sums and their totals are relative to `exp(peak)`."""
    row, head, empty = row.to(tl.int64), head.to(tl.int64), total == 0
    if result.lse is not None:
        lse = tl.where(empty, -INF, peak + tl.log(tl.where(empty, 1.0, total)))
        tl.store(result.lse + row * result.HEADS + head, lse, writes & (tl.zeros_like(row) == tl.min(column)))
    if result.sink is not None:
        total += tl.exp(tl.load(result.sink + head, writes, 0.0).to(tl.float32) - peak)
    out = sums * (1.0 / tl.where(empty, 1.0, total))[:, None]
    inside = writes[:, None] & (column[None, :] < result.DIM)
    if result.gate is not None:
        gates = result.gate + (row * result.gate_row_stride + head * result.gate_head_stride)[:, None]
        out *= tl.sigmoid(tl.load(gates + column[None, :], inside, 0.0).to(tl.float32))
    outs = result.out + (row * result.row_stride + head * result.head_stride)[:, None]
    tl.store(outs + column[None, :], narrow(tl.where(empty[:, None], 0.0, out), result.out.dtype.element_ty), inside)


@triton.jit
def _finite_lses(lses: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    lse = tl.load(lses, wanted, -INF).to(tl.float32)
    return tl.where(lse == INF, -INF, lse)


@triton.jit(do_not_specialize=["parts", "lse_part_stride", "lse_row_stride", "lse_head_stride"])
def _merge(
    outs: tl.tensor,
    part_stride: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    lses: tl.tensor,
    lse_part_stride: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    parts: tl.tensor,
    result: tl.tuple,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Parts add up in a fixed tree, to which empty ones make no difference."""
    TILES: tl.constexpr = (result.DIM + COLUMNS - 1) // COLUMNS
    vector = (tl.program_id(0) // TILES).to(tl.int64)
    row, head = vector // result.HEADS, vector % result.HEADS
    column = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    outs += row * row_stride + head * head_stride
    lses += row * lse_row_stride + head * lse_head_stride

    peak = tl.full((1,), -FLOAT_MAX, tl.float32)
    total, sums = tl.zeros((1,), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    first = 0
    while first < parts:
        part = (first + tl.arange(0, PARTS)).to(tl.int64)
        lse = _finite_lses(lses + part * lse_part_stride, part < parts)
        inside = (part < parts)[:, None] & (column < result.DIM)[None, :]
        values = tl.load(outs + part[:, None] * part_stride + column[None, :], inside, 0.0).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(lse))
        weight, decay, peak = tl.exp(lse - new_peak), tl.exp(peak - new_peak), new_peak
        total = total * decay + tl.sum(weight)
        sums = (
            sums * decay[:, None] + tl.sum(tl.where((lse == -INF)[:, None], 0.0, weight[:, None] * values), 0)[None, :]
        )
        first += PARTS
    one = tl.zeros((1,), tl.int64)
    write_result(result, row + one, head + one, column, one == 0, sums, peak, total)


def merge(program: Program, job: Merging) -> None:
    outs, lses, result = job
    parts, count, heads, dim = outs.shape
    program.launch_triton(
        _merge,
        count * heads * ceil_div(dim, _COLUMNS),
        outs,
        *outs.stride()[:3],
        lses,
        *lses.stride(),
        parts,
        result_arg(result),
        _PARTS,
        _COLUMNS,
        num_warps=2,
        **FUSED,
    )
