"""Index scores on Hopper, for queries and keys of one type that fill one or two rows of a tensor-core tile."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysift.arguments import FP8
from keysift.device.backend import L2_BYTES, gpu
from keysift.device.layout import ceil_div, is_aligned
from keysift.device.nvrtc import Kernel, Struct, kernel
from keysift.device.struct_args import is_addressable, matrix_struct, rows_form, rows_struct, strided_struct
from keysift.device.tensor_map import tensor_map
from keysift.recording import Derived
from keysift.scoring.job import Columns, Query, Scoring
from keysift.scoring.plan import STAGE_KEYS, HopperPlan, hopper_plan
from keysift.store import Tokens

_OPERANDS = {FP8: "Operand::e4m3", torch.bfloat16: "Operand::bf16", torch.float16: "Operand::f16"}
_WEIGHTS = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
_LEAST_BOX = 16
_LEAST_FOLDED_LENGTH = 16384
_NO_MAP = (0,) * 16


class Sifting(NamedTuple):
    """Lists only the scores that rank with or above the worst of a row's best samples. It needs one key head, and at
    least 32 query heads. The tensors are contiguous."""

    best_blocks: Tensor  # int32 [T, depth]
    best_scores: Tensor  # float32 [T, depth]
    stride: int  # tokens in a sampled block
    # int32 [T, capacity, 2] of at most 2^33, written: a score's bits and its column, in no order. None while sampling.
    lists: Tensor | None
    sizes: Tensor  # int32 [T, 32]. Sampling sets column 0 to 0, and sifting counts it up, even past the capacity.


def _sifting_struct(sifting: Sifting | None) -> Struct:
    if sifting is None:
        return (0,) * 6
    blocks, scores, stride, lists, sizes = sifting
    return blocks, scores, blocks.shape[1], stride, lists, sizes


def covers(query: Query, keys: Tokens) -> bool:
    q = query.q
    return (
        q.dtype == keys.data.dtype
        and q.dtype in _OPERANDS
        and keys.dim * q.element_size() in (128, 256)
        and (keys.scale is None or (keys.groups == 1 and keys.scale.dtype == torch.float32))
        and is_addressable(query.rows, keys)
        and is_aligned(q)
        and is_aligned(keys.data)
    )


def _box_keys(job: Scoring) -> int:
    """How many neighbouring keys one tensor copy takes, or 0 to gather them one by one."""
    if job.columns == Columns.SAMPLED_TOKENS:
        return 0
    data = job.keys.data
    box = math.gcd(STAGE_KEYS, job.keys.page_size, 0 if job.blocks is None else job.block_size)
    heads_inside_tokens = data.stride(-3) >= (job.keys.heads - 1) * data.stride(-2) + job.keys.dim
    return box if box >= _LEAST_BOX and heads_inside_tokens and data.stride(0) else 0


def _key_map(job: Scoring, box: int) -> Derived | Struct:
    if not box:
        return _NO_MAP
    data = job.keys.data if job.keys.paged else job.keys.data[None]
    span = (job.keys.heads - 1) * data.stride(2) + job.keys.dim
    tokens = data.as_strided((*data.shape[:2], span), (*data.stride()[:2], 1))
    return tensor_map(tokens, (1, box, 128 // data.element_size()))


def _folds(query: Query, tiles: HopperPlan) -> bool:
    """Whether to leave the ReLU's linear half to the tensor cores. That pays on long rows, but rounds differently."""
    shaped = tiles.sets == 3 and tiles.heads == 64 and query.q.dtype == FP8 and query.q.shape[2] == 128
    return shaped and query.rows.limit >= _LEAST_FOLDED_LENGTH and query.relu and not query.batch_invariant


def _is_round_robin(job: Scoring, tiles: HopperPlan, box: int) -> bool:
    """Whether a block can find its first pages without the row's end. That slows a long stream down."""
    from_zero = job.columns == Columns.TOKENS and job.first_column == 0 and job.query.rows.starts is None
    return tiles.latency_bound and box > 0 and job.keys.paged and from_zero


