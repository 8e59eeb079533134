"""Index scores in Triton, for any GPU."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from keysift.buffer import Buffer, Late
from keysift.device.triton_args import (
    FUSED,
    padded_width,
    product_dtype,
    readable,
    rows_arg,
    store_arg,
    triton_dtype,
    varying,
)
from keysift.device.triton_formats import INF, dot, widen
from keysift.device.triton_paging import FAR, load_operand, locate, visible_range
from keysift.ranking.job import ABSENT_BITS
from keysift.runtime.program import Program
from keysift.runtime.triton_build import Position
from keysift.scoring.job import Columns, Scoring
from keysift.scoring.plan import plan
from keysift.sizes import ceil_div

_TOUCHED_BLOCKS = tl.constexpr(int(Columns.TOUCHED_BLOCKS))
_WHOLE_BLOCKS = tl.constexpr(int(Columns.WHOLE_BLOCKS))
_LISTED_TOKENS = tl.constexpr(int(Columns.LISTED_TOKENS))
_ABSENT = tl.constexpr(ABSENT_BITS)
_MINUS_INF = tl.constexpr(-0x800000)


class _Queries(NamedTuple):
    q: Buffer
    row_stride: int
    head_stride: int
    weights: Buffer | None
    weight_stride: int
    HEADS: Any  # for each key head
    RELU: Any


class _Window(NamedTuple):
    """The columns to score, and where they go."""

    out: Buffer
    ranges: Buffer | None
    blocks: Buffer | None
    row_stride: int
    group_stride: int
    first: int
    width: int
    block_count: int
    keep_first: int
    keep_last: int
    GROUPS: Any
    COLUMNS: Any
    BLOCK_SIZE: Any


def _window(job: Scoring) -> _Window:
    block_count = 0 if job.blocks is None else job.blocks.shape[2]
    width = job.out.shape[2]
    sizes = (
        *job.out.strides[:2],
        job.first_column,
        Position(width.of) if isinstance(width, Late) else width,
        block_count,
    )
    keep = (job.query.keep_first, job.query.keep_last)
    constants = (job.keys.heads, int(job.columns), job.block_size)
    return _Window(job.out, job.ranges, job.blocks, *map(varying, sizes + keep), *map(tl.constexpr, constants))


@triton.jit
def _column_range(window: tl.tuple, start: tl.tensor, end: tl.tensor) -> tl.tuple:
    """A row's range of columns in the window, then where its kept head ends and its kept tail starts."""
    keep_first, keep_last = window.keep_first, window.keep_last
    SIZE: tl.constexpr = window.BLOCK_SIZE
    low, high, head_end, tail_start = start, end, start + keep_first, end - keep_last
    if window.COLUMNS == _TOUCHED_BLOCKS:
        low, high = start // SIZE, tl.cdiv(end, SIZE)
        head_end, tail_start = tl.cdiv(tl.maximum(head_end, start + 1), SIZE), tl.minimum(tail_start, end - 1) // SIZE
    elif window.COLUMNS == _WHOLE_BLOCKS:
        low, high, head_end = tl.cdiv(start, SIZE), end // SIZE, tl.zeros_like(end)
    elif window.COLUMNS == _LISTED_TOKENS:
        low, high = tl.zeros_like(end), tl.where(end > 0, window.block_count * SIZE, 0)
    first = window.first.to(tl.int32)
    stop = first + window.width.to(tl.int32)
    low = tl.minimum(tl.maximum(low, first), stop)
    return low, tl.maximum(tl.minimum(high, stop), low), head_end, tail_start


@triton.jit
def _out_pointers(window: tl.tuple, row: tl.tensor, group: tl.tensor) -> tl.tensor:
    offset = row.to(tl.int64) * window.row_stride + group.to(tl.int64) * window.group_stride
    return window.out + (offset - window.first)


