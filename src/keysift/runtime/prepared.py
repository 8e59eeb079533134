"""A program whose kernels are loaded. A call binds its addresses and lengths to it, and launches."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from keysift.buffer import SCRATCH_ALIGNMENT, Buffer, Late
from keysift.runtime import driver
from keysift.runtime.driver import TensorMap
from keysift.runtime.loader import Function, loader
from keysift.runtime.program import Launch, Program, TorchStep
from keysift.runtime.signature import Values
from keysift.runtime.triton_build import Varying
from keysift.sizes import ceil_div


class LaunchFailed(Exception):
    """The loader knows why, and a program that is prepared now avoids the cause."""


def _buffers(x: Any) -> Iterator[Buffer]:
    for part in x:
        if isinstance(part, Buffer | TensorMap):
            yield part if isinstance(part, Buffer) else part.x
        elif isinstance(part, tuple):
            yield from _buffers(part)


def place_scratch(program: Program, results: Sequence[Buffer | None]) -> tuple[dict[Buffer, int], int]:
    """Each scratch buffer's offset in one allocation, and its size. The largest go lowest."""
    lifetimes: dict[Buffer, slice] = {}
    for number, step in enumerate(program.steps):
        first = number - (isinstance(step, Launch) and step.overtakes)
        for buffer in _buffers(step.words if isinstance(step, Launch) else step.arguments):
            if isinstance(root := buffer.root, Buffer) and root not in results:
                lifetimes[root] = slice(lifetimes[root].start if root in lifetimes else first, number + 1)
    offsets, tops = {}, [0] * len(program.steps)
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.nbytes):
        steps = lifetimes[buffer]
        offsets[buffer] = max(tops[steps])
        top = offsets[buffer] + max(ceil_div(buffer.nbytes, SCRATCH_ALIGNMENT), 1) * SCRATCH_ALIGNMENT
        tops[steps] = [top] * (steps.stop - steps.start)
    return offsets, max(tops, default=0)


def _resolve(sizes: Sequence[Any], values: Values) -> tuple[Any, ...]:
    return tuple(size.of(values) if isinstance(size, Late) else size for size in sizes)


