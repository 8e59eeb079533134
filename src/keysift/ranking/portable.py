"""Top-k in Triton: radix selection, a byte of the key at a time, and then one ordered pass that writes the winners."""

import torch
import triton
import triton.language as tl

from keysift.device.triton_args import FUSED
from keysift.ranking.job import ABSENT_BITS, Ranking
from keysift.ranking.plan import planned_width
from keysift.runtime.program import Program

_BINS = tl.constexpr(256)
_ABSENT = tl.constexpr(ABSENT_BITS)
_INFINITY_BITS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}

# A slice's histograms take 4 KiB of scratch, a thirty-second of its scores.
_SHORTEST_SLICE = 32768
_TILE = 2048


@triton.jit
def _load_keys(
    row: tl.tensor,
    number: tl.tensor,
    end: tl.tensor,
    skip_absent: tl.tensor,
    BITS: tl.constexpr,
    INFINITY: tl.constexpr,
) -> tl.tuple:
    """The scores' bits, unsigned keys in the order of the ranking, and which of `number` are candidates."""
    bits = tl.load(row + number, number < end, 0).to(tl.int32)
    magnitude = bits & ((1 << (BITS - 1)) - 1)
    key = tl.where(bits < 0, -magnitude, magnitude).to(tl.uint32, bitcast=True) + (1 << (BITS - 1))
    key = tl.where(magnitude > INFINITY, 0, key)
    return bits, key, (number < end) & (tl.where(bits == _ABSENT, skip_absent, 0) == 0)


@triton.jit
def _sum_histograms(histograms: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    total = tl.zeros([_BINS], tl.int32)
    while first < last:
        part = first + tl.arange(0, 8)[:, None]
        total += tl.sum(tl.load(histograms + part * _BINS + tl.arange(0, _BINS), part < last, 0), 0)
        first += 8
    return total


@triton.jit
def _as_float(bits: tl.tensor, INFINITY: tl.constexpr) -> tl.tensor:
    if INFINITY == 0x7C00:
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif INFINITY == 0x7F80:
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.float32, bitcast=True)
    return value


