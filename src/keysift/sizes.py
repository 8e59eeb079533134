"""Host-side arithmetic on sizes."""

from collections.abc import Iterator


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def round_length(n: int) -> int:
    """`n` rounded up to a multiple of 256, and then to one of four steps in each doubling."""
    step = max(floor_pow2(n) // 4, 256)
    return max(ceil_div(n, step), 1) * step


def pieces(count: int, size: int) -> Iterator[slice]:
    """`range(count)` in slices of `size`, which is taken as at least 1."""
    size = max(size, 1)
    for first in range(0, count, size):
        yield slice(first, min(first + size, count))