def empty_strided(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    if device.type == "cuda":  # Inductor's way takes half the time
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def takes_raw_memory(program: Program) -> bool:
    """Whether its scratch needs no tensor. Making and freeing one takes over half a microsecond."""
    return program.device.type == "cuda" and all(isinstance(step, Launch) for step in program.steps)


def allocator(result: Buffer) -> Callable[[Values], Tensor]:
    shape, strides, dtype, empty = result.shape, result.strides, result.dtype, empty_strided(result.device)
    if any(isinstance(size, Late) for size in shape):
        return lambda values: empty(_resolve(shape, values), _resolve(strides, values), dtype)
    return lambda values: empty(shape, strides, dtype)


class Prepared:
    """It holds no tensor. A call's values are its arguments', then its length, and then those that `_slot` adds."""

    def __init__(self, program: Program, results: Sequence[Buffer | None], length: Any, value_count: int) -> None:
        self.shortest, self.longest = program.length.range[0], program.length.range[-1]
        self.size = max(len(program.steps), 1)
        self.backend, self.reason = program.backend, program.reason
        self.kernels = [launch.build.name for launch in program.launches]
        self._device, self._first = program.device, value_count
        self._template: Values = []
        self._slots: dict[object, int] = {length.of: value_count - 1} if isinstance(length, Late) else {}
        self._offsets: list[tuple[int, int, int]] = []  # a slot, and the slot and offset that it is the sum of
        self._late: list[tuple[int, Callable[[Values], Any]]] = []

        self._places, size = place_scratch(program, results)
        size = size and size + SCRATCH_ALIGNMENT
        self._raw_bytes = size if takes_raw_memory(program) else 0
        scratch = Buffer.new((size // 4,), torch.int32, self._device) if size > self._raw_bytes else None
        # As for an argument, an address has its tensor in the next slot.
        slots = [(self._slot(key=x), self._slot())[0] for x in (*results, scratch)]
        self._allocations = [(slot, allocator(x)) for slot, x in zip(slots, (*results, scratch), strict=True) if x]
        self._results = slice(slots[0] + 1, slots[-1], 2)
        self._allocated = slots[-1]
        self._scratch = self._slot()  # the first aligned address in it
        self._room, self._stream = self._slot(), self._slot()
        self._current_stream = driver.current_stream(self._device) if self.kernels else None
        self._steps = [
            self._launch(step) if isinstance(step, Launch) else self._torch_step(step) for step in program.steps
        ]

    def run(self, values: Values) -> list[Any]:
        """Gives each new result, or None."""
        # Bind.
        values += self._template
        for slot, allocate in self._allocations:
            values[slot + 1] = tensor = allocate(values)
            values[slot] = tensor.data_ptr()
        launcher = None
        if self._current_stream:
            launcher = driver.launcher()
            values[self._room] = launcher.room
            values[self._stream] = stream = self._current_stream()
        raw = self._raw_bytes and torch._C._cuda_cudaCachingAllocator_raw_alloc(self._raw_bytes, stream)
        try:
            if self._places:
                values[self._scratch] = (raw or values[self._allocated]) + SCRATCH_ALIGNMENT - 1 & -SCRATCH_ALIGNMENT
            for slot, base, offset in self._offsets:
                values[slot] = values[base] + offset
            for slot, compute in self._late:
                values[slot] = compute(values)

            # Launch.
            for step in self._steps:
                step(values, launcher)
        finally:
            if raw:
                torch._C._cuda_cudaCachingAllocator_raw_delete(raw)
        return values[self._results]

    def _slot(self, value: Any = None, key: object = None) -> int:
        self._template.append(value)
        self._slots[key] = slot = self._first + len(self._template) - 1
        return slot

    def _computed(self, compute: Callable[[Values], Any], key: object = None) -> int:
        self._late.append((self._slot(key=key), compute))
        return self._late[-1][0]

    def _address(self, x: Buffer) -> int:
        root, offset = x.root, x.offset
        if root in self._places:
            base, offset = self._scratch, offset + self._places[root]
        else:
            base = root if isinstance(root, int) else self._slots[root]
        if isinstance(offset, Late):
            return self._computed(lambda values: values[base] + offset.of(values))
        if offset and (base, offset) not in self._slots:
            self._offsets.append((self._slot(key=(base, offset)), base, offset))
        return self._slots[base, offset] if offset else base

    def _word(self, word: Buffer | Late | TensorMap) -> tuple[str, int]:
        """Its `struct` format, and its slot. `n` is as wide as `q`, and packs twice as fast."""
        if isinstance(word, Buffer):
            return "n", self._address(word)
        if isinstance(word, Late):
            return "n", self._slots[word.of] if word.of in self._slots else self._computed(word.of, word.of)
        address, encode = self._address(word.x), word.encoder()
        return f"{word.BYTES}s", self._computed(lambda values: encode(values[address]))

    def _launch(self, launch: Launch) -> Callable[..., None]:
        function: Function = loader(self._device).functions[launch.build]
        attributes = driver.attributes(launch.cluster, function.is_dependent)
        shape = (*(*launch.grid, 1, 1)[:3], launch.threads, 1, 1, loader(self._device).shared_bytes(launch))
        parts = [("32s", self._slot(struct.pack("7I", *shape))), ("N", self._stream)]  # as in `driver.CONFIG`
        words = (ctypes.addressof(attributes), len(attributes), *launch.words)
        for varies, run in itertools.groupby(words, lambda word: isinstance(word, Buffer | Late | TensorMap)):
            if varies:
                parts += map(self._word, run)  # type: ignore[arg-type]
            else:  # a run of constants is packed once
                packed = b"".join(
                    struct.pack("d", x) if isinstance(x, float) else struct.pack("q", x or 0) for x in run
                )
                parts.append((f"{len(packed)}s", self._slot(packed)))
        formats, slots = zip(*parts, strict=True)
        pack, gather, handle = (
            struct.Struct("".join(formats)).pack_into,
            itemgetter(self._room, self._slot(0), *slots),
            function.handle,
        )

        def step(values: Values, launcher: driver.Launcher) -> None:
            pack(*gather(values))
            result = launcher.launch(launcher.config, handle, launcher.parameters, 0)
            if result[0]:
                try:
                    driver.checked(result)
                except driver.KernelError as error:
                    loader(self._device).blame(launch, error)
                    raise LaunchFailed from error

        return step

    def _torch_step(self, step: TorchStep) -> Callable[..., None]:
        def run(values: Values, launcher: object) -> None:
            with torch.autocast(self._device.type, enabled=False):
                step.function(*[self._real(x, values) for x in step.arguments])

        return run

    def _real(self, x: Any, values: Values) -> Any:
        """`x` with a tensor for each buffer, and a number for each `Late`."""
        if isinstance(x, tuple) and hasattr(x, "_fields"):
            return type(x)(*[self._real(part, values) for part in x])
        if not isinstance(x, Buffer):
            return x.of(values) if isinstance(x, Late) else int(x) if isinstance(x, Varying) else x
        (offset,), root = _resolve([x.offset], values), x.root
        if root in self._places:
            slot = self._allocated
            offset += self._places[root] + values[self._scratch] - values[slot]
        else:
            slot = root if isinstance(root, int) else self._slots[root]
        base = values[slot + 1].view(x.dtype)
        first = base.storage_offset() + offset // x.dtype.itemsize
        return base.as_strided(_resolve(x.shape, values), _resolve(x.strides, values), first)
