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
    count: int
    rows: int  # the most rows in one launch


def plan_splits(
    slots: int, rows: int, programs: int, length: int, least_span: int, row_bytes: int, fixed: int = 0
) -> Splits:
    """Splits over keys only as far as `programs`, over rows and heads, leave the GPU's `slots` unfilled.

    `row_bytes` is the size of one row's partial result.
    """
    if fixed:
        return Splits(fixed, min(max(PARTIAL_BYTES // (fixed * row_bytes), 1), rows))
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


@functools.lru_cache(4096)
def plan_decode(
    gpu: Gpu, rows: int, kv_heads: int, group: int, dim: int, itemsize: int, length: int, fixed_splits: int,
    ring: int = 16384, warps: int = 4, cluster: int = 0, splits: int = 0,
) -> DecodePlan:
    most = 8 // warps
    tile_bytes = 2 * 16 * dim * itemsize
    stages = max(ring // tile_bytes, 1)
    programs, row_bytes = rows * kv_heads * ceil_div(group, 16), kv_heads * group * (dim + 1) * 4
    count, most_rows = plan_splits(most * gpu.multiprocessors, rows, programs, length, 16 * warps, row_bytes, fixed_splits or splits)
    if not cluster:
        cluster = 1
        if not fixed_splits and count >= 16 and count * programs <= 96:
            count, cluster = count // 8 * 8, 8
    if cluster == count:
        most_rows = rows
    # Each of four warps has a ring of tiles, which later holds its partial result; then the queries and the inbox.
    shared_bytes = warps * max(stages * tile_bytes + 2560, 64 * dim + 1280) + 32 * dim + 512
    shared_bytes += 64 * dim + 128 * cluster if cluster > 1 else 0
    return DecodePlan(warps, stages, most, shared_bytes, count, cluster, min(most_rows, 65535))
