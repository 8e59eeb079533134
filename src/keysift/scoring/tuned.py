"""Index scores in CUDA, for queries and keys of one type that fill one or two rows of a tensor-core tile."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from keysift.arguments import FP8, listed
from keysift.buffer import Buffer
from keysift.device.packing import PackingConfig, packing_struct
from keysift.device.shares import balance_struct
from keysift.device.struct_args import (
    RowsConfig,
    matrix_struct,
    require_addressable,
    require_aligned,
    rows_struct,
    strided_struct,
    unranked_struct,
)
from keysift.runtime.backend import L2_BYTES
from keysift.runtime.driver import TensorMap
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Program, Struct, require
from keysift.scoring.job import Columns, Query, Scoring
from keysift.scoring.plan import STAGE_KEYS, TunedPlan, tuned_plan
from keysift.sizes import ceil_div
from keysift.store import Tokens

OPERANDS = {FP8: "Operand::e4m3", torch.bfloat16: "Operand::bf16", torch.float16: "Operand::f16"}
_WEIGHTS = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
_LEAST_BOX = 16
_LEAST_FOLDED_LENGTH = 16384
MOST_COUNTED = 1 << 29
_NO_MAP = (0,) * 16


@dataclass(frozen=True)
class ScoresConfig(FromAmpere):
    source = "scoring/scores.cu"
    batch: RowsConfig
    packing: PackingConfig
    wgmma: bool
    widens: bool  # e4m3 to float16
    operand: str
    element_bytes: int
    key_bytes: int
    scaled: bool
    weights: int  # their dtype, or 0
    relu: bool
    columns: int
    from_zero: bool  # they are tokens, and every row's start at the first of `out`
    block_size: int
    box: int  # keys in one tensor copy, or 0 to gather them one by one
    adjacent_scales: bool  # so that those of a box can come in one copy
    rows: int
    tile_rows: int
    heads: int
    stages: int
    shared_bytes: int
    sets: int
    teams: int
    round_robin: bool
    balanced: bool
    mixed: bool
    folds: bool
    groups: int
    read_once: bool
    holds_scores: bool
    list_capacity: int  # 0 unless it sifts
    may_skip: bool


class Sifting(NamedTuple):
    """Lists only the scores that rank with or above the worst of a row's best samples. It needs one key head, and at
    least 32 query heads. The buffers are contiguous."""

    best_blocks: Buffer  # int32 [T, 1, depth]
    best_scores: Buffer  # float32 [T, 1, depth]
    stride: int  # tokens in a sampled block
    # int32 [T, capacity, 2] of at most 2^33, written: a score's bits and its column, in no order. None while sampling.
    lists: Buffer | None
    sizes: Buffer  # int32 [T, 32]. Sampling sets column 0 to 0, and sifting counts it up, even past the capacity.


def _sifting_struct(sifting: Sifting | None) -> Struct:
    if sifting is None:
        return (0,) * 6
    blocks, scores, stride, lists, sizes = sifting
    return blocks, scores, blocks.shape[2], stride, lists, sizes


def require_covered(query: Query, keys: Tokens) -> None:
    q, form = query.q, keys.format
    require(
        q.dtype == form.dtype and q.dtype in OPERANDS,
        f"q is {listed([q.dtype])} and keys {listed([form.dtype])}, but must both be fp8, or of one 16-bit dtype",
    )
    require(
        form.vector_bytes in (128, 256) and form.scale_dtype in (None, torch.float32) and form.groups < 2,
        f"keys hold {form}, and the tuned scoring needs a dim of 128 or 256 bytes, with at most one float32 scale",
    )
    require_addressable(query.rows, "keys", keys)
    require_aligned("q", q)


def _box_keys(job: Scoring) -> int:
    if job.columns == Columns.SAMPLED_TOKENS:
        return 0
    data = job.keys.data
    box = math.gcd(STAGE_KEYS, job.keys.page_size, 0 if job.blocks is None else job.block_size)
    heads_inside_tokens = data.stride(-3) >= (job.keys.heads - 1) * data.stride(-2) + job.keys.dim
    return box if box >= _LEAST_BOX and heads_inside_tokens and data.stride(0) else 0


def _has_adjacent_scales(keys: Tokens) -> bool:
    """Whether those of a head make one aligned run in each page, or in the packed store."""
    if keys.scale is None or keys.scale.stride(-3) != 1:
        return False
    (*pages, slots, heads, _), (*page_stride, _, head_stride, _) = keys.scale.shape, keys.scale.strides
    return keys.scale.as_strided((*pages, heads, slots), (*page_stride, head_stride, 1)).is_aligned()


def _key_map(keys: Tokens, box: int, read_once: bool) -> TensorMap | Struct:
    if not box:
        return _NO_MAP
    data, span = keys.data, (keys.heads - 1) * keys.data.stride(-2) + keys.dim
    tokens = data.as_strided((1, *data.shape[:-2], span)[-3:], (0, *data.strides[:-2], 1)[-3:])
    return TensorMap(tokens, (1, box, 128 // data.dtype.itemsize), request_bytes=128 if read_once else 256)


def _folds(program: Program, query: Query, tiles: TunedPlan) -> bool:
    """Whether to leave the ReLU's linear half to the tensor cores. That pays on long rows, but rounds differently."""
    shaped = (tiles.sets, tiles.rows, tiles.heads) == (3, 2, 64) and query.q.dtype == FP8 and query.q.shape[2] == 128
    return shaped and query.relu and not query.batch_invariant and program.length.exceeds(_LEAST_FOLDED_LENGTH - 1)


