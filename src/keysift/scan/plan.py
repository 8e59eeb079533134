"""The shape in which the Hopper kernel scans a call."""

from typing import NamedTuple

from keysift.device.layout import ceil_pow2

_SHORTEST_ROW = 64
_MOST_BLOCKS = (1 << 31) - 1


class Plan(NamedTuple):
    threads: int
    items: int  # elements that a thread holds
    lookahead: int = 0  # how many tiles ahead of its own a block prefetches
    resident: int = 0
    mode: int = 0
    pad: int = 1
    sleep: int = 0
    stages: int = 0

    @property
    def tile(self) -> int:
        return self.threads * self.items


def plan_scan(rows: int, length: int, element_bytes: int) -> Plan | None:
    """None leaves the call to the portable kernel, which packs many tiny rows into a block.

    The tile, and so the order of addition, depends on a row's length and type alone.
    """
    if rows > _MOST_BLOCKS or (length < _SHORTEST_ROW and rows > 4096):
        return None
    most_items = 16 if element_bytes == 8 else 32
    if length <= 8192:
        return Plan(max(ceil_pow2(length) // 8, 32), 8)
    if length <= 1 << 20:
        return Plan(256, 16)
    return Plan(512, most_items, 64)
