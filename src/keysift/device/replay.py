"""Repeats the launches of an earlier call that differed only in addresses, which saves checking and planning again."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from keysift.device.backend import SWITCH
from keysift.device.layout import ceil_div
from keysift.recording import CURRENT, Recording
from keysift.rows import Rows
from keysift.store import KVCache, Store

P = ParamSpec("P")
R = TypeVar("R")

_MOST_LAUNCHES = 8192  # in all recordings
_VECTOR_BYTES = 16  # no plan depends on any wider alignment of an argument
_BUFFER_ALIGNMENT = 512  # a plan may count on the alignment that its scratch had


class _Replay:
    """A recording whose scratch tensors lie in one allocation."""

    def __init__(self, recording: Recording, returned: Tensor | tuple[Tensor, ...]) -> None:
        self._is_tuple = isinstance(returned, tuple)
        results = returned if isinstance(returned, tuple) else (returned,)
        buffers = [recording.buffer_of(x) for x in results]  # None for the caller's `out`
        self._device = results[0].device
        self._gpu = self._device.index if results[0].is_cuda else None
        self._results = [
            None if buffer is None else (x.shape, x.stride(), x.dtype)
            for x, buffer in zip(results, buffers, strict=True)
        ]

        # Bases are the arguments, then the results, and last the scratch.
        first = len(recording.arguments)
        places, ends = [(number, 0) for number in range(first)], [0] * len(recording.buffers)
        for number, buffer in enumerate(recording.buffers):
            if number in buffers:
                places.append((first + buffers.index(number), 0))
            else:
                start = ceil_div(max([ends[other] for other in buffer.beside], default=0), _BUFFER_ALIGNMENT)
                places.append((first + len(results), start * _BUFFER_ALIGNMENT))
                ends[number] = start * _BUFFER_ALIGNMENT + buffer.size
        self._scratch_bytes = max(ends) + _BUFFER_ALIGNMENT if any(ends) else 0
        self._launches = [
            (
                submit,
                words,
                [(word, places[base][0], places[base][1] + offset, f) for word, base, offset, f in pointers],
            )
            for submit, words, pointers in recording.launches
        ]

    def is_on_current_device(self) -> bool:
        return self._gpu is None or self._gpu == torch.cuda.current_device()

    def __call__(self, bases: list[int], out: Any) -> Any:
        results = []
        for form in self._results:
            result = out if form is None else torch.empty_strided(form[0], form[1], dtype=form[2], device=self._device)
            results.append(result)
            bases.append(result.data_ptr())
        scratch = (
            torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device) if self._scratch_bytes else None
        )
        bases.append(0 if scratch is None else ceil_div(scratch.data_ptr(), _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT)
        for submit, recorded, pointers in self._launches:
            words = recorded.copy()
            for word, base, offset, encode in pointers:
                if encode is None:
                    words[word] = bases[base] + offset
                else:
                    encoded = encode(bases[base] + offset)
                    words[word : word + len(encoded)] = encoded
            submit(words)
        return tuple(results) if self._is_tuple else results[0]


def _describe(values: Iterable[Any], facts: list[object], addresses: dict[int, int]) -> bool:
    """Lists all that checks and plans can learn from `values`, and numbers their addresses. False if one is unusual."""
    for x in values:
        kind = type(x)
        if x is None:
            facts.append(None)
        elif kind is Tensor or kind is torch.nn.Parameter:
            address = x.data_ptr()
            number = addresses.setdefault(address, len(addresses))  # tensors that share an address must do so again
            needs_grad = x.requires_grad and torch.is_grad_enabled()
            facts.append((x.shape, x.stride(), x.dtype, x.device, needs_grad, address % _VECTOR_BYTES, number))
        elif kind is int or kind is bool or kind is float:
            facts.append((kind, x))
        else:
            parts = x._tokens[:2] if kind is Store else vars(x).values() if kind is Rows or kind is KVCache else None
            facts.append(kind)
            if parts is None or not _describe(parts, facts, addresses):
                return False
    return True


class _Replays(dict[tuple[object, ...], _Replay | None]):
    """None stands for a call that cannot be replayed."""

    _launches = 0

    def add(self, key: tuple[object, ...], recording: Recording, returned: Any) -> None:
        launches = max(len(recording.launches), 1)
        replay = None if recording.spoilt or launches > _MOST_LAUNCHES else _Replay(recording, returned)
        size = launches if replay else 1
        if self._launches + size > _MOST_LAUNCHES:
            self.clear()
        self[key] = replay
        self._launches += size

    def clear(self) -> None:
        super().clear()
        self._launches = 0


REPLAYS = _Replays()


def replayed(operation: Callable[P, R]) -> Callable[P, R]:
    """For an operation that returns new tensors, or its keyword `out` in the place of one."""

    @functools.wraps(operation)
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
            return operation(*args, **keywords)
        facts: list[object] = [operation, os.environ.get(SWITCH), *keywords]
        addresses: dict[int, int] = {}
        if not _describe((*args, *keywords.values()), facts, addresses):
            return operation(*args, **keywords)
        key = tuple(facts)
        replay = REPLAYS.get(key)
        if replay and replay.is_on_current_device():
            return replay([*addresses], keywords.get("out"))
        if key in REPLAYS:
            return operation(*args, **keywords)

        recording = Recording(addresses)
        token = CURRENT.set(recording)
        try:
            returned: Any = operation(*args, **keywords)
        finally:
            CURRENT.reset(token)
        REPLAYS.add(key, recording, returned)
        return returned

    return call
