"""Summing in Triton. Tiles lie at fixed positions, so a row's bits do not depend on the width."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from keysift.buffer import Buffer
from keysift.device.triton_args import FUSED, varying
from keysift.device.triton_launch import overlap_with_neighbours
from keysift.ranking.job import ABSENT_BITS
from keysift.runtime.program import Program
from keysift.selection.mass.summing import Summing
from keysift.sizes import ceil_div, ceil_pow2, round_length

_CHUNK = 2048  # logits with one peak and one sum
_TILE_ELEMENTS = 2048
_MOST_PROGRAMS = 32  # for each multiprocessor
_ABSENT = tl.constexpr(ABSENT_BITS)
_LOWEST = tl.constexpr(-3e38)  # finite, so that the difference of two peaks is never NaN


class _Logits(NamedTuple):
    data: Buffer
    stride: Any
    starts: Buffer
    lengths: Buffer
    chunks: Any  # in a row
    scale: float
    softcap: float | None
    GROUP: Any
    KV_HEADS: Any
    CHUNK: Any


@triton.jit
def _load(logits: tl.tuple, row: tl.tensor, column: tl.tensor, seen: tl.tensor) -> tl.tensor:
    raw = tl.load(logits.data + row.to(tl.int64) * logits.stride + column, seen, -float("inf"))
    scaled = raw * logits.scale
    if logits.softcap is not None:
        capped = logits.softcap * (2 * tl.sigmoid(2 * scaled / logits.softcap) - 1)
        scaled = tl.where(raw == -float("inf"), raw, capped)
    return scaled


@triton.jit(do_not_specialize=["items"])
def _chunk_sums(logits: tl.tuple, peaks: tl.tensor, sums: tl.tensor, items: tl.tensor) -> None:
    overlap_with_neighbours()
    item = tl.program_id(0)
    while item < items:
        row, chunk = item // logits.chunks, item % logits.chunks
        owner = row // (logits.GROUP * logits.KV_HEADS) * logits.KV_HEADS + row % logits.KV_HEADS
        start = tl.load(logits.starts + owner)
        end = start + tl.load(logits.lengths + owner)
        if (chunk * logits.CHUNK < end) & ((chunk + 1) * logits.CHUNK > start):
            column = chunk * logits.CHUNK + tl.arange(0, logits.CHUNK)
            values = _load(logits, row, column, (column >= start) & (column < end))
            peak = tl.maximum(tl.max(values), _LOWEST)
            tl.store(peaks + item, peak)
            tl.store(sums + item, tl.sum(tl.exp(values - peak)))
        item += tl.num_programs(0)


@triton.jit(do_not_specialize=["keep_first", "keep_last", "items"])
def _sum_heads(
    logits: tl.tuple,
    peaks: tl.tensor,
    sums: tl.tensor,
    sink: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    keep_first: tl.tensor,
    keep_last: tl.tensor,
    items: tl.tensor,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    overlap_with_neighbours()
    item = tl.program_id(0)
    while item < items:
        tiles = logits.chunks * (logits.CHUNK // TILE)
        owner, first = item // tiles, item % tiles * TILE
        start = tl.load(logits.starts + owner)
        end = start + tl.load(logits.lengths + owner)
        if (first < end) & (first + TILE > start):
            head, kv_head = tl.arange(0, HEADS), owner % logits.KV_HEADS
            exists = head < logits.GROUP
            row = ((owner // logits.KV_HEADS * logits.GROUP + head) * logits.KV_HEADS + kv_head)[:, None]
            column = first + tl.arange(0, TILE)
            seen = (column >= start) & (column < end)
            values = _load(logits, row, column[None, :], exists[:, None] & seen[None, :])

            # Each head's denominator, from its chunks and its sink.
            peak, total = tl.full((HEADS,), _LOWEST, tl.float32), tl.zeros((HEADS,), tl.float32)
            if sink is not None:
                peak = tl.maximum(peak, tl.load(sink + kv_head * logits.GROUP + head, exists, 0.0).to(tl.float32))
                total += 1.0
            base = start // logits.CHUNK
            while base * logits.CHUNK < end:
                chunk = base + tl.arange(0, 32)[None, :]
                written = exists[:, None] & (chunk * logits.CHUNK < end)
                found = tl.load(peaks + row * logits.chunks + chunk, written, _LOWEST)
                higher = tl.maximum(peak, tl.max(found, 1))
                parts = tl.load(sums + row * logits.chunks + chunk, written, 0.0) * tl.exp(found - higher[:, None])
                peak, total = higher, total * tl.exp(peak - higher) + tl.sum(parts, 1)
                base += 32

            mass = tl.sum(tl.exp(values - peak[:, None]) * (1 / tl.maximum(total, 1.0))[:, None], 0)
            is_kept = (column < start + keep_first) | (column >= end - keep_last)
            target, mass = out + owner.to(tl.int64) * out_stride + column, tl.where(is_kept, float("inf"), mass)
            is_there = tl.max((values != -float("inf")).to(tl.int32), 0) > 0
            mass = tl.where(is_there, mass.to(tl.int32, bitcast=True), _ABSENT).to(tl.float32, bitcast=True)
            tl.store(target, mass, seen)
        item += tl.num_programs(0)


def _programs(program: Program, rows: int, items_in_row: int) -> int:
    """Most items may lie past their row's end, and a loop skips one sooner than a GPU starts a program for it.

    With no factor in common with `items_in_row`, each program gets items from all along the rows.
    """
    counts = range(_MOST_PROGRAMS * program.gpu.multiprocessors, 0, -1)
    return min(next(count for count in counts if math.gcd(count, max(items_in_row, 1)) == 1), rows * items_in_row)


def sum_probabilities(program: Program, job: Summing) -> None:
    rows, owners = job.logits.shape[0], job.out.shape[0]
    group, chunks = rows // owners, program.length.ask(lambda n: ceil_div(round_length(n), _CHUNK))
    logits = _Logits(
        job.logits,
        varying(job.logits.stride(0)),
        job.starts,
        job.lengths,
        varying(chunks),
        float(job.scale),
        None if job.softcap is None else float(job.softcap),
        *map(tl.constexpr, (group, job.kv_heads, _CHUNK)),
    )
    peaks, sums = (program.scratch((rows, chunks), torch.float32) for _ in range(2))
    program.launch_triton(_chunk_sums, _programs(program, rows, chunks), logits, peaks, sums, rows * chunks, **FUSED)
    heads = ceil_pow2(group)
    tile = max(min(_TILE_ELEMENTS // heads, _CHUNK // 2), 32)
    tiles, written = chunks * (_CHUNK // tile), (job.out, job.out.stride(0), job.keep_first, job.keep_last)
    arguments = (logits, peaks, sums, job.sink, *written, owners * tiles, heads, tile)
    program.launch_triton(_sum_heads, _programs(program, owners, tiles), *arguments, **FUSED)
