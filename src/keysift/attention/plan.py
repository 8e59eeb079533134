"""How attention is cut into tiles and splits, as pure functions of shapes and device facts."""

from typing import NamedTuple

from keysift.runtime.backend import Gpu
from keysift.runtime.program import Length
from keysift.sizes import ceil_div, ceil_pow2, floor_pow2, round_length

# Partial results take at most this much memory.
PARTIAL_BYTES = 256 << 20

# An extra cache with no indices is taken to be a window of this many tokens, as only the device knows.
EXTRA_LENGTH = 128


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


def fitting_rows(rows: int, parts: int, row_bytes: int) -> int:
    return min(max(PARTIAL_BYTES // (parts * row_bytes), 1), rows)


def pages_of_each(length: Length, page_size: int, most: int) -> int:
    """Those of one sequence in a copy of what the rows may see, or `most + 1` if they are more than `most`."""
    return length.ask(lambda n: min(ceil_div(round_length(n), page_size), most + 1))


def plan_splits(
    slots: int, rows: int, programs: int, length: Length, least_span: int, row_bytes: int, fixed: int = 0
) -> Splits:
    """Splits over keys only as far as `programs`, over rows and heads, leave the GPU's `slots` unfilled.

    `row_bytes` is the size of one row's partial result.
    """
    if fixed:
        return Splits(fixed, fitting_rows(rows, fixed, row_bytes))
    most = min(slots // programs, PARTIAL_BYTES // (rows * row_bytes))
    return Splits(length.ask(lambda n: max(min(ceil_div(n, least_span), most), 1)), rows)
