"""How attention is cut into tiles and splits, as pure functions of shapes and device facts."""

import functools
from typing import NamedTuple

from keysift.device.backend import Gpu
from keysift.device.layout import ceil_div, ceil_pow2, floor_pow2

# Partial results take at most this much memory.
PARTIAL_BYTES = 256 << 20


def invariant_splits(sparse: bool) -> int:
    """The number of splits under batch_invariant, whatever the batch is."""
    return 4 if sparse else 16


class Tiles(NamedTuple):
    rows: int
    heads: int  # query heads of one KV head
    queries: int  # rows x heads, padded
    keys: int
    warps: int
    stages: int


def plan_tiles(
    gpu: Gpu, group: int, query_length: int, key_width: int, value_width: int, shares_values: bool, itemsize: int
) -> Tiles:
    """For the Triton kernel. `query_length` adjacent rows may share keys, and the widths are padded."""
    key_bytes, value_bytes = key_width * itemsize, 0 if shares_values else value_width * itemsize
    # The sums live in registers, and the queries take up to a third of shared memory.
    most = max(min(128, 32768 // value_width, floor_pow2(gpu.shared_bytes // 3 // key_bytes)), 16)
    queries = min(max(ceil_pow2(group * query_length), 16), most)
    heads = min(group, queries)
    rows = min(queries // heads, query_length)
    fitting = (gpu.shared_bytes * 7 // 8 - queries * key_bytes) // (key_bytes + value_bytes)
    keys = max(min(64, floor_pow2(fitting // 3)), 16)
    stages = 3 if fitting >= 3 * keys else 2 if fitting >= 2 * keys else 1
    return Tiles(rows, heads, queries, keys, 8 if queries * value_width > 8192 else 4, stages)


class Splits(NamedTuple):
    parts: int
    rows: int  # the most rows in one launch


def _fitting_rows(rows: int, parts: int, row_bytes: int) -> int:
    return min(max(PARTIAL_BYTES // (parts * row_bytes), 1), rows)


def plan_splits(
    slots: int, rows: int, programs: int, length: int, least_span: int, row_bytes: int, fixed: int = 0
) -> Splits:
    """Splits over keys only as far as `programs`, over rows and heads, leave the GPU's `slots` unfilled.

    `row_bytes` is the size of one row's partial result.
    """
    if fixed:
        return Splits(fixed, _fitting_rows(rows, fixed, row_bytes))
    count = min(slots // programs, ceil_div(length, least_span), PARTIAL_BYTES // (rows * row_bytes))
    return Splits(max(count, 1), rows)


class DecodePlan(NamedTuple):
    """For decode.cu."""

    warps: int
    stages: int
    blocks: int  # on one multiprocessor
    shared_bytes: int
    splits: int
    cluster: int  # splits that merge inside the kernel
    rows: int  # the most in one launch
    head_major: bool  # all rows take one KV head before any takes the next, which halves what L2 must hold

    @property
    def is_paced(self) -> bool:
        """Whether a tile's values are asked for only once its keys have landed. That suits warps with many tiles."""
        return self.stages == 1 and self.splits == self.cluster


_DECODE_WARPS = 8  # on one multiprocessor
_DECODE_TILE = 16


def _share_out(multiprocessors: int, programs: int, length: int) -> tuple[int, int, int]:
    """The warps of a block, the splits of a program, and those of a cluster, so that all blocks run at once."""
    if programs > multiprocessors // 2:
        return min(floor_pow2(_DECODE_WARPS * multiprocessors // programs), 8), 1, 1
    # Large clusters do not fill the GPU, as each must lie within one group of multiprocessors.
    splits = max(min(2 * multiprocessors // programs, ceil_div(length, 4 * _DECODE_TILE)), 1)
    if splits >= 16 and splits * programs <= 96:
        return 4, splits // 8 * 8, 8
    return (8, 2, 2) if 4 <= splits < 8 else (4, splits, 1)


@functools.lru_cache(4096)
def plan_decode(
    gpu: Gpu, rows: int, kv_heads: int, group: int, dim: int, itemsize: int, length: int, fixed_splits: int
) -> DecodePlan:
    programs, row_bytes = rows * kv_heads * ceil_div(group, 16), kv_heads * group * (dim + 1) * 4
    head_major = programs > 4 * gpu.multiprocessors
    if fixed_splits or head_major:
        warps, splits, cluster = 4, fixed_splits or 1, 1
    else:
        warps, splits, cluster = _share_out(gpu.multiprocessors, programs, length)
    most_rows = min(rows if splits == cluster else _fitting_rows(rows, splits, row_bytes), 65535)
    tile_bytes = 2 * _DECODE_TILE * dim * itemsize
    stages = max(8192 // tile_bytes, 1)
    # Each warp has a ring of tiles, which later holds its partial result. Then come the queries and the inbox.
    stage_bytes = tile_bytes + (512 if itemsize == 1 else 0)  # with the scales
    shared_bytes = warps * max(stages * stage_bytes + 3072, 64 * dim + 1280) + 32 * dim + 640
    shared_bytes += 64 * dim + 256 * cluster if cluster > 1 else 0
    if cluster == 2:
        shared_bytes = max(shared_bytes, 120 << 10)  # so that no two blocks share a multiprocessor
    return DecodePlan(warps, stages, _DECODE_WARPS // warps, shared_bytes, splits, cluster, most_rows, head_major)
