"""`explain`: which kernels ran, and why no faster ones did."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Record:
    """One call of a public operation."""

    name: str
    backend: str  # "cuda", "triton" or "torch"
    kernels: list[str]  # in the order of their launches
    reason: str | None  # why a faster back end declined

    def __repr__(self) -> str:
        kernels = f" ({', '.join(dict.fromkeys(self.kernels))})" if self.kernels else ""
        return f"{self.name}: {self.backend}{kernels}{f', because {self.reason}' if self.reason else ''}"


EXPLAINING: ContextVar[tuple[list[Record], ...]] = ContextVar("explaining", default=())


@contextlib.contextmanager
def explain() -> Iterator[list[Record]]:
    """Gives a list that gains a record for each operation that this thread calls inside it. The calls run as usual.

    A record has `name`, `backend` (`"cuda"`, `"triton"` or `"torch"`), the `kernels` that it launched, and `reason`:
    why a faster back end declined, or `None`.
    """
    records: list[Record] = []
    token = EXPLAINING.set((*EXPLAINING.get(), records))
    try:
        yield records
    finally:
        EXPLAINING.reset(token)
