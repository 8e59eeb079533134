"""Tiles and splits for the scoring kernels, as pure functions of shapes and device facts."""

import functools
from typing import NamedTuple

from keysift.device.backend import Gpu
from keysift.device.layout import ceil_div, ceil_pow2, floor_pow2


class Plan(NamedTuple):
    rows: int  # per tile
    heads: int  # padded
    keys: int  # per tile
    splits: int  # programs that share one tile of rows
    warps: int
    stages: int


def plan(
    gpu: Gpu, count: int, groups: int, heads: int, width: int, vector_bytes: int, query_length: int | None
) -> Plan:
    """`vector_bytes` is one padded operand's size. With no `query_length`, the tiles depend on no other row."""
    heads = ceil_pow2(heads)
    # Queries and keys take a third of shared memory each, which leaves room for layout conversions.
    vectors = floor_pow2(gpu.shared_bytes // 3 // vector_bytes)
    products = min(128, vectors, 64 if query_length is None else heads * ceil_pow2(query_length))
    rows = max(max(products, 16) // heads, 1)
    if query_length == 1:
        rows, heads = 1, max(heads, 16)
    keys = max(min(128, vectors // 2), 16)
    if rows * heads * keys > 8192:
        keys //= 2  # the products and their weights must fit in registers
    stages = 3 if vectors >= 4 * keys else 2 if vectors >= 2 * keys else 1
    tiles = ceil_div(count, rows) * groups
    splits = min(ceil_div(16 * gpu.multiprocessors if gpu.capability else 2, tiles), ceil_div(width, 2 * keys))
    return Plan(rows, heads, keys, splits, 4, stages)


# As in work.cuh.
STAGE_KEYS = 128

# Starting on a tile of rows costs about as much as this many stages.
_ITEM_STAGES = 3


class HopperPlan(NamedTuple):
    """For scores.cu."""

    sets: int  # warpgroups with different queries
    teams: int  # warpgroups with different keys
    rows: int  # in one set, padded
    tile_rows: int
    heads: int  # padded
    stages: int
    shared_bytes: int
    tiles: int
    splits: int
    blocks: int


def _even_splits(multiprocessors: int, tiles: int, stages: int) -> int:
    """The number of splits for which the busiest block has least to do."""
    most = max(min(stages, ceil_div(16 * multiprocessors, tiles)), 1)
    return min(
        range(1, most + 1), key=lambda n: ceil_div(tiles * n, multiprocessors) * (ceil_div(stages, n) + _ITEM_STAGES)
    )


@functools.lru_cache(4096)
def hopper_plan(
    gpu: Gpu, count: int, groups: int, heads: int, length: int, key_bytes: int, query_length: int,
    wide: int = 256, small_teams: int = 4, splits: int = 0, stages: int = 0,
) -> HopperPlan:
    """`length` is the most stages that a row has."""
    heads = max(ceil_pow2(heads), 4)
    if query_length * heads > wide:
        # The sums over heads compete with the products for registers. Three warpgroups hide more of that than two.
        sets, teams, rows = 3, 1, 128 // heads
        tile_rows = sets * rows
    else:
        tile_rows = min(ceil_pow2(query_length), 256 // heads)
        rows = max(tile_rows, 8 // heads)
        sets, teams = 1, small_teams if rows * heads <= 64 else 2
    stages = stages or 1024 // key_bytes
    tile_bytes = ceil_div(rows * heads * (key_bytes + 4), 1024) * 1024
    ring_bytes = stages * STAGE_KEYS * (key_bytes + 8)
    shared_bytes = sets * tile_bytes + ring_bytes + 4096
    if shared_bytes > gpu.shared_bytes:
        return hopper_plan(gpu, count, groups, heads, length, key_bytes, query_length, 1 << 40)
    tiles = ceil_div(count, tile_rows)
    splits = splits or _even_splits(gpu.multiprocessors, tiles * groups, length)
    blocks = min(tiles * groups * splits, gpu.multiprocessors)
    return HopperPlan(sets, teams, rows, tile_rows, heads, stages, shared_bytes, tiles, splits, blocks)