@triton.jit(do_not_specialize=["splits"])
def _score(
    queries: tl.tuple,
    keys: tl.tuple,
    rows: tl.tuple,
    window: tl.tuple,
    splits: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    count = rows.size
    # Programs that run together differ in their rows, so they share keys in the cache.
    tiles = tl.cdiv(count, ROWS).to(tl.int32)
    tile, split, group = (
        tl.program_id(0) % tiles,
        tl.program_id(0) // tiles % splits,
        tl.program_id(0) // tiles // splits,
    )
    row = tile * ROWS + tl.arange(0, ROWS)
    start, end, sequence = visible_range(rows, row)
    low, high, head_end, tail_start = _column_range(window, start, end)
    flat_row = row.to(tl.int64) * window.GROUPS + group
    if window.ranges is not None:
        writes, stride = row < tl.where(split == 0, count, 0), count.to(tl.int64) * window.GROUPS
        tl.store(window.ranges + flat_row, low - window.first, writes)
        tl.store(window.ranges + stride + flat_row, high - low, writes)
        tl.store(window.ranges + 2 * stride + flat_row, low, writes)

    # Products are [keys, rows x heads], so that the sum over heads stays mostly within a thread.
    product = tl.arange(0, ROWS * HEADS)
    q_row, q_head = (tile * ROWS + product // HEADS).to(tl.int64), group * queries.HEADS + product % HEADS
    real = (q_row < count) & (product % HEADS < queries.HEADS)
    column = tl.arange(0, keys.WIDTH)[:, None]
    q_pointers = queries.q + (q_row * queries.row_stride + q_head.to(tl.int64) * queries.head_stride)[None, :] + column
    q = widen(tl.load(q_pointers, real[None, :] & (column < keys.DIM), 0.0), DTYPE)
    if queries.weights is not None:
        weights = tl.load(queries.weights + q_row * queries.weight_stride + q_head, real, 0.0).to(tl.float32)
    out = _out_pointers(window, row, group)[None, :]
    ENTRY_SIZE: tl.constexpr = 1 if window.COLUMNS == _LISTED_TOKENS else window.BLOCK_SIZE

    # One pass for each sequence among the tile's rows.
    waiting = tl.where(low < high, sequence, -1)
    current = tl.max(waiting)
    while current >= 0:
        mine = waiting == current
        first, stop = tl.min(tl.where(mine, low, FAR)), tl.max(tl.where(mine, high, 0))
        share = tl.cdiv(tl.cdiv(stop, KEYS) - first // KEYS, splits) * KEYS
        begin = first // KEYS * KEYS + split * share
        for base in tl.range(begin, tl.minimum(begin + share, stop), KEYS):
            at = tl.multiple_of(base, KEYS) + tl.arange(0, KEYS)
            entry, wanted = at, (at >= first) & (at < stop)
            if window.COLUMNS == _LISTED_TOKENS:
                listed = window.blocks + tl.max(flat_row) * window.block_count
                entry = (
                    tl.load(listed + at // window.BLOCK_SIZE, wanted, -1) * window.BLOCK_SIZE + at % window.BLOCK_SIZE
                )
                wanted = (entry >= tl.max(start)) & (entry < tl.max(end))
            page, slot, present = locate(rows, keys, current, entry, wanted, ENTRY_SIZE)
            key, factor = load_operand(keys, page, slot, group, present, DTYPE)
            dots = dot(key, q, None)
            if queries.RELU:
                dots = tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL)
            if queries.weights is not None:
                dots *= weights[None, :]
            if HEADS != queries.HEADS:
                dots = tl.where(real[None, :], dots, 0.0)
            scores = tl.sum(tl.reshape(dots, KEYS, ROWS, HEADS), 2) * factor[:, None]

            kept = (entry[:, None] < head_end[None, :]) | (entry[:, None] >= tail_start[None, :])
            if window.COLUMNS == _TOUCHED_BLOCKS:
                scores = tl.where(kept, INF, tl.where(present[:, None], scores, -INF))
            else:
                bits = tl.where(kept, INF, scores).to(tl.int32, bitcast=True)
                bits = tl.where(present[:, None], bits, _MINUS_INF if window.ranges is None else _ABSENT)
                scores = bits.to(tl.float32, bitcast=True)
            inside = mine[None, :] & (at[:, None] >= low[None, :]) & (at[:, None] < high[None, :])
            tl.store(out + at[:, None], scores, inside)
        waiting = tl.where(mine, -1, waiting)
        current = tl.max(waiting)


@triton.jit(do_not_specialize=["pieces"])
def _fill_outside(rows: tl.tuple, window: tl.tuple, pieces: tl.tensor, PIECE: tl.constexpr) -> None:
    flat_row, first = tl.program_id(0) // pieces, tl.program_id(0) % pieces * PIECE
    start, end, _ = visible_range(rows, flat_row // window.GROUPS)
    while first < window.width:
        if (first < start) | (first + PIECE > end):
            at = first + tl.arange(0, PIECE)
            outside = ((at < start) | (at >= end)) & (at < window.width)
            tl.store(_out_pointers(window, flat_row // window.GROUPS, flat_row % window.GROUPS) + at, -INF, outside)
        first += pieces * PIECE


def fill_outside(program: Program, job: Scoring) -> None:
    count, groups, _ = job.out.shape
    piece = 8192 if program.gpu.capability else 512
    pieces = ceil_div(job.planned_width, piece)
    program.launch_triton(
        _fill_outside, count * groups * pieces, rows_arg(job.query.rows), _window(job), pieces, piece, **FUSED
    )


def score(program: Program, job: Scoring) -> None:
    query, (count, groups, _) = job.query, job.out.shape
    heads, dtype = query.q.shape[1] // groups, product_dtype(query.q.dtype, job.keys)
    query_length = 1 if job.blocks is not None else None if query.batch_invariant else query.rows.query_length
    vector_bytes = padded_width(job.keys) * max(dtype.itemsize, job.keys.data.dtype.itemsize)
    tiles = plan(program.gpu, count, groups, heads, job.planned_width, vector_bytes, query_length)
    weight_stride = 0 if query.weights is None else query.weights.stride(0)
    q, constants = readable(query.q), (tl.constexpr(heads), tl.constexpr(query.relu))
    program.launch_triton(
        _score,
        ceil_div(count, tiles.rows) * tiles.splits * groups,
        _Queries(q, q.stride(0), q.stride(1), query.weights, weight_stride, *constants),
        store_arg(job.keys),
        rows_arg(query.rows),
        _window(job),
        tiles.splits,
        triton_dtype(dtype),
        tiles.rows,
        tiles.heads,
        tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **FUSED,
    )
