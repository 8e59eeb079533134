"""Which MLA kernel takes a batch and how it is shared out, as a pure function of shapes and device facts."""

from enum import Enum, auto
from typing import NamedTuple

from keysift.attention.plan import EXTRA_LENGTH, PARTIAL_BYTES, pages_of_each
from keysift.attention.segments import MOST_DRAFT_ROWS, repays_balancing
from keysift.device.shares import MOST_STEPS, Balance
from keysift.runtime.backend import Gpu
from keysift.runtime.program import Length
from keysift.sizes import ceil_div, ceil_pow2, floor_pow2

TILE = 64  # tokens
WIDE = 64  # queries in a block of mla_wide.cu
WEIGHTS_BYTES = 5120  # of a tile, for each of `own_queries`
MOST_FIXED_HEADS = 16  # with which a block has registers for a second set of sums
SECTION_PARTS = 8  # as in sections.cuh. A row has at most as many sections.
BAND_TOKENS = 16384  # of a row, with each of which its parts there grow by 4 tiles
SLOT_BYTES, RECORD_BYTES = 2048, 16  # of a query's sums there, and of its softmax in one part
MOST_WINDOW = 1024  # tokens of an extra cache with no indices, for which two passes have room

_MOST_RUN_QUERIES = 512
START_COST = 5  # of a segment, in tiles
_LEAST_TILES = 2  # in a segment
_MOST_NARROW_TILES = 4  # in a part, up to which blocks of 16 heads are faster than fewer and wider ones
_LEAST_WIDE_TILES = 4  # in a part, to repay merging it
_FEW_TILES = 20  # in a row, up to which parts are few enough to merge even if they have two tiles each
_LEAST_SPLIT_WIDTH = 1024
_LEAST_SHARED_TILES = 2  # in a batch-invariant row that several blocks share
_MOST_CHAINED_TILES = 12  # in a row for which a chain is faster than a second pass in four slices
_MOST_PRELOADED_TILES = 48  # in a row whose first pass leaves multiprocessors to the second
_MOST_REREAD_ROWS = 22  # of 16-bit latents, which two passes read twice
_LEAST_SECTIONED_TILES = 8  # in a part. More slow a few short rows down, and fewer a large batch.
_MOST_SECTIONED_ROWS = 4096
_LONGEST_GRID = 65535
_MOST_WAVES = 64  # past which a last, short wave costs little


class Reading(Enum):
    """How blocks of under 64 heads take latents."""

    VALUES = auto()  # in 16 bits, by mla_narrow.cu
    WIDENED = auto()  # codes that it widens
    CODES = auto()  # by mla_codes.cu


# Tiles in a fixed part. Only V4's latents are widened there, and its rows are short.
_FIXED_TILES = {Reading.VALUES: 4, Reading.WIDENED: 3, Reading.CODES: 4}
# Rows whose fixed parts get blocks of their own, in eighths of the multiprocessors.
_SPLIT_EIGHTHS = {Reading.VALUES: 3, Reading.WIDENED: 4, Reading.CODES: 5}


class Plan(NamedTuple):
    heads: int  # in one block: 64 for mla_wide.cu, 8 to 32 for mla_narrow.cu, and 16 to 64 for mla_ampere.cu
    parts: int  # into which each row's tokens are split
    cluster: int = 1  # 2 if pairs of parts merge inside mla_wide.cu
    balance: Balance | None = None  # in the place of parts
    run_rows: int = 1
    stages: int = 1  # of mla_narrow.cu, or attenders of mla_codes.cu: two if a multiprocessor gets only one block
    part_tiles: int = 0  # if they are fixed. Parts are then added in order, also where one block takes them all.
    sections: int = 0  # the most of a row, if fixed parts are shared out


class Passes(NamedTuple):
    """For passes.cuh."""

    parts: int  # of a row's tokens, in the first
    slices: int  # of the dimensions, in the second
    tiles: int  # that a row's weights have room for


def _block(heads: int, reading: Reading) -> int:
    # With 32 heads, mla_narrow.cu has no registers left for a tile of codes.
    return max(ceil_pow2(heads), 8) if heads <= (16 if reading is Reading.WIDENED else 32) else WIDE


def narrow_resident(latent_dim: int) -> int:
    """The blocks of mla_narrow.cu on one multiprocessor."""
    return {128: 4, 256: 3, 512: 2}[latent_dim]


