"""How attention is cut into tiles and splits, as pure functions of shapes and device facts."""

from typing import NamedTuple

from keysift.device.backend import Gpu
from keysift.device.layout import ceil_div, ceil_pow2, floor_pow2

# Partial results take at most this much memory.
PARTIAL_BYTES = 256 << 20


def invariant_span(sparse: bool) -> int:
    """The size of a split under batch_invariant, whatever the batch is."""
    return 512 if sparse else 4096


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


class DecodePlan(NamedTuple):
    stages: int
    blocks: int  # on one multiprocessor
    shared_bytes: int


def plan_decode(gpu: Gpu, dim: int, itemsize: int, ring: int = 16384, most: int = 2) -> DecodePlan:
    """For decode.cu, each of whose four warps has a ring of tiles, which later holds its partial result."""
    tile_bytes = 2 * 16 * dim * itemsize
    stages = max(ring // tile_bytes, 1)
    shared_bytes = 4 * (max(stages * tile_bytes + 2560, 64 * dim + 1280)) + 32 * dim + 128
    return DecodePlan(stages, min(gpu.shared_bytes // (shared_bytes + 1024), most), shared_bytes)


class Splits(NamedTuple):
    count: int
    span: int  # keys in each split; 0 when each row's own length is shared out evenly
    rows: int  # the most rows in one launch

    @property
    def merged(self) -> bool:
        """Whether results go through the merge. Fixed spans always do, so that their number changes no bits."""
        return self.count > 1 or self.span > 0


def plan_splits(
    slots: int, rows: int, programs: int, length: int, least_span: int, row_bytes: int, fixed_span: int = 0
) -> Splits:
    """Splits over keys only as far as `programs`, over rows and heads, leave the GPU's `slots` unfilled.

    `row_bytes` is the size of one row's partial result.
    """
    if fixed_span:
        count = max(ceil_div(length, fixed_span), 1)
        return Splits(count, fixed_span, min(max(PARTIAL_BYTES // (count * row_bytes), 1), rows))
    count = min(slots // programs, length // least_span, PARTIAL_BYTES // (rows * row_bytes))
    return Splits(max(count, 1), 0, rows)
