"""Which of the Hopper top-k kernels ranks a call, and in what shape."""

import math
from typing import NamedTuple

from keysift.buffer import Late
from keysift.ranking.job import Ranking
from keysift.runtime.backend import Gpu
from keysift.runtime.program import Program
from keysift.sizes import ceil_div, ceil_pow2, round_length

# A long row's list of candidates has room for this many, and a full one must shrink to at most half.
CAPACITY = 8192
MOST_K = CAPACITY  # with a list twice as long
_LONGEST_SHORT_ROW = 32768
_MAILBOX_BYTES = 17 << 10  # as in cluster.cuh
_LEAST_SLICE = 4096  # of a row, for a block of a cluster
_LEAST_SPARE = 4  # multiprocessors beyond one for each row, below which each takes two smaller blocks
_LEAST_CLUSTER = 3  # that is kept in the place of helpers
_LEAST_HELPERS = 8  # fewer seldom repay what they cost rows of equal lengths
_MOST_K_FOR_HELPERS = 2048  # where a small cluster could serve instead
_MOST_HELPED_ROWS = 2048  # among more, one long row no longer outlasts the rest
_HELPERS_IN_WAVES = 32  # where the rows alone are more than can run at once
_MOST_HELPERS = 15  # of one row, as in team.cuh


class Plan(NamedTuple):
    long: bool  # rows are sifted. Otherwise each fits in the registers of its block or cluster.
    threads: int
    items: int  # scores that a thread holds
    resident: int  # blocks that must fit on one multiprocessor
    cluster: int = 1
    capacity: int = CAPACITY
    helpers: int = 0  # blocks beyond one for each row, which the kernel deals to the long ones

    @property
    def digit_bits(self) -> int:
        return min((8 * self.threads).bit_length() - 1, 11)

    @property
    def shared_bytes(self) -> int:
        selector = (4 << self.digit_bits) + 288
        mailbox = _MAILBOX_BYTES if self.cluster > 1 else 0
        return selector + (9 * self.capacity + 112 if self.long else mailbox + 2 * self.threads * self.items)


def sample_depth(k: int, capacity: int) -> int:
    """The threshold's rank in a group of 32 sampling threads, each of which gives its best sample.

    It aims at a list of about twice `k`, or at the middle between `k` and the capacity if that is less.
    """
    listed = min(1.9 * k, math.sqrt(k * capacity))
    # The chance that one of the 512 threads, which together read one score in 32, has a sample above the threshold.
    chance = -math.expm1(-listed / (512 * 32))
    return max(round(1 / 3 + chance * (32 + 1 / 3)), 4)


def _plan_short(gpu: Gpu, rows: int, width: int) -> Plan:
    """A row has as many threads as let all rows run at once, with 8 to 32 scores for each."""
    slots, together = max(ceil_pow2(width), 256), ceil_pow2(ceil_div(rows, gpu.multiprocessors))
    threads = max(min(slots // 8, 512, 1024 // together), slots // 32, 32)
    return Plan(False, threads, slots // threads, 1 if together == 1 else 1024 // threads)


def _cluster_size(gpu: Gpu, rows: int, width: int) -> int:
    """As many blocks to a row as can all run at once, while their slices are long enough to repay the exchange."""
    # A cluster lies within one group of multiprocessors, so large ones leave some of each group unused.
    sizes = range(min(width // _LEAST_SLICE, gpu.largest_cluster), 0, -1)
    return next((size for size in sizes if rows * size <= gpu.multiprocessors - (6 * size if size > 2 else 0)), 1)


def _helpers(rows: int, width: int, spare: int) -> int:
    is_worthwhile = width > _LONGEST_SHORT_ROW and rows <= _MOST_HELPED_ROWS and spare >= _LEAST_HELPERS
    return min(spare, rows * _MOST_HELPERS) if is_worthwhile else 0


def planned_width(program: Program, job: Ranking, extra: int = 0) -> int:
    """At least `extra` more than the width of the scores."""
    width = job.scores.shape[1]
    return program.length.ask(lambda n: round_length(n + extra)) if isinstance(width, Late) else width + extra


def plan_ranking(gpu: Gpu, rows: int, width: int, k: int) -> Plan | None:
    """`width` counts from the aligned address before a row's start. None leaves the call to the portable kernel."""
    capacity = CAPACITY if k <= CAPACITY // 2 else 2 * CAPACITY
    cluster, spare = _cluster_size(gpu, rows, width), gpu.multiprocessors - rows
    if cluster > 1 and k <= MOST_K and _LONGEST_SHORT_ROW // 2 < width <= cluster * _LONGEST_SHORT_ROW:
        return Plan(False, 1024, max(ceil_pow2(ceil_div(width, cluster)), CAPACITY) // 1024, 1, cluster)
    # A sample of so short a row often misses the room between a large k and the capacity.
    if width <= (_LONGEST_SHORT_ROW if k > CAPACITY // 4 and spare >= 0 else 2 * capacity):
        return _plan_short(gpu, rows, width)
    if k > MOST_K:
        return None
    if spare < _LEAST_SPARE and capacity == CAPACITY and gpu.shared_bytes >= 163 << 10:
        spare += gpu.multiprocessors
        helpers = _helpers(rows, width, spare if spare >= 0 else _HELPERS_IN_WAVES)
        return Plan(True, 512, 32, 2, helpers=helpers)
    # Helpers go where the long rows are, but their lists take 2 us longer to arrive than a cluster's, and
    # longer still with a large k.
    if cluster < (_LEAST_CLUSTER if k <= _MOST_K_FOR_HELPERS else 2) and (helpers := _helpers(rows, width, spare)):
        return Plan(True, 1024, 16, 1, 1, capacity, helpers)
    return Plan(True, 1024, min(max(ceil_pow2(ceil_div(width, cluster)) // 1024, 8), 32), 1, cluster, capacity)
