"""Tile sizes for the Triton scoring kernel, as a pure function of shapes and device facts."""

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