def score(program: Program, job: Scoring, sifting: Sifting | None = None, *, least_scores: int = 0) -> None:
    """With `sifting.lists`, `job.out` gives only a shape.

    If the rows see fewer than `least_scores` tokens in all, each counted in whole stages, none is scored. Samples and
    lists are then empty, and otherwise not even the ranges are written. `least_scores` is at most `MOST_COUNTED`.
    """
    query, keys, (count, groups, width) = job.query, job.keys, job.out.shape
    require_covered(query, keys)
    q, size, key_bytes = query.q, query.q.dtype.itemsize, keys.format.vector_bytes
    query_length = query.rows.query_length if job.blocks is None else 1
    heads, length = q.shape[1] // groups, ceil_div(job.planned_width, STAGE_KEYS)
    gpu, ragged = program.gpu, query.rows.sequence_count > 1 and job.blocks is None
    box, widens = _box_keys(job) if gpu.has_wgmma else 0, q.dtype == FP8 and gpu.capability < 89
    require(not widens or key_bytes == 128, "keys hold 256 fp8 values, and the GPU's tensor cores take none")
    lists = None if sifting is None else sifting.lists
    tiles = tuned_plan(gpu, count, groups, heads, length, key_bytes, query_length, ragged, widens, lists is not None)
    read_once = query.rows.query_length <= tiles.tile_rows and count * groups * job.planned_width * key_bytes > L2_BYTES
    from_zero = job.columns == Columns.TOKENS and job.starts_at_zero
    config = ScoresConfig(
        RowsConfig.of(query.rows),
        packing=PackingConfig.of(job.packing),
        wgmma=gpu.has_wgmma,
        widens=widens,
        operand=OPERANDS[q.dtype],
        element_bytes=size,
        key_bytes=key_bytes,
        scaled=keys.scale is not None,
        weights=0 if query.weights is None else _WEIGHTS[query.weights.dtype],
        relu=query.relu,
        columns=job.columns,
        from_zero=from_zero,
        block_size=job.block_size,
        box=box,
        adjacent_scales=box > 0 and job.blocks is None and _has_adjacent_scales(keys),
        rows=tiles.rows,
        tile_rows=tiles.tile_rows,
        heads=tiles.heads,
        stages=tiles.stages,
        shared_bytes=tiles.shared_bytes,
        sets=tiles.sets,
        teams=tiles.teams,
        # A block can then find its first pages without the row's end. That slows a long stream down.
        round_robin=tiles.latency_bound and box > 0 and keys.paged and from_zero,
        balanced=tiles.balance is not None,
        mixed=tiles.mixed,
        folds=_folds(program, query, tiles),
        groups=groups,
        read_once=read_once,
        holds_scores=read_once and job.discarded,
        list_capacity=0 if lists is None else lists.shape[1],
        may_skip=least_scores > 0,
    )
    program.launch(
        config,
        (tiles.blocks,),
        128 * tiles.sets * tiles.teams + 32 * min(tiles.stages, 4),
        tiles.shared_bytes,
        map=_key_map(keys, box, read_once),
        rows=rows_struct(query.rows, keys),
        window=(
            job.first_column,
            width,
            query.keep_first,
            query.keep_last,
            job.blocks,
            job.blocks and job.blocks.shape[2],
            *unranked_struct(job.unranked),
        ),
        schedule=(
            tiles.tiles,
            tiles.whole,
            tiles.splits,
            ceil_div(1 << 32, tiles.splits),
            *balance_struct(tiles.balance),
        ),
        keys=(*strided_struct(keys.data), *strided_struct(keys.scale), keys.data.stride(-2)),
        queries=(q, q.stride(0) * size, q.stride(1) * size, *matrix_struct(query.weights), heads),
        out=job.out,
        row_stride=job.out.stride(0),
        group_stride=job.out.stride(1),
        ranges=job.ranges,
        sifting=_sifting_struct(sifting),
        least_stages=ceil_div(least_scores, STAGE_KEYS),
        packing=packing_struct(job.packing),
    )
