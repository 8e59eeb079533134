"""What preparing a job gives: its steps and its scratch, on buffers, and why any faster kernel declined it."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from keysift.buffer import SCRATCH_ALIGNMENT, VECTOR_BYTES, Buffer, Late
from keysift.runtime.backend import BACKENDS, EXPERIMENTAL, Backend, Gpu, runs_experimental
from keysift.runtime.driver import TensorMap
from keysift.runtime.nvrtc import Config, CudaBuild
from keysift.runtime.triton_build import TritonBuild, specialize
from keysift.sizes import ceil_div

Job = TypeVar("Job")
MaybeBuffer = TypeVar("MaybeBuffer", bound=Buffer | None)
Build = CudaBuild | TritonBuild
Word = int | float | Buffer | Late | TensorMap | None
Struct = tuple[Word, ...]


class Length:
    """A length that plans ask about, and never see. Their answers then hold for every length in `range`."""

    def __init__(self, value: int) -> None:
        self._value = value
        self.range = range(1 << 62)

    def ask(self, question: Callable[[int], int]) -> int:
        """`question` must not fall as the length grows."""
        answer = question(self._value)
        first = bisect.bisect_left(self.range, answer, hi=self._value - self.range.start, key=question)
        self.range = self.range[first : bisect.bisect_right(self.range, answer, first, key=question)]
        return answer

    def exceeds(self, length: int) -> bool:
        return bool(self.ask(lambda n: n > length))


_MOST_SPREAD = 8  # blocks on a multiprocessor. More fill it anyway.


class Launch(NamedTuple):
    build: Build
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    cluster: int
    words: Sequence[Word]
    overtakes: bool = False  # it works while the launch before it does, so the two share no scratch

    def spreading_bytes(self, gpu: Gpu) -> int:
        """Shared memory that leaves a multiprocessor room for only its even share of the blocks.

        A dependent launch starts on the first multiprocessors that come free, and would crowd onto those.
        """
        share = ceil_div(math.prod(self.grid), gpu.clusters(self.cluster) * self.cluster)
        return gpu.shared_bytes // (share + 1) if share <= _MOST_SPREAD else 0


def has_clusters(build: Build) -> bool:
    """And dependent launches, which came with them."""
    return isinstance(build, CudaBuild) and build.target.capability >= 90


class TorchStep(NamedTuple):
    """`function` is called with a tensor for each buffer, and a number for each `Late`."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]


class Declined(Exception):
    """A kernel does not take a job. It gives the reason, unless the job is of another kernel's kind."""


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise Declined(reason)


class Kernel(NamedTuple, Generic[Job]):
    backend: Backend
    prepare: Callable[["Program", Job], None]  # adds its steps, or raises `Declined`
    is_experimental: bool = False

    def is_withheld(self, gpu: Gpu) -> bool:
        return self.is_experimental and gpu.capability > 0 and not runs_experimental()


def in_torch(function: Callable[[Any], None]) -> Kernel[Any]:
    return Kernel("torch", lambda program, job: program.call(function, job))


def experimental(kernel: Kernel[Job]) -> Kernel[Job]:
    """For a kernel that has not yet run on a GPU. There it declines, unless the user has asked for such kernels."""
    return kernel._replace(is_experimental=True)


class Fallback(NamedTuple):
    declined: Backend
    reason: str
    used: Backend


