"""Compiles the kernels of many workloads side by side, so that the GPU does not wait for them one after another."""

import contextlib
from collections.abc import Iterable

import torch

from keysift.runtime.loader import compilers
from keysift.runtime.program import Build
from keysift.runtime.warm_up import WARMING, Request
from keysift_bench.workload import Workload


class _OwnLengths(dict[object, Request]):
    """`warm_up`'s requests, each with its own call's length as its longest, and not the longest of any context."""

    def __contains__(self, call: object) -> bool:
        return True

    def __missing__(self, call: object) -> Request:
        return Request(torch.device("cpu"), NotImplemented, longest=0)


def _builds(workload: Workload, device: torch.device) -> set[Build]:
    """Those at the workload's own lengths. `keysift.warm_up` would build several times as many, for all lengths."""
    requests = _OwnLengths()
    token = WARMING.set(requests)
    try:
        with device:
            case = workload.build()
        for ours in (case.ours, *case.variants):
            ours.call()
    finally:
        WARMING.reset(token)
    return {launch.build for request in requests.values() for launch in request.prepare(request.longest).launches}


def prebuild(workloads: Iterable[Workload], device: torch.device) -> None:
    """It only fills the cache on disk. Whatever fails here fails again in its own row, which reports it."""
    submitted: set[Build] = set()
    with compilers() as pool:
        for workload in workloads:
            with contextlib.suppress(Exception):
                for build in _builds(workload, device) - submitted:
                    submitted.add(build)
                    pool.submit(build.compile)
