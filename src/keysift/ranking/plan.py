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
_ENOUGH_TO_WRITE = 4096  # slots, whose threads soon write a result that is wider than the row
_LEAST_SLICE = 4096  # of a row, for a block of a cluster
_MOST_HELD = 16384  # scores in the registers of one
_MOST_ITEMS = 20  # in a thread of a team, where that may spare it sifting
_MOST_OWNERS = 10  # in a cluster of 16, if one block could hold a row. Wider rows may fill it.
_MOST_HELPED_ROWS = 2048  # among more, one long row no longer outlasts the rest
_MOST_HELPED_PACKED_ROWS = 8192  # which are mostly short
_MOST_HELPERS = 15  # of one row: a team of team.cuh, less its owner


class Plan(NamedTuple):
    long: bool  # rows may be sifted. Otherwise each fits in the registers of its block.
    threads: int
    items: int  # scores that a thread holds
    resident: int  # blocks that must fit on one multiprocessor
    cluster: int = 1
    clusters: int = 0  # among which the rows are dealt
    capacity: int = CAPACITY
    helpers: int = 0  # blocks beyond one for each row, which the kernel deals to the long ones
    longest_alone: int = _MOST_HELD // 2  # of the rows that get no team in a cluster

    def early_rows(self, gpu: Gpu) -> int:
        """Those that start together with the helpers."""
        return max(self.resident * gpu.multiprocessors - self.helpers, 0)

    @property
    def digit_bits(self) -> int:
        return min((8 * self.threads).bit_length() - 1, 11)

    @property
    def shared_bytes(self) -> int:
        histogram = (4 << self.digit_bits) + 288
        return histogram + (9 * self.capacity + 448 if self.long else 2 * self.threads * self.items)


def sample_depth(k: int, capacity: int) -> int:
    """The threshold's rank in a group of 32 sampling threads, each of which gives its best sample.

    It aims at a list of about twice `k`, or at the middle between `k` and the capacity if that is less.
    """
    listed = min(1.9 * k, math.sqrt(k * capacity))
    # The chance that one of the 512 threads, which together read one score in 32, has a sample above the threshold.
    chance = -math.expm1(-listed / (512 * 32))
    return max(round(1 / 3 + chance * (32 + 1 / 3)), 4)


def _plan_short(gpu: Gpu, rows: int, width: int) -> Plan:
    """A row has as many threads as let all rows run at once, with 8 to 32 scores for each.

    A few hundred rows take two waves, so that the longest of a ragged batch end sooner.
    """
    slots, together = max(ceil_pow2(width), 256), ceil_pow2(ceil_div(rows, gpu.multiprocessors))
    waves = 2 if together <= 8 and slots >= 4096 else 1
    threads = max(min(slots // 8, 512, waves * 1024 // together), slots // 32, 32)
    return Plan(False, threads, slots // threads, 1 if together == 1 else 1024 // threads)


def _plan_clusters(gpu: Gpu, rows: int, width: int, capacity: int) -> Plan | None:
    """All run at once, and are as large as their rows' slices stay long enough to repay the exchange.

    Rows share the largest clusters, unless each can have a smaller one whose registers hold it.
    """
    sizes = (size for size in (16, 8, 4, 2) if size <= gpu.largest_cluster and width <= size * _MOST_HELD)
    largest = next((size for size in sizes if rows <= gpu.clusters(size)), gpu.largest_cluster)
    clusters = min(rows, gpu.clusters(largest))
    owners = ceil_div(rows, clusters)
    size = min(owners * (width // _LEAST_SLICE), largest)
    may_fill = size == 16 and width > _LONGEST_SHORT_ROW  # a smaller one would have too few blocks to spare
    if owners > (size if may_fill else _MOST_OWNERS * size // 16):
        return None
    # One or two helpers do not repay their exchanges on a row that one block can hold.
    alone = _MOST_HELD if 3 * owners > size else _MOST_HELD // 2
    share = ceil_div(width, size // owners)
    items = min(max(ceil_pow2(share) // 1024, 8), _MOST_HELD // 1024)
    if share > _MOST_HELD > alone:  # a kernel with both would outgrow what is fetched at its launch
        items = _MOST_ITEMS
    return Plan(True, 1024, items, 1, size, clusters, capacity, longest_alone=alone)


def _plan_long(gpu: Gpu, rows: int, width: int, capacity: int, score_bytes: int, packed: bool) -> Plan:
    """Helpers take the room that the rows leave or, if that is little, just under half of a wave.

    Where they are fewer than the rows, rows of equal lengths get none, and they soon end.
    """
    is_roomy = 4 * (gpu.multiprocessors - rows) >= rows
    # Smaller blocks make room for helpers. 16-bit rows of equal lengths would pay too much for that.
    wants_halves = not is_roomy if score_bytes == 4 else rows > gpu.multiprocessors
    resident = 2 if wants_halves and capacity == CAPACITY and gpu.shared_bytes >= 163 << 10 else 1
    wave, helpers = resident * gpu.multiprocessors, 0
    if width > _LONGEST_SHORT_ROW and rows <= (_MOST_HELPED_PACKED_ROWS if packed else _MOST_HELPED_ROWS):
        room = wave - rows
        helpers = min(room if is_roomy or 3 * room >= wave else wave * 31 // 64, rows * _MOST_HELPERS)
    items = 32 if not helpers else 24 if resident == 2 else 16
    return Plan(True, 1024 // resident, items, resident, capacity=capacity, helpers=helpers)


def planned_width(program: Program, job: Ranking, extra: int = 0) -> int:
    """At least `extra` more than the width of the scores."""
    width = job.scores.shape[1]
    return program.length.ask(lambda n: round_length(n + extra)) if isinstance(width, Late) else width + extra


def plan_ranking(gpu: Gpu, rows: int, width: int, k: int, score_bytes: int = 4, packed: bool = False) -> Plan | None:
    """`width` counts from the aligned address before a row's start. None leaves the call to the portable kernel."""
    capacity = CAPACITY if k <= CAPACITY // 2 else 2 * CAPACITY
    spare = gpu.multiprocessors - rows
    if k <= MOST_K and width > _LONGEST_SHORT_ROW // 2 and (plan := _plan_clusters(gpu, rows, width, capacity)):
        return plan
    # A sample of so short a row often misses the room between a large k and the capacity.
    if width <= (_LONGEST_SHORT_ROW if k > CAPACITY // 4 and spare >= 0 else 2 * capacity):
        return _plan_short(gpu, rows, max(width, min(2 * k, _ENOUGH_TO_WRITE)))
    return _plan_long(gpu, rows, width, capacity, score_bytes, packed) if k <= MOST_K else None
