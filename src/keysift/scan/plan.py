"""The shape in which the Hopper kernel scans a call."""

from typing import NamedTuple

from keysift.device.layout import ceil_div, ceil_pow2

_SHORTEST_ROW = 64
_MOST_ROWS = 1 << 27  # times the largest cluster, it fits in a grid
_LARGEST_CLUSTER = 16


class Plan(NamedTuple):
    threads: int
    items: int  # elements that a thread holds
    resident: int  # blocks that must fit on one multiprocessor
    cluster: int = 1  # if more than 1, a row's tiles exchange their sums through shared memory
    lookahead: int = 0  # how many tiles ahead of its own a block prefetches

    @property
    def tile(self) -> int:
        return self.threads * self.items


def plan_scan(rows: int, length: int, element_bytes: int) -> Plan | None:
    """None leaves the call to the portable kernel, which packs many tiny rows into a block.

    The tile, and so the order of addition, depends on a row's length and type alone.
    """
    if rows >= _MOST_ROWS or (length < _SHORTEST_ROW and rows > 4096):
        return None
    items = 16 if element_bytes == 8 else 32
    if length <= 4096:
        threads = max(ceil_pow2(length) // 8, 32)
        return Plan(threads, 8, 1024 // threads)
    if length <= _LARGEST_CLUSTER * 4096:
        return Plan(256, 16, 4, cluster=ceil_div(length, 4096))
    if length <= 1 << 20:
        return Plan(256, items, 4)
    if length <= 1 << 25:
        return Plan(512, items, 2, lookahead=64)
    return Plan(256, 3 * items, 2, lookahead=128)
