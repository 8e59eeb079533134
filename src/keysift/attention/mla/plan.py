"""Which MLA kernel takes a batch and how it is shared out, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysift.attention.segments import MOST_DRAFT_ROWS, can_balance
from keysift.device.shares import Balance
from keysift.runtime.backend import Gpu
from keysift.runtime.program import Length
from keysift.sizes import ceil_div, ceil_pow2

TILE = 64  # tokens
WIDE = 64  # queries in a block of mla_wide.cu

_MOST_RUN_QUERIES = 256
_LEAST_BALANCED_LENGTH = 256
_LEAST_TILES = 2  # in a share
# Times, in those of a tile.
_START_COST = 3
_MERGE_COST = 4


class Plan(NamedTuple):
    heads: int  # in one block: 64 for mla_wide.cu, and 8, 16 or 32 for mla_narrow.cu
    parts: int  # into which each row's tokens are split
    cluster: int = 1  # 2 if pairs of parts merge inside mla_wide.cu
    balance: Balance | None = None  # in the place of parts
    run_rows: int = 1


def _slots(gpu: Gpu, block: int) -> int:
    return gpu.multiprocessors * (1 if block == WIDE else 2)


def _balanced(gpu: Gpu, block: int, heads: int, run_rows: int = 1) -> Plan:
    shares = max(_slots(gpu, block) // ceil_div(run_rows * heads, block), 1)
    return Plan(block, 1, 1, Balance(shares, _START_COST if block == WIDE else 1, _LEAST_TILES), run_rows)


def _in_parts(gpu: Gpu, block: int, rows: int, heads: int, width: Length) -> Plan:
    def tiles_over(count: int, most: int) -> int:
        return width.ask(lambda n: min(max(ceil_div(n, TILE * count), 1), most))

    narrow_tiles = gpu.multiprocessors // (rows * ceil_div(heads, 16))
    if block > 16 and tiles_over(1, narrow_tiles + 1) <= narrow_tiles:
        block = 16
    parts = tiles_over(1, max(_slots(gpu, block) // (rows * ceil_div(heads, block)), 1))
    # Fewer parts may do with as many tiles in each. From `parts` tiles in each on, they never do.
    if (each := tiles_over(parts, parts)) < parts:
        parts = tiles_over(each, parts)
    return Plan(block, parts, min(2, gpu.largest_cluster) if block == WIDE and parts % 2 == 0 else 1)


def _balancing_pays(gpu: Gpu, fixed: Plan, rows: int, heads: int, tiles: int) -> bool:
    """For rows that are all as long. It does where the fixed plan's last wave would leave much of the GPU idle."""
    blocks = rows * ceil_div(heads, WIDE)
    waves = ceil_div(blocks * fixed.parts, gpu.multiprocessors)
    in_parts = waves * (ceil_div(tiles, fixed.parts) + _START_COST) + _MERGE_COST * (fixed.parts > fixed.cluster)
    share = max(blocks * (tiles + _START_COST) / gpu.multiprocessors, _LEAST_TILES)
    return share + _START_COST + _MERGE_COST < 0.97 * in_parts


def plan_mla(
    gpu: Gpu, rows: int, heads: int, width: Length, quantised: bool, batch_invariant: bool, drafts: int | None
) -> Plan:
    """`width` is the most tokens that a row attends to. `drafts` rows may share them, or None with indices."""
    # With 32 heads, the narrow kernel has no registers left for a tile of codes.
    block = max(ceil_pow2(heads), 8) if heads <= (16 if quantised else 32) else WIDE
    if batch_invariant:
        return Plan(block, 1)
    if drafts is None:
        fixed, tiles = _in_parts(gpu, block, rows, heads, width), width.ask(lambda n: ceil_div(n, TILE))
        pays = fixed.heads == WIDE and _balancing_pays(gpu, fixed, rows, heads, tiles) and can_balance(rows, width)
        return _balanced(gpu, WIDE, heads) if pays else fixed
    if rows > 1 and drafts <= MOST_DRAFT_ROWS and width.exceeds(_LEAST_BALANCED_LENGTH) and can_balance(rows, width):
        # From 128 heads on, one row's products take longer than reading its latents.
        if drafts > 1 and heads < 2 * WIDE and drafts * heads <= _MOST_RUN_QUERIES:
            return _balanced(gpu, WIDE, heads, drafts)
        return _balanced(gpu, block, heads)
    return _in_parts(gpu, block, rows, heads, width)
