"""How decode.cu shares out a batch, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysift.attention.plan import fitting_rows
from keysift.attention.segments import can_balance, repays_balancing
from keysift.device.shares import Balance
from keysift.runtime.backend import L2_BYTES, Gpu
from keysift.runtime.program import Length
from keysift.sizes import ceil_div, floor_pow2


class DecodePlan(NamedTuple):
    warps: int
    stages: int
    blocks: int  # on one multiprocessor
    shared_bytes: int
    splits: int
    cluster: int  # splits that merge inside the kernel
    rows: int  # the most in one launch
    head_major: bool  # all rows take one KV head before any takes the next, which halves what L2 must hold
    balance: Balance | None = None  # in the place of splits
    sets: int = 1  # of 16 queries, in a block

    @property
    def step_tokens(self) -> int:
        return self.warps * _DECODE_TILE

    @property
    def is_paced(self) -> bool:
        """Whether a tile's values are asked for only once its keys have landed. That suits warps with many tiles."""
        return self.stages == 1 and self.splits == self.cluster


MOST_ROWS = 65535  # along one axis of a grid
SET_QUERIES = 16
_DECODE_WARPS = 8  # on one multiprocessor
_DECODE_TILE = 16
_LONGEST_IN_ONE_CLUSTER = 3072  # tokens, up to which that beats more blocks and a kernel that merges them
_BALANCED_WARPS = 4  # in a block
_START_STEPS = {1: 1, 2: 2}  # what a segment costs, by the sets of queries that a block loads and combines
_KEPT_BYTES = L2_BYTES * 3 // 4  # beside the pages that only pass through
_LEAST_DOUBLED_KEYS = 1 << 16  # in a batch, to repay the 1 to 2 us that a second set of queries takes to start and end


def _share_out(gpu: Gpu, programs: int, resident: int, length: Length) -> tuple[int, int, int]:
    """The warps of a block, the splits of a program, and those of a cluster, so that all blocks run at once."""
    if programs > gpu.multiprocessors // 2:
        return min(floor_pow2(resident * gpu.multiprocessors // programs), 8), 1, 1
    splits = length.ask(lambda n: max(min(2 * gpu.multiprocessors // programs, ceil_div(n, 4 * _DECODE_TILE)), 1))
    sizes = (size for size in (16, 8, 4) if size <= min(splits // 2, gpu.largest_cluster))
    cluster = next((size for size in sizes if 2 < programs <= gpu.clusters(size)), 0)
    if cluster and not length.exceeds(_LONGEST_IN_ONE_CLUSTER):
        return 8, cluster, cluster
    if splits >= 16 and splits * programs <= 96 and gpu.largest_cluster >= 8:
        return 4, splits // 8 * 8, 8
    has_pairs = gpu.largest_cluster >= 2 and gpu.shared_bytes >= 227 << 10
    return (8, 2, 2) if 4 <= splits < 8 and has_pairs else (4, splits, 1)


def _stages_and_bytes(warps: int, dim: int, itemsize: int, sets: int = 1) -> tuple[int, int]:
    """Each warp has a ring of tiles, which later holds its partial result. Then come the queries and the inbox."""
    tile_bytes = 2 * _DECODE_TILE * dim * itemsize
    stages, stage_bytes = max(8192 // tile_bytes, 1), tile_bytes + (512 if itemsize == 1 else 0)  # with the scales
    return stages, warps * max(stages * stage_bytes + 3072, sets * (64 * dim + 1280)) + sets * (32 * dim + 768)


def _balance(gpu: Gpu, rows: int, run_rows: int, query_tiles: int, sets: int, length: Length) -> Balance | None:
    """Half of the blocks can keep memory busy, so two rows need no balancing."""
    shares = max(_DECODE_WARPS // (_BALANCED_WARPS * sets) * gpu.multiprocessors // query_tiles, 1)
    balance = Balance(shares, _START_STEPS[sets])
    if run_rows > 1:
        return balance if can_balance(rows, length) else None
    return balance if rows > 2 and shares > 2 and repays_balancing(rows, shares, length) else None


def _sets(gpu: Gpu, queries: int, dim: int, itemsize: int, runs: int, length: Length) -> int:
    """Two read the keys once for twice the queries, if their sums fit in registers and in shared memory."""
    fit = dim <= 128 and itemsize == 2 and gpu.shared_bytes >= 163 << 10
    return 2 if fit and ceil_div(queries, SET_QUERIES) % 2 == 0 and length.exceeds(_LEAST_DOUBLED_KEYS // runs) else 1


def kept_tokens(kv_heads: int, dim: int, itemsize: int) -> int:
    """Of a sequence's keys and values, up to which L2 keeps them for others that have the same pages."""
    return _KEPT_BYTES // (2 * kv_heads * dim * itemsize)


def plan_balanced(
    gpu: Gpu, rows: int, run_rows: int, kv_heads: int, group: int, dim: int, itemsize: int, length: Length
) -> DecodePlan | None:
    """For dense decode."""
    sets = _sets(gpu, run_rows * group, dim, itemsize, ceil_div(rows, run_rows) * kv_heads, length)
    warps = _BALANCED_WARPS * sets  # so that there are no more partial results to merge
    balance = _balance(gpu, rows, run_rows, kv_heads * ceil_div(run_rows * group, SET_QUERIES * sets), sets, length)
    stages, shared_bytes = _stages_and_bytes(warps, dim, itemsize, sets)
    return balance and DecodePlan(warps, stages, _DECODE_WARPS // warps, shared_bytes, 1, 1, rows, False, balance, sets)


def plan_decode(
    gpu: Gpu, rows: int, kv_heads: int, group: int, dim: int, itemsize: int, length: Length, fixed_splits: int
) -> DecodePlan:
    programs, row_bytes = rows * kv_heads * ceil_div(group, SET_QUERIES), kv_heads * group * (dim + 1) * 4
    head_major = programs > 4 * gpu.multiprocessors
    # With many rows, more warps hide their arithmetic. Those of wider heads need too many registers.
    is_crowded = dim <= 128 and (head_major or (programs * itemsize > 2 * gpu.multiprocessors and not fixed_splits))
    resident = _DECODE_WARPS * (2 if is_crowded else 1)
    if fixed_splits or head_major:
        warps, splits, cluster = 4, fixed_splits or 1, 1
    else:
        warps, splits, cluster = _share_out(gpu, programs, resident, length)
    most_rows = min(rows if splits == cluster else fitting_rows(rows, splits, row_bytes), MOST_ROWS)
    while warps > 1 and _stages_and_bytes(warps, dim, itemsize)[1] > gpu.shared_bytes:
        warps //= 2
    stages, shared_bytes = _stages_and_bytes(warps, dim, itemsize)
    shared_bytes += 64 * dim + 256 * cluster if cluster > 1 else 0
    return DecodePlan(warps, stages, resident // warps, shared_bytes, splits, cluster, most_rows, head_major)