@triton.jit(
    do_not_specialize=[
        "score_stride", "index_stride", "value_stride", "table_stride", "table_rows", "table_columns",
        "index_rows", "width", "k", "page_size", "skip_absent", "slices", "phase",
    ],
    do_not_specialize_on_alignment=[
        "scores", "indices", "values", "lengths", "starts", "offsets", "table", "sequences", "out_rows",
    ],
)  # fmt: skip
def _rank(
    scores: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    out_rows: tl.tensor,
    histograms: tl.tensor,
    score_stride: tl.tensor,
    index_stride: tl.tensor,
    value_stride: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    table_columns: tl.tensor,
    index_rows: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    page_size: tl.tensor,
    skip_absent: tl.tensor,
    slices: tl.tensor,
    phase: tl.tensor,
    BITS: tl.constexpr,
    INFINITY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With `histograms`, programs share a row: launch `phase` counts that byte, and one more launch writes."""
    row, part = (tl.program_id(0) // slices).to(tl.int64), tl.program_id(0) % slices
    start = row * 0
    if starts is not None:
        start += tl.load(starts + row)
    stop = row * 0 + width
    if lengths is not None:
        stop = start + tl.load(lengths + row)
    low = tl.minimum(tl.maximum(start, 0), width)
    length = (tl.minimum(tl.maximum(stop, low), width) - low).to(tl.int32)
    scores += row * score_stride + low
    share = tl.cdiv(tl.cdiv(length, TILE), slices) * TILE
    begin = part * share
    end = tl.minimum(begin + share, length)
    lane, bins = tl.arange(0, TILE), tl.arange(0, _BINS)

    # Keys whose `known` bits exceed `threshold` win, and so do the first `wanted` whose known bits equal it.
    threshold, known, wanted = tl.zeros([], tl.uint32), tl.zeros([], tl.uint32), k
    above_before, ties_before, candidates, ties = part * 0, part * 0, length, length
    byte = part * 0
    while (byte < BITS // 8) & (byte <= phase) & ((byte == 0) | (ties > wanted)):
        shift = (BITS - 8 - 8 * byte).to(tl.uint32)
        counts, before = tl.zeros([_BINS], tl.int32), tl.zeros([_BINS], tl.int32)
        if (slices == 1) | (byte == phase):
            at = begin
            while at < end:
                _, key, valid = _load_keys(scores, at + lane, end, skip_absent, BITS, INFINITY)
                digit = ((key >> shift) & (_BINS - 1)).to(tl.int32)
                counts += tl.histogram(digit, _BINS, valid & ((key & known) == threshold))
                at += TILE
        if histograms is not None:
            shared = histograms + (row * (BITS // 8) + byte) * slices * _BINS
            if byte == phase:
                tl.store(shared + part * _BINS + bins, counts)
            else:
                before = _sum_histograms(shared, part * 0, part)
                counts = before + _sum_histograms(shared, part, slices)
        if byte == 0:
            candidates = tl.sum(counts)
        from_here_up = tl.sum(counts) - tl.cumsum(counts) + counts
        chosen = tl.max(tl.where(from_here_up >= wanted, bins, 0))
        wanted -= tl.sum(tl.where(bins > chosen, counts, 0))
        ties = tl.sum(tl.where(bins == chosen, counts, 0))
        above_before += tl.sum(tl.where(bins > chosen, before, 0))
        ties_before = tl.sum(tl.where(bins == chosen, before, 0))
        threshold |= chosen.to(tl.uint32) << shift
        known |= tl.full([], _BINS - 1, tl.uint32) << shift
        byte += 1
    if phase < BITS // 8:
        return

    target = row
    if out_rows is not None:
        target = tl.load(out_rows + row).to(tl.int64)
        if (length == 0) | (target < 0) | (target >= index_rows):
            return
    indices += target * index_stride
    sequence = row
    if sequences is not None:
        sequence = tl.load(sequences + row).to(tl.int64)
    largest = tl.full([], (1 << 31) - 1, tl.int32)  # a number that would pass it is written as -1
    at = begin
    while at < end:
        number = at + lane
        bits, key, valid = _load_keys(scores, number, end, skip_absent, BITS, INFINITY)
        above, tie = valid & ((key & known) > threshold), valid & ((key & known) == threshold)
        both = above.to(tl.int32) + (tie.to(tl.int32) << 16)
        earlier, total = tl.cumsum(both) - both, tl.sum(both)
        earlier_ties = ties_before + (earlier >> 16)
        wins = above | (tie & (earlier_ties < wanted))
        slot = above_before + (earlier & 0xFFFF) + tl.minimum(earlier_ties, wanted)
        if offsets is not None:
            offset = tl.load(offsets + row).to(tl.int64)
            number = tl.where((offset >= -largest) & (number <= largest - offset), number + offset.to(tl.int32), -1)
        if table is not None:
            column = number // page_size
            listed = wins & (column < tl.where((sequence >= 0) & (sequence < table_rows), table_columns, 0))
            page = tl.load(table + sequence * table_stride + column, listed, -1)
            number -= column * page_size
            fits = (page >= 0) & (page <= (largest - number) // page_size)
            number = tl.where(fits, page.to(tl.int32) * page_size + number, -1)
        tl.store(indices + slot, number, wins)
        if values is not None:
            tl.store(values + row * value_stride + slot, _as_float(bits, INFINITY), wins)
        above_before += total & 0xFFFF
        ties_before += total >> 16
        at += TILE

    at = candidates + part * TILE
    while at < k:
        tl.store(indices + at + lane, -1, at + lane < k)
        if values is not None:
            tl.store(values + row * value_stride + at + lane, float("-inf"), at + lane < k)
        at += slices * TILE


def rank(program: Program, job: Ranking) -> None:
    (rows, width), size = job.scores.shape, job.scores.dtype.itemsize
    slices = max(min(program.gpu.multiprocessors // rows, planned_width(program, job) // _SHORTEST_SLICE), 1)
    histograms = program.scratch((rows, size, slices, _BINS.value), torch.int32) if slices > 1 else None
    strides = [0 if x is None else x.stride(0) for x in (job.scores, job.indices, job.values, job.page_table)]
    table_shape = (0, 0) if job.page_table is None else job.page_table.shape
    for phase in range(0 if slices > 1 else size, size + 1):
        program.launch_triton(
            _rank, rows * slices,
            job.scores.view(torch.int32 if size == 4 else torch.int16), job.indices, job.values,
            job.lengths, job.starts, job.offsets, job.page_table, job.sequences, job.out_rows, histograms,
            *strides, *table_shape, job.indices.shape[0], width, job.indices.shape[1], job.page_size,
            int(job.skip_absent and size == 4), slices, phase,
            8 * size, _INFINITY_BITS[job.scores.dtype], _TILE, num_warps=8, **FUSED,
        )  # fmt: skip
