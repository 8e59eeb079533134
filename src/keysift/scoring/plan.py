"""Tiles and splits for the scoring kernels, as pure functions of shapes and device facts."""

import functools
from typing import NamedTuple

from keysift.device.shares import MOST_STEPS, Balance
from keysift.runtime.backend import Gpu
from keysift.sizes import ceil_div, ceil_pow2, floor_pow2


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

_SET_QUERIES = 128
_LEAST_DOUBLED_HEADS = 32
_MOST_DRAFT_ROWS = 8

# Starting on a tile of rows costs about as much as this many stages.
_ITEM_STAGES = 3
_SIFTED_ITEM_STAGES = 16  # in a prefill. They include filling the rows' lists, which takes as long for short rows.
_FEW_STAGES = 2.5  # that balancing may spare a block, if one tile has all the work. Fewer with more sets.
_FEW_UNSHARED_STAGES = 8  # for each block


class TunedPlan(NamedTuple):
    """For scores.cu."""

    sets: int  # warpgroups with different queries
    teams: int  # warpgroups with different keys
    rows: int  # in one set, padded
    tile_rows: int
    heads: int  # padded
    stages: int
    shared_bytes: int
    tiles: int
    whole: int  # tiles, counted once for each key head, that are not split
    splits: int
    blocks: int
    latency_bound: bool  # one item to a block, and bound by latency
    balance: Balance | None  # with it, the GPU shares the stages out, and `whole` and `splits` go unused
    mixed: bool  # with a balance, a tile's sets may have different sequences


@functools.lru_cache(4096)
def _even_splits(multiprocessors: int, tiles: int, stages: int) -> int:
    """The largest number of splits for which the busiest block has least to do."""
    most = max(min(stages, ceil_div(16 * multiprocessors, tiles)), 1)
    return min(
        range(most, 0, -1), key=lambda n: ceil_div(tiles * n, multiprocessors) * (ceil_div(stages, n) + _ITEM_STAGES)
    )


def _balance(gpu: Gpu, tiles: int, groups: int, length: int, start_cost: int, sets: int) -> Balance | None:
    """With few stages for each block, no division of them is slow, and a fixed one starts sooner."""
    shares, spared = gpu.multiprocessors // groups, (tiles - 1) * groups * length / gpu.multiprocessors
    if spared * sets <= _FEW_STAGES or shares * groups < 0.9 * gpu.multiprocessors:
        return None
    return Balance(shares, start_cost)


def _shared_bytes(sets: int, queries: int, query_bytes: int, stages: int, key_bytes: int) -> int:
    set_bytes = ceil_div((queries + 8) * (query_bytes + 4), 1024) * 1024
    return sets * set_bytes + stages * STAGE_KEYS * (key_bytes + 8) + 4096


def tuned_plan(
    gpu: Gpu,
    count: int,
    groups: int,
    heads: int,
    length: int,
    key_bytes: int,
    query_length: int,
    ragged: bool,
    widens: bool = False,
    sifts: bool = False,
) -> TunedPlan:
    """`length` is the most stages that a row has. Rows are `ragged` if they may belong to different sequences."""
    heads, query_bytes = max(ceil_pow2(heads), 4), key_bytes * (1 + widens)
    # One set of twice the queries widens keys once. A list's writer takes at most four rows.
    doubles = widens and heads >= _LEAST_DOUBLED_HEADS << sifts
    tile_rows = min(ceil_pow2(query_length), (_SET_QUERIES << doubles) // heads)
    if (query_length, tile_rows, key_bytes) == (3, 2, 128) and gpu.has_wgmma:
        tile_rows = 1  # or a quarter of the products would be padding
    # Where all blocks have next to nothing to do, four teams of 64 queries end sooner than rows that share their keys.
    if gpu.has_wgmma and count * groups * length <= _FEW_UNSHARED_STAGES * gpu.multiprocessors:
        query_length = tile_rows = min(tile_rows, max(64 // heads, 1))
    rows = max(tile_rows, 8 // heads)
    # A third set hides more of the sums over heads, but there is no room for it beside keys of 256 bytes.
    sets = min(ceil_div(query_length, tile_rows), 3 if key_bytes == 128 and gpu.has_wgmma else 2 - doubles)
    streams = sets == 1 and (ragged or length > 128) and length * count * groups > 8 * gpu.multiprocessors
    # More loads in flight only slow a long stream from memory down, and delay a decode batch's first stages.
    stages = 4 if streams or key_bytes > 128 or (ragged and query_length <= _MOST_DRAFT_ROWS) else 8
    while (shared_bytes := _shared_bytes(sets, rows * heads, query_bytes, stages, key_bytes)) > gpu.shared_bytes:
        if stages > 2:
            stages //= 2
        elif sets > 1:
            sets -= 1
        elif rows > 1:
            tile_rows = rows = rows // 2
        else:
            break  # and the launch declines
    teams = 1 if sets > 1 else 4 if rows * heads <= 64 and gpu.has_wgmma else 2
    # A tile of exactly one sequence's draft rows never has to read a second sequence.
    tile_rows = min(sets * tile_rows, query_length) if query_length <= _MOST_DRAFT_ROWS else sets * tile_rows
    tiles = ceil_div(count, tile_rows)
    # The tiles of a prefill are alike, and only those of the last round need splitting. Decode rows may differ widely.
    rest = tiles * groups % gpu.multiprocessors if query_length > tile_rows else tiles * groups
    whole, splits = tiles * groups - rest, _even_splits(gpu.multiprocessors, rest, length) if rest else 1
    blocks = min(whole + rest * splits, gpu.multiprocessors)
    latency_bound = sets == 1 and not streams and blocks == rest * splits
    mixed = sets > 1 and query_length > min(tile_rows, _MOST_DRAFT_ROWS)
    stage_steps = sets + 2 if mixed else 1  # as in work.cuh
    # A row adds at most 3 steps to a stage, if it has a pass to itself.
    may_balance = ragged and count * length * min(stage_steps, 3) < MOST_STEPS
    start_cost = stage_steps * (_SIFTED_ITEM_STAGES if sifts and mixed else _ITEM_STAGES)
    balance = _balance(gpu, tiles, groups, length, start_cost, sets) if may_balance else None
    if balance:
        blocks, latency_bound = balance.shares * groups, False
    shape = (sets, teams, rows, tile_rows, heads, stages, shared_bytes)
    return TunedPlan(*shape, tiles, whole, splits, blocks, latency_bound, balance, mixed and balance is not None)
