"""Which MLA kernel takes a batch and how it is shared out, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysift.attention.segments import MOST_DRAFT_ROWS, repays_balancing
from keysift.device.shares import Balance
from keysift.runtime.backend import Gpu
from keysift.runtime.program import Length
from keysift.sizes import ceil_div, ceil_pow2

TILE = 64  # tokens
WIDE = 64  # queries in a block of mla_wide.cu

_MOST_RUN_QUERIES = 256
_START_COST = 6  # of a segment, in tiles
_LEAST_TILES = 2  # in a segment
_MOST_NARROW_TILES = 4  # up to which one narrow block on each multiprocessor is fastest
_LEAST_WIDE_TILES = 4  # in a part, to repay merging it
_LEAST_SPLIT_WIDTH = 1024
_MOST_WAVES = 8  # past which a last, short wave costs little


class Plan(NamedTuple):
    heads: int  # in one block: 64 for mla_wide.cu, and 8, 16 or 32 for mla_narrow.cu
    parts: int  # into which each row's tokens are split
    cluster: int = 1  # 2 if pairs of parts merge inside mla_wide.cu
    balance: Balance | None = None  # in the place of parts
    run_rows: int = 1


def _block(heads: int, quantised: bool) -> int:
    # With 32 heads, the narrow kernel has no registers left for a tile of codes.
    return max(ceil_pow2(heads), 8) if heads <= (16 if quantised else 32) else WIDE


def _balanced(gpu: Gpu, rows: int, heads: int, width: Length, drafts: int) -> Plan | None:
    # From 128 heads on, one row's products take longer than reading its latents.
    run_rows = drafts if heads < 2 * WIDE and drafts * heads <= _MOST_RUN_QUERIES else 1
    shares = max(gpu.multiprocessors // ceil_div(run_rows * heads, WIDE), 1)
    if rows == 1 or drafts > MOST_DRAFT_ROWS or not repays_balancing(rows, shares, width):
        return None
    return Plan(WIDE, 1, 1, Balance(shares, _START_COST, _LEAST_TILES), run_rows)


def _in_parts(gpu: Gpu, block: int, rows: int, heads: int, width: Length) -> Plan:
    def tiles_over(count: int, most: int) -> int:
        return width.ask(lambda n: min(max(ceil_div(n, TILE * count), 1), most))

    narrow_parts = gpu.multiprocessors // (rows * ceil_div(heads, 16))
    is_short = narrow_parts and tiles_over(narrow_parts, _MOST_NARROW_TILES + 1) <= _MOST_NARROW_TILES
    if block > 16 and is_short:
        block = 16
    most = gpu.multiprocessors * (1 if block == WIDE or is_short else 2) // (rows * ceil_div(heads, block))
    if block == WIDE and most > 3:
        most -= most % 2  # pairs merge faster than one more part helps
    parts = tiles_over(_LEAST_WIDE_TILES if block == WIDE else 1, max(most, 1))
    # Fewer parts may do with as many tiles in each. From `parts` tiles in each on, they never do.
    if (each := tiles_over(parts, parts)) < parts:
        parts = tiles_over(each, parts)
    return Plan(block, parts, min(2, gpu.largest_cluster) if block == WIDE and parts % 2 == 0 else 1)


def plan_mla(
    gpu: Gpu, rows: int, heads: int, width: Length, quantised: bool, batch_invariant: bool, drafts: int | None
) -> Plan:
    """`width` is the most tokens that a row attends to. `drafts` rows may share them, or None with indices."""
    block = _block(heads, quantised)
    if batch_invariant:
        return Plan(block, 1)
    return (drafts and _balanced(gpu, rows, heads, width, drafts)) or _in_parts(gpu, block, rows, heads, width)


def rows_in_last_wave(gpu: Gpu, rows: int, heads: int, width: int, quantised: bool) -> int:
    """Those of a sparse batch that would leave half of the GPU idle at its end. A launch of their own splits them."""
    wave = max(gpu.multiprocessors // ceil_div(heads, WIDE), 1)
    waves, rest = divmod(rows, wave)
    is_slow = _block(heads, quantised) == WIDE and width >= _LEAST_SPLIT_WIDTH
    return rest if is_slow and 1 <= waves <= _MOST_WAVES and 2 * rest <= wave else 0