def _build(job: Scoring, tiles: HopperPlan, box: int, **modes: int) -> Kernel:
    q, weights = job.query.q, job.query.weights
    key_bytes = job.keys.dim * q.element_size()
    read_once = job.query.rows.query_length <= tiles.tile_rows and job.out.numel() * key_bytes > L2_BYTES
    return kernel(
        "scoring/scores.cu",
        q.device,
        **rows_form(job.query.rows),
        OPERAND=_OPERANDS[q.dtype],
        ELEMENT_BYTES=q.element_size(),
        KEY_BYTES=key_bytes,
        SCALED=job.keys.scale is not None,
        WEIGHTS=0 if weights is None else _WEIGHTS[weights.dtype],
        RELU=job.query.relu,
        COLUMNS=int(job.columns),
        BLOCK_SIZE=job.block_size,
        BOX=box,
        ROWS=tiles.rows,
        TILE_ROWS=tiles.tile_rows,
        HEADS=tiles.heads,
        STAGES=tiles.stages,
        SHARED_BYTES=tiles.shared_bytes,
        SETS=tiles.sets,
        TEAMS=tiles.teams,
        ROUND_ROBIN=_is_round_robin(job, tiles, box),
        FOLDS=_folds(job.query, tiles),
        GROUPS=job.keys.heads,
        READ_ONCE=read_once,
        HOLDS_SCORES=read_once and job.discarded,
        **modes,
    )


def _inputs(job: Scoring, tiles: HopperPlan, box: int) -> dict[str, Any]:
    query, keys = job.query, job.keys
    q, size = query.q, query.q.element_size()
    weights = matrix_struct(query.weights)
    blocks = (job.blocks, 0 if job.blocks is None else job.blocks.shape[2])
    return {
        "map": _key_map(job, box),
        "rows": rows_struct(query.rows, keys),
        "window": (job.first_column, job.out.shape[2], query.keep_first, query.keep_last, *blocks),
        "schedule": (tiles.tiles, tiles.whole, tiles.splits, ceil_div(1 << 32, tiles.splits)),
        "keys": (*strided_struct(keys.data), *strided_struct(keys.scale), keys.data.stride(-2)),
        "queries": (q, q.stride(0) * size, q.stride(1) * size, *weights, q.shape[1] // keys.heads),
    }


def launch(job: Scoring, sifting: Sifting | None = None, *, least_scores: int = 0) -> None:
    """With `sifting.lists`, `job.out` gives only a shape.

    If the rows see fewer than `least_scores` tokens in all, each counted in whole stages, none is scored. Samples and
    lists are then empty, and otherwise not even the ranges are written. `least_scores` is at most 2^27.
    """
    q, (count, groups, width) = job.query.q, job.out.shape
    query_length = job.query.rows.query_length if job.blocks is None else 1
    key_bytes = job.keys.dim * q.element_size()
    heads, length = q.shape[1] // groups, ceil_div(width, STAGE_KEYS)
    tiles = hopper_plan(gpu(q.device), count, groups, heads, length, key_bytes, query_length)
    box = _box_keys(job)
    capacity = 0 if sifting is None or sifting.lists is None else sifting.lists.shape[1]
    _build(job, tiles, box, LIST_CAPACITY=capacity, MAY_SKIP=least_scores > 0).launch(
        (tiles.blocks,),
        128 * (tiles.sets * tiles.teams + 1),
        tiles.shared_bytes,
        1,
        True,
        **_inputs(job, tiles, box),
        out=job.out,
        row_stride=job.out.stride(0),
        group_stride=job.out.stride(1),
        ranges=job.ranges,
        sifting=_sifting_struct(sifting),
        least_stages=ceil_div(least_scores, STAGE_KEYS),
    )


def score(job: Scoring) -> bool:
    covered = covers(job.query, job.keys)
    if covered:
        launch(job)
    return covered
