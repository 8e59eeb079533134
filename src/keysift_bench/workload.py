"""What a suite is made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Call = Callable[..., Any]


class Ours(NamedTuple):
    """A call into keysift, and a check of its result that raises if it is wrong."""

    call: Call
    check: Callable[[Any], None]
    name: str = "keysift"


class Peer(NamedTuple):
    """What keysift is compared with. `prepare` does the imports and the set-up, and returns the call to time.

    `agrees` takes keysift's result and then the peer's, and says whether both did the same work.
    """

    name: str
    prepare: Callable[[], Call]
    agrees: Callable[[Any, Any], bool] | None = None


class Work(NamedTuple):
    """The least that any implementation must do. The slowest of these, at its ceiling, is the floor."""

    read_bytes: float = 0
    copied_bytes: float = 0  # read plus written
    bf16_flops: float = 0
    fp8_flops: float = 0


class Case(NamedTuple):
    """`ours` is compared with the fastest of `peers`. `variants` are timed beside it."""

    ours: Ours
    peers: Sequence[Peer] = ()
    work: Work = Work()
    variants: Sequence[Ours] = ()


class Workload(NamedTuple):
    """A case that has not allocated its inputs yet."""

    name: str
    build: Callable[[], Case]
    group: str | None = None  # a group's ratios are summed up as a geometric mean
    context: int | None = None  # its place on its group's chart
    kind: str | None = None  # in the sweep, how its lengths were drawn


class Sizes(NamedTuple):
    """The real sizes or, when `small`, ones that a CPU runs in seconds. `seed` chooses the sweep's."""

    small: bool = False
    seed: int = 0

    def tokens(self, count: int) -> int:
        return max(count // 256 // 128, 1) * 128 if self.small else count

    def rows(self, count: int) -> int:
        return min(count, 3) if self.small else count

    def budget(self, count: int) -> int:
        """A number of tokens or blocks to select."""
        return count // 32 if self.small else count


def short(count: int) -> str:
    """131072 is 128K."""
    for unit, suffix in ((1 << 20, "M"), (1 << 10, "K")):
        if count % unit == 0:
            return f"{count // unit}{suffix}"
    return str(count)