class Program:
    """Kernels add to it, and it touches no device.

    Args:
        barred: the back ends that cannot be used, with the reasons.
        failures: the same for single builds.
        length: the one that changes from call to call: the rows' limit, or the width of a top-k.
    """

    def __init__(
        self, device: torch.device, gpu: Gpu, barred: Mapping[Backend, str], failures: Mapping[Build, str], length: int
    ) -> None:
        self.device, self.gpu, self.barred, self._failures = device, gpu, barred, failures
        self.length = Length(length)
        self.steps: list[Launch | TorchStep] = []
        self.fallbacks: list[Fallback] = []
        self._used: list[Backend] = []

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def backend(self) -> Backend:
        """The slowest that a job fell back to or, with no fallback, the fastest in use."""
        if self.fallbacks:
            return max((each.used for each in self.fallbacks), key=BACKENDS.index)
        return min(self._used or BACKENDS[-1:], key=BACKENDS.index)

    @property
    def reason(self) -> str | None:
        return "; ".join(dict.fromkeys(each.reason for each in self.fallbacks)) or None

    def run(self, kernels: Sequence[Kernel[Job]], job: Job) -> None:
        """Adds the steps of the first kernel that takes `job`."""
        reasons: dict[Backend, str] = {}
        for kernel in kernels:
            if (reason := self.attempt(kernel, job)) is None:
                reasons.pop(kernel.backend, None)
                self.fallbacks += [Fallback(*each, kernel.backend) for each in reasons.items()]
                return
            if reason:
                reasons[kernel.backend] = reason

    def attempt(self, kernel: Kernel[Job], job: Job) -> str | None:
        """None if the kernel has added its steps, and otherwise why it has added none."""
        if kernel.backend in self.barred:
            return self.barred[kernel.backend]
        before = len(self.steps), len(self.fallbacks), len(self._used)
        try:
            kernel.prepare(self, job)  # first, so that a job that it would not take anyway gets the real reason
            if kernel.is_withheld(self.gpu):
                raise Declined(f"its {kernel.backend} kernel has not yet run on a GPU, and {EXPERIMENTAL} is not 1")
        except Declined as declined:
            del self.steps[before[0] :], self.fallbacks[before[1] :], self._used[before[2] :]
            return str(declined)
        self._used.append(kernel.backend)
        return None

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """Unwritten memory, which other scratch shares before the first step that uses it and after the last."""
        return Buffer.new(shape, dtype, self.device, SCRATCH_ALIGNMENT)

    def launch(
        self,
        config: Config,
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        overtakes: bool = False,
        /,
        **fields: Word | Struct,
    ) -> None:
        """`fields` fill `Args` in order: buffers and None as pointers, floats as doubles, tuples as nested structs."""
        capability, since, name = self.gpu.capability, config.since, Path(config.source).stem
        if capability != 90 and (since is None or capability < since):
            needed = "9.0" if since is None else f"{since / 10} or later"
            raise Declined(f"{name} needs compute capability {needed}, and the GPU has {capability / 10}")
        room = self.gpu.shared_bytes
        require(shared_bytes <= room, f"{name} needs {shared_bytes} bytes of shared memory, and the GPU has {room}")
        words = [word for field in fields.values() for word in (field if isinstance(field, tuple) else (field,))]
        size = sum(TensorMap.BYTES if type(word) is TensorMap else 8 for word in words)
        build = CudaBuild(config, self.gpu.target, tuple(fields), size)
        self._add(Launch(build, grid, threads, shared_bytes, cluster, words, overtakes))

    def launch_triton(self, kernel: Any, programs: int, /, *arguments: Any, num_warps: int = 4, **options: Any) -> None:
        from triton import JITFunction

        options["num_warps"] = num_warps
        if not isinstance(kernel, JITFunction):  # the interpreter
            return self.call(lambda *given: kernel[(programs,)](*given, **options), *arguments)
        build, words = specialize(kernel, self.gpu.target, arguments, options)
        self._add(Launch(build, (programs,), self.gpu.target.lanes * num_warps, 0, 1, words))

    def _add(self, launch: Launch) -> None:
        if self._failures and launch.build in self._failures:
            raise Declined(self._failures[launch.build])
        self.steps.append(launch)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        self.steps.append(TorchStep(function, arguments))

    def copy(self, x: Buffer) -> Any:
        copied = self.scratch(x.shape, x.dtype)
        self.call(Tensor.copy_, copied, x)
        return copied

    def dense(self, x: MaybeBuffer) -> MaybeBuffer:
        """`x` itself if its last stride is 1, and a copy otherwise."""
        return x if x is None or x.stride(-1) == 1 else self.copy(x)

    def flat(self, x: Buffer, axes: int) -> Buffer:
        """`dense`, with the first `axes` axes as one."""
        return (self.dense(x) if x.can_flatten(axes) else self.copy(x)).flatten(axes)

    def aligned(self, x: MaybeBuffer) -> MaybeBuffer:
        """`dense`, and with aligned vectors if their size allows. The choice of kernel then ignores `x`'s layout."""
        if x is None or x.is_aligned() or x.shape[-1] * x.dtype.itemsize % VECTOR_BYTES:
            return self.dense(x)
        return self.copy(x)
