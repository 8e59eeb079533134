"""The shapes in which the kernels scan a call."""

from typing import NamedTuple

from keysift.runtime.backend import Gpu
from keysift.runtime.program import Length
from keysift.sizes import ceil_div, ceil_pow2

_SHORTEST_ROW = 64
_MOST_ROWS = 1 << 27  # times the largest cluster, it fits in a grid


class Plan(NamedTuple):
    threads: int
    items: int  # elements that a thread holds
    resident: int  # blocks that must fit on one multiprocessor
    cluster: int = 1  # if more than 1, a row's tiles exchange their sums through shared memory
    chained: bool = False  # or they do so through a tree in global memory
    lookahead: int = 0  # how many tiles ahead of its own a block prefetches

    @property
    def tile(self) -> int:
        return self.threads * self.items


def plan_scan(gpu: Gpu, rows: int, length: Length, element_bytes: int) -> Plan | None:
    """None leaves the call to the portable kernel, which packs many tiny rows into a block.

    On one device, the tile, and so the order of addition, depends on a row's length and type alone.
    """
    if rows >= _MOST_ROWS or (rows > 4096 and not length.exceeds(_SHORTEST_ROW - 1)):
        return None
    items = 16 if element_bytes == 8 else 32
    if not length.exceeds(4096):
        threads = length.ask(lambda n: max(ceil_pow2(n) // 8, 32))
        return Plan(threads, 8, 1024 // threads)
    if not length.exceeds(gpu.largest_cluster * 4096):
        return Plan(256, 16, 4, cluster=length.ask(lambda n: ceil_div(n, 4096)))
    if not length.exceeds(1 << 20):
        return Plan(256, items, 4, chained=length.exceeds(256 * items))
    if not length.exceeds(1 << 25):
        return Plan(512, items, 2, chained=True, lookahead=64)
    return Plan(256, 3 * items, 2, chained=True, lookahead=128)


def tree_nodes(tiles: int, fan_in: int) -> int:
    """How many sums a row of `tiles` may publish to later tiles: one per tile, one per `fan_in` of those, and so on."""
    return 0 if tiles <= 1 else tiles + tree_nodes(ceil_div(tiles, fan_in), fan_in)
