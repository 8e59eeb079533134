"""The fixed tree in which a row's tiles pass their sums on to later tiles."""

from keysift.device.layout import ceil_div


def tree_nodes(tiles: int, fan_in: int) -> int:
    """How many sums a row of `tiles` may publish: one per tile, one per `fan_in` of those, and so on."""
    return 0 if tiles <= 1 else tiles + tree_nodes(ceil_div(tiles, fan_in), fan_in)
