"""The kernels that a device has loaded, and those that have failed on it."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from keysift.runtime import backend, driver
from keysift.runtime.program import Build, Launch, has_clusters
from keysift.sizes import floor_pow2

FALLBACK_WARNING = "keysift is falling back"


class Function(NamedTuple):
    handle: Any
    shared_bytes: int
    is_dependent: bool


def compilers() -> ThreadPoolExecutor:
    """Threads for builds, which all use Triton's cache."""
    with contextlib.suppress(ImportError):  # each build then reports it
        import triton  # noqa: F401  (threads that first import it together find it half made)
    return ThreadPoolExecutor(os.cpu_count())


class Loader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu = backend.gpu(device)
        self.functions: dict[Build, Function] = {}
        self.failures: dict[Build, str] = {}
        self._clusters: set[tuple[Build, int]] = set()  # that the device is known to hold
        self._lock = threading.Lock()

    def load(self, launches: Iterable[Launch]) -> bool:
        """Builds side by side whatever is new. False if a program with these launches must be prepared again."""
        distinct = {(launch.build, launch.cluster): launch for launch in launches}
        if not distinct:
            return True
        with self._lock, torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            new = {build for build, _ in distinct} - self.functions.keys() - self.failures.keys()
            with compilers() as pool:
                compiling = {build: pool.submit(build.compile) for build in new}
            for build, compiled in compiling.items():
                if error := compiled.exception():
                    self._fail(build, "built", error)
                    continue
                try:
                    binary, clustered = compiled.result(), has_clusters(build)
                    handle = driver.load(binary, build.name, self.gpu.shared_bytes, clustered)
                    self.functions[build] = Function(handle, binary.shared_bytes, binary.is_dependent or clustered)
                except (driver.KernelError, ImportError) as refusal:
                    self._fail(build, "loaded", refusal)
            return all(launch.build not in self.failures and self._holds(launch) for launch in distinct.values())

    def shared_bytes(self, launch: Launch) -> int:
        """What a loaded launch asks the driver for."""
        needed = launch.shared_bytes + self.functions[launch.build].shared_bytes
        is_spread = self.device.type == "cuda" and has_clusters(launch.build)
        return max(needed, launch.spreading_bytes(self.gpu)) if is_spread else needed

    def blame(self, launch: Launch, error: driver.KernelError) -> None:
        """For a launch that failed. The current stream may have fewer multiprocessors than the one at loading."""
        self._clusters.clear()
        if self._holds(launch):
            self._fail(launch.build, "launched", error)

    def _holds(self, launch: Launch) -> bool:
        """Whether the device can run the launch's clusters. If not, plans get smaller ones from now on."""
        if launch.cluster > 1 and (launch.build, launch.cluster) not in self._clusters:
            shape = (launch.threads, self.shared_bytes(launch), launch.cluster, driver.current_stream(self.device)())
            if not driver.holds_cluster(self.functions[launch.build].handle, *shape):
                largest = min(self.gpu.largest_cluster, floor_pow2(launch.cluster - 1))
                self.gpu = self.gpu._replace(largest_cluster=largest)
                return False
            self._clusters.add((launch.build, launch.cluster))
        return True

    def _fail(self, build: Build, stage: str, error: BaseException) -> None:
        reason = f"the kernel {build.name} could not be {stage}: {error}"
        warnings.warn(f"{FALLBACK_WARNING}: {reason}", stacklevel=2)
        self.failures[build] = reason  # not reached if the warning is an error, so each such call raises


@functools.cache
def loader(device: torch.device) -> Loader:
    return Loader(device)
