"""Index scores on Hopper, for queries and keys of one type that fill one or two rows of a tensor-core tile."""

import math
from typing import Any

import torch

from keysift.arguments import FP8
from keysift.device.backend import gpu
from keysift.device.layout import ceil_div, is_aligned
from keysift.device.nvrtc import Kernel, kernel
from keysift.device.struct_args import is_addressable, rows_form, rows_struct, strided_struct
from keysift.device.tensor_map import tensor_map
from keysift.scoring.job import Scoring
from keysift.scoring.plan import STAGE_KEYS, HopperPlan, hopper_plan

_OPERANDS = {FP8: "Operand::e4m3", torch.bfloat16: "Operand::bf16", torch.float16: "Operand::f16"}
_WEIGHTS = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
_LEAST_BOX = 16
_NO_MAP = (0,) * 16


def _is_covered(job: Scoring) -> bool:
    q, keys = job.query.q, job.keys
    return (
        q.dtype == keys.data.dtype
        and q.dtype in _OPERANDS
        and keys.dim * q.element_size() in (128, 256)
        and (keys.scale is None or (keys.groups == 1 and keys.scale.dtype == torch.float32))
        and is_addressable(job.query.rows, keys)
        and is_aligned(q)
        and is_aligned(keys.data)
    )


def _box_keys(job: Scoring) -> int:
    """How many neighbouring keys one tensor copy takes, or 0 to gather them one by one."""
    data = job.keys.data
    box = math.gcd(STAGE_KEYS, job.keys.page_size, 0 if job.blocks is None else job.block_size)
    heads_inside_tokens = data.stride(-3) >= (job.keys.heads - 1) * data.stride(-2) + job.keys.dim
    return box if box >= _LEAST_BOX and heads_inside_tokens and data.stride(0) else 0


def _key_map(job: Scoring, box: int) -> tuple[int, ...]:
    if not box:
        return _NO_MAP
    data = job.keys.data if job.keys.paged else job.keys.data[None]
    span = (job.keys.heads - 1) * data.stride(2) + job.keys.dim
    tokens = data.as_strided((*data.shape[:2], span), (*data.stride()[:2], 1))
    return tensor_map(tokens, (1, box, 128 // data.element_size()))


def _build(job: Scoring, tiles: HopperPlan, box: int) -> Kernel:
    q, weights = job.query.q, job.query.weights
    return kernel(
        "scoring/scores.cu",
        q.device,
        **rows_form(job.query.rows),
        OPERAND=_OPERANDS[q.dtype],
        ELEMENT_BYTES=q.element_size(),
        KEY_BYTES=job.keys.dim * q.element_size(),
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
        GROUPS=job.keys.heads,
        READ_ONCE=job.query.rows.query_length <= tiles.tile_rows,
    )


def _inputs(job: Scoring, tiles: HopperPlan, box: int) -> dict[str, Any]:
    query, keys = job.query, job.keys
    q, size = query.q, query.q.element_size()
    weights = (0, 0) if query.weights is None else (query.weights.data_ptr(), query.weights.stride(0))
    blocks = (0, 0) if job.blocks is None else (job.blocks.data_ptr(), job.blocks.shape[2])
    return {
        "map": _key_map(job, box),
        "rows": rows_struct(query.rows, keys),
        "window": (job.first_column, job.out.shape[2], query.keep_first, query.keep_last, *blocks),
        "schedule": (tiles.tiles, tiles.whole, tiles.splits, ceil_div(1 << 32, tiles.splits)),
        "keys": (*strided_struct(keys.data), *strided_struct(keys.scale), keys.data.stride(-2)),
        "queries": (q.data_ptr(), q.stride(0) * size, q.stride(1) * size, *weights, q.shape[1] // keys.heads),
    }


def score(job: Scoring) -> bool:
    if not _is_covered(job):
        return False
    q, (count, groups, width) = job.query.q, job.out.shape
    query_length = job.query.rows.query_length if job.blocks is None else 1
    key_bytes = job.keys.dim * q.element_size()
    heads, length = q.shape[1] // groups, ceil_div(width, STAGE_KEYS)
    tiles = hopper_plan(gpu(q.device), count, groups, heads, length, key_bytes, query_length)
    box = _box_keys(job)
    _build(job, tiles, box).launch(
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
    )
    return True