def _resident(block: int, reading: Reading) -> int:
    return 1 if block == WIDE or (block > 16 and reading is Reading.CODES) else narrow_resident(512)


def _balance(gpu: Gpu, query_blocks: int) -> Balance:
    return Balance(max(gpu.multiprocessors // query_blocks, 1), START_COST, _LEAST_TILES)


def _balanced(gpu: Gpu, block: int, rows: int, heads: int, width: Length, drafts: int) -> Plan | None:
    run_rows = drafts if gpu.has_wgmma and drafts * heads <= _MOST_RUN_QUERIES else 1
    balance = _balance(gpu, ceil_div(run_rows * heads, block))
    if rows == 1 or drafts > MOST_DRAFT_ROWS or not repays_balancing(rows, balance.shares, width):
        return None
    return Plan(block, 1, 1, balance, run_rows)


def _tiles_over(width: Length, count: int, most: int) -> int:
    return width.ask(lambda n: min(max(ceil_div(n, TILE * count), 1), most))


def _parts(width: Length, most: int, least_tiles: int = 1) -> int:
    parts = _tiles_over(width, least_tiles, most)
    # Fewer parts may do with as many tiles in each. From `parts` tiles in each on, they never do.
    each = _tiles_over(width, parts, parts)
    return _tiles_over(width, each, parts) if each < parts else parts


def _narrow_in_parts(gpu: Gpu, block: int, blocks: int, width: Length, reading: Reading) -> Plan:
    """A block with two stages beats two with one, unless those would split a row in three where it splits none."""
    alone, in_pairs = max(gpu.multiprocessors // blocks, 1), 2 * gpu.multiprocessors // blocks
    stages = 2 if alone > 1 or in_pairs == 2 or _resident(block, reading) == 1 else 1
    parts = _parts(width, alone if stages == 2 else max(in_pairs, 1))
    if stages == 2 and 2 * blocks * parts > gpu.multiprocessors:
        parts = _parts(width, alone, 2)  # a tile in each stage costs less than merging twice the parts
    return Plan(block, parts, stages=stages)


def _in_parts(gpu: Gpu, block: int, rows: int, heads: int, width: Length, reading: Reading) -> Plan:
    narrow_parts = gpu.multiprocessors // (rows * ceil_div(heads, 16))
    if block > 16 and narrow_parts and _tiles_over(width, narrow_parts, _MOST_NARROW_TILES + 1) <= _MOST_NARROW_TILES:
        block = 16
    if block < WIDE:
        return _narrow_in_parts(gpu, block, rows * ceil_div(heads, block), width, reading)
    most = gpu.multiprocessors // (rows * ceil_div(heads, WIDE))
    if most > 3:
        most -= most % 2  # pairs merge faster than one more part helps
    if most > 4 and not width.exceeds(_FEW_TILES * TILE):
        parts = _parts(width, most, 2)
        parts += parts % 2 * (parts > 1)
    else:
        parts = _parts(width, max(most, 1), _LEAST_WIDE_TILES)
    return Plan(WIDE, parts, min(2, gpu.largest_cluster) if parts % 2 == 0 else 1)


def plan_fixed_parts(gpu: Gpu, rows: int, heads: int, width: int, reading: Reading, extra: int | None = None) -> Plan:
    """Parts have blocks of their own while that is faster than one for each row. `extra` is as for `plan_passes`."""
    block, tiles = _block(heads, reading), ceil_div(width, TILE) + _extra_tiles(extra)
    each = _FIXED_TILES[reading]
    parts = max(ceil_div(tiles, each), 1)
    if 8 * rows > _SPLIT_EIGHTHS[reading] * gpu.multiprocessors or rows * parts * heads * 4 * 512 > PARTIAL_BYTES:
        parts = 1
    if (2 if reading is Reading.CODES else 4) * rows * parts <= gpu.multiprocessors:
        block = 8
    if reading is Reading.CODES:
        return Plan(block, parts, part_tiles=each)
    # Two blocks on a multiprocessor have no registers for both a tile of codes and a second set of sums.
    is_alone = rows * parts <= gpu.multiprocessors or (parts, block, reading) == (1, 16, Reading.WIDENED)
    return Plan(block, parts, stages=1 + is_alone, part_tiles=each)


def plan_sections(gpu: Gpu, heads: int, length: Length, query_length: int) -> Plan:
    """Rows of one sequence fill a block together. Draft rows also fill several."""
    fitting = _MOST_RUN_QUERIES if query_length <= MOST_DRAFT_ROWS else WIDE
    run_rows = max(min(query_length, fitting // heads, MOST_DRAFT_ROWS), 1)
    least_section = SECTION_PARTS * _LEAST_SECTIONED_TILES * TILE
    sections = length.ask(lambda n: min(ceil_pow2(ceil_div(n, least_section)), SECTION_PARTS))
    balance = _balance(gpu, ceil_div(run_rows * heads, WIDE))
    return Plan(WIDE, 1, 1, balance, run_rows, part_tiles=_LEAST_SECTIONED_TILES, sections=sections)


def single_slots(plan: Plan) -> int:
    """Those of each head, for the parts of a section that another share began."""
    assert plan.balance is not None
    return plan.balance.shares * (SECTION_PARTS - 1) * plan.run_rows


def sectioned_rows(plan: Plan, heads: int, length: Length) -> int:
    """Those of one launch. With equally many for each share, a prefill's blocks go through the context in step."""
    assert plan.balance is not None
    steps = length.ask(lambda n: max(ceil_pow2(n // TILE + 1), MOST_STEPS // _MOST_SECTIONED_ROWS))
    room = PARTIAL_BYTES // heads - single_slots(plan) * SLOT_BYTES
    most = max(min(room // (plan.sections * (SLOT_BYTES + SECTION_PARTS * RECORD_BYTES)), MOST_STEPS // steps), 1)
    wave = plan.balance.shares * plan.run_rows
    return most // wave * wave or most


def _vector_bytes(latent_dim: int) -> int:
    return 2 * (latent_dim + 64)


def narrow_bytes(block: int, latent_dim: int, stages: int, invariant: bool) -> int:
    """The shared memory of mla_narrow.cu. With none to spare, two stages of 16 heads leave 32 KB more of L1."""
    return (stages * TILE + block) * _vector_bytes(latent_dim) + (84 if invariant else 20) * block + 256


def codes_bytes(block: int, attenders: int) -> int:
    """The shared memory of mla_codes.cu. A tile's weights for 16 heads fit in its stage."""
    weights = attenders * max(block - 16, 0) * 8 * TILE
    return 2 * attenders * TILE * 656 + block * _vector_bytes(512) + weights + 3072


def first_pass_bytes(quantised: bool) -> int:
    """The shared memory of mla_weights.cu."""
    return (156 if quantised else 227) << 10


def ampere_bytes(block: int) -> int:
    """The shared memory of mla_ampere.cu."""
    return (TILE + block) * _vector_bytes(512) + block * 2 * TILE + 1024


def _without_wgmma(gpu: Gpu, rows: int, heads: int, width: Length, batch_invariant: bool, drafts: int | None) -> Plan:
    block = min(max(ceil_pow2(heads), 16), WIDE)
    while block > 16 and ampere_bytes(block) > gpu.shared_bytes:
        block //= 2
    if batch_invariant:
        return Plan(block, 1)
    if balanced := drafts and _balanced(gpu, block, rows, heads, width, drafts):
        return balanced

    def most_parts(block: int) -> int:
        return max(gpu.multiprocessors // (rows * ceil_div(heads, block)), 1)

    # Fewer heads in a block leave smaller partial results, which matters while parts are short.
    while block > 16 and most_parts(block) > 1 and not width.exceeds(2 * TILE * most_parts(block)):
        block //= 2
    return Plan(block, _parts(width, most_parts(block)))


def plan_mla(
    gpu: Gpu, rows: int, heads: int, width: Length, reading: Reading, batch_invariant: bool, drafts: int | None
) -> Plan:
    """`width` is the most tokens that a row attends to. `drafts` rows may share them, or None with indices."""
    if not gpu.has_wgmma:
        return _without_wgmma(gpu, rows, heads, width, batch_invariant, drafts)
    block = _block(heads, reading)
    if batch_invariant:
        return Plan(block, 1, stages=2 if block < WIDE and rows <= gpu.multiprocessors else 1)
    balanced = drafts and _balanced(gpu, WIDE, rows, heads, width, drafts)
    return balanced or _in_parts(gpu, block, rows, heads, width, reading)


def plan_small(gpu: Gpu, rows: int, heads: int, width: Length, latent_dim: int, batch_invariant: bool) -> Plan:
    """For sparse rows on latents of under 512 values."""
    block = _block(min(heads, 32), Reading.VALUES)
    most = gpu.multiprocessors * narrow_resident(latent_dim) // (rows * ceil_div(heads, block))
    return Plan(block, 1 if batch_invariant else _parts(width, max(most, 1)))


def leftover_balance(gpu: Gpu, heads: int) -> Balance:
    """Only the GPU knows how many rows staging leaves over."""
    return _balance(gpu, ceil_div(heads, WIDE))


def own_queries(heads: int) -> int:
    """Those of a thread, in slices.cuh."""
    return 2 if 2 * heads > WIDE else 1


def _is_long(width: Length, extra: int | None) -> bool:
    """Enough for a batch-invariant row to be shared."""
    return width.exceeds((_LEAST_SHARED_TILES - _extra_tiles(extra)) * TILE)


def _extra_tiles(extra: int | None, window: int = EXTRA_LENGTH) -> int:
    return 0 if extra is None else ceil_div(extra or window, TILE)


def plan_passes(
    gpu: Gpu, rows: int, heads: int, width: Length, reading: Reading, extra: int | None = None
) -> Passes | None:
    """They pay while all blocks of the second run at once, and L2 keeps enough of the latents for it.

    `extra` is the width of an extra cache's indices, or 0 if it has none.
    """
    blocks = rows * ceil_div(heads, WIDE)
    room = gpu.multiprocessors // blocks
    if room < 4 or not _is_long(width, extra):
        return None
    if reading is Reading.VALUES and rows > _MOST_REREAD_ROWS:
        return None
    most, spare = PARTIAL_BYTES // (blocks * own_queries(heads) * WEIGHTS_BYTES), _extra_tiles(extra, MOST_WINDOW)
    if (own := pages_of_each(width, TILE, most)) + spare > most:
        return None
    tiles = own + _extra_tiles(extra)
    if room < 8 and tiles <= _MOST_CHAINED_TILES:
        return None
    # On multiprocessors of its own, the second loads its slices during the first.
    side_by_side = room >= 16 and tiles <= _MOST_PRELOADED_TILES
    slices = min(floor_pow2(room // 2 if side_by_side else room), 16)
    return Passes(_parts(Length(tiles * TILE), room - slices * side_by_side), slices, own + spare)


def suits_chains(gpu: Gpu, rows: int, heads: int, width: Length, extra: int | None = None) -> bool:
    """For mla_chain.cu, which pays while all its pairs run at once."""
    fits = gpu.largest_cluster > 1 and rows * ceil_div(heads, WIDE) <= gpu.clusters(2)
    return fits and _is_long(width, extra)


def rows_at_once(gpu: Gpu, rows: int, heads: int, rows_are_alike: bool) -> int:
    """Fixed turns are as even as the GPU's own scheduling only if neighbouring rows take equally long."""
    return min(rows, max(gpu.multiprocessors // ceil_div(heads, WIDE), 1) if rows_are_alike else _LONGEST_GRID)


def rows_in_last_wave(gpu: Gpu, rows: int, heads: int, width: int, reading: Reading) -> int:
    """Those of a sparse batch that would leave half of the GPU idle at its end. A launch of their own splits them."""
    block = _block(heads, reading)
    wave = max(gpu.multiprocessors * _resident(block, reading) // ceil_div(heads, block), 1)
    waves, rest = divmod(rows, wave)
    return rest if width >= _LEAST_SPLIT_WIDTH and 1 <= waves <= _MOST_WAVES and 2 * rest <= wave else 0


def rows_past_half_wave(gpu: Gpu, rows: int, heads: int, width: int, reading: Reading) -> int:
    """Those few of a sparse batch of codes that keep all the others from being split in two."""
    wave = gpu.multiprocessors // ceil_div(heads, WIDE)
    is_long = gpu.has_wgmma and _block(heads, reading) == WIDE and width >= 2 * _LEAST_SPLIT_WIDTH
    return rows - wave // 2 if is_long and 0 < rows - wave // 2 <= wave // 6 else 0
