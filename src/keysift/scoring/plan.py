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
    rows: int  # per tile, padded
    tile_rows: int
    heads: int  # padded
    stages: int
    shared_bytes: int
    tiles: int
    splits: int
    blocks: int


@functools.lru_cache(4096)
def _even_splits(multiprocessors: int, tiles: int, stages: int, least: int) -> int:
    """The number of splits for which the busiest block has least to do."""
    most = max(min(stages, ceil_div(16 * multiprocessors, tiles)), 1)
    choices = range(min(least, most), most + 1)
    return min(choices, key=lambda n: ceil_div(tiles * n, multiprocessors) * (ceil_div(stages, n) + _ITEM_STAGES))


def hopper_plan(
    gpu: Gpu, count: int, groups: int, heads: int, width: int, key_bytes: int, query_length: int
) -> HopperPlan:
    heads = max(ceil_pow2(heads), 4)
    tile_rows = min(ceil_pow2(query_length), 256 // heads)
    rows = max(tile_rows, 8 // heads)
    stages = 1024 // key_bytes
    shared_bytes = (rows * heads + stages * STAGE_KEYS) * key_bytes + stages * STAGE_KEYS * 8 + 4096
    tiles = ceil_div(count, tile_rows)
    splits = _even_splits(gpu.multiprocessors, tiles * groups, ceil_div(width, STAGE_KEYS), 1)
    blocks = min(tiles * groups * splits, gpu.multiprocessors)
    return HopperPlan(rows, tile_rows, heads, stages, shared_bytes, tiles, splits, blocks)
