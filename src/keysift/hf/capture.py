"""Captures CUDA graphs, and leaves CUDA usable when that fails."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

# PyTorch's allocators may still refer to a graph whose capture broke.
_BROKEN: list[torch.cuda.CUDAGraph] = []


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    caches_casts, collects = torch.is_autocast_cache_enabled(), gc.isenabled()
    torch.set_autocast_cache_enabled(False)  # those weights are freed when the caller leaves autocast
    gc.disable()  # collecting another graph would break the capture
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        if collects:
            gc.enable()


@torch.inference_mode(False)  # the generator makes tensors here that every later capture writes
def _begin(graph: torch.cuda.CUDAGraph, pool: Any = None) -> None:
    graph.capture_begin(pool, capture_error_mode="thread_local")


class Recorder:
    """Makes the graphs that replay on one stream.

    They share their memory, so a replay may overwrite the results of any: hold `lock` until they are copied.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.lock = threading.RLock()
        self._device = stream.device
        self._start_afresh()

    def _start_afresh(self) -> None:
        # Nothing but captures runs on this stream, so its cuBLAS workspace lies in the graphs' own memory.
        self._side = torch.cuda.Stream(self._device, priority=-1)
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool lasts only as long as one of its graphs

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays the function's kernels, and its result, which each replay writes. Nothing runs yet."""
        # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes many tokens' time.
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if self._latest is None else self._latest.pool()
        with torch.cuda.device(self._device):
            torch.cuda.current_blas_handle()  # a thread's first cannot be made during a capture
        with torch.cuda.stream(self._side), _undisturbed():
            _begin(graph, pool)
            try:
                result = function()
                graph.capture_end()
            except BaseException:
                self._abandon(graph, pool)
                raise
        self._latest = graph
        return graph.replay, result

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")  # that the graph is empty
            graph.capture_end()
            return
        # CUDA gave the capture up, and then `capture_end` raises before it has told the allocator or the generator.
        _BROKEN.append(graph)
        self._start_afresh()
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, pool)
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self._device)  # takes any error that CUDA has yet to report
        sound = torch.cuda.CUDAGraph()  # only a capture that ends well makes random numbers work again
        _begin(sound)
        torch.zeros(1, device=self._device)
        sound.capture_end()


_recorder = functools.cache(Recorder)


def recorder(device: torch.device) -> Recorder | None:
    """For the current stream, or None if nothing can be captured there."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    return _recorder(torch.cuda.current_stream(device))
