"""`warm_up`: builds every kernel that some calls could need, at any length."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from keysift.runtime.loader import loader
from keysift.runtime.program import Launch, Program

LONGEST = 1 << 22


class Request(NamedTuple):
    device: torch.device
    prepare: Callable[[int], Program]  # for a length
    longest: int

    def launches(self) -> Iterator[Launch]:
        length = 0
        while length <= self.longest:
            program = self.prepare(length)
            yield from program.launches
            length = program.length.range.stop


WARMING: ContextVar[dict[object, Request] | None] = ContextVar("warming", default=None)


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """Inside it, this thread's calls check their arguments and launch nothing. Their results are unspecified.

    On leaving, it builds their kernels side by side and loads them. Calls of the same batch sizes and formats then
    build nothing at any `max_length` up to 2^22, or up to that of the call in here if that is more.
    """
    requests: dict[object, Request] = {}
    token = WARMING.set(requests)
    try:
        yield
    finally:
        WARMING.reset(token)
    for device in {request.device for request in requests.values()}:
        own = [request for request in requests.values() if request.device == device]
        while not loader(device).load(launch for request in own for launch in request.launches()):
            pass  # a kernel failed, and those that take its place are next
