"""Notes what one call allocates and launches, for device/replay.py.

A call can be replayed if it ran only tuned kernels, and gave them only its arguments, `rows_of` them and tensors from
`new_tensor`. So no torch operation may read or write such a tensor unless the call is spoilt, or a kernel gets some
other tensor too.
"""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

Words = list[int | float]


class Derived(NamedTuple):
    """Words of a kernel's parameter that are a function of a tensor's address."""

    tensor: Tensor
    encode: Callable[[int], Sequence[int]]


class Buffer(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]  # weak, so that noting a call does not raise its peak memory
    size: int
    beside: list[int]  # the earlier buffers that were still in use when it was made


class Pointer(NamedTuple):
    word: int
    base: int  # the arguments' addresses are numbered first, and then the buffers
    offset: int
    encode: Callable[[int], Sequence[int]] | None


class Launch(NamedTuple):
    submit: Callable[[Words], None]
    words: Words
    pointers: list[Pointer]


class Recording:
    def __init__(self, arguments: dict[int, int]) -> None:
        """`arguments` numbers the addresses of the call's tensors."""
        self.arguments = arguments
        self.buffers: list[Buffer] = []
        self.launches: list[Launch] = []
        self.spoilt = False
        self._cuts: dict[Tensor, tuple[int, int]] = {}  # by identity, as one address may lie in several arguments

    def add_buffer(self, tensor: Tensor) -> None:
        beside = [number for number, buffer in enumerate(self.buffers) if buffer.storage() is not None]
        self.buffers.append(Buffer(weakref.ref(tensor.untyped_storage()), tensor.nbytes, beside))

    def buffer_of(self, tensor: Tensor) -> int | None:
        storage = tensor.untyped_storage()
        return next((number for number, buffer in enumerate(self.buffers) if buffer.storage() is storage), None)

    def add_cut(self, cut: Tensor, whole: Tensor) -> None:
        if self.buffer_of(whole) is None and (place := self._place_of(whole)):
            self._cuts[cut] = place[0], place[1] + cut.data_ptr() - whole.data_ptr()

    def _place_of(self, tensor: Tensor) -> tuple[int, int] | None:
        """Its base and offset, as in `Pointer`."""
        if (buffer := self.buffer_of(tensor)) is not None:
            return len(self.arguments) + buffer, int(tensor.storage_offset()) * tensor.element_size()
        number = self.arguments.get(tensor.data_ptr())
        return self._cuts.get(tensor, None if number is None else (number, 0))

    def add_launch(self, submit: Callable[[Words], None], words: Words, sources: dict[int, Tensor | Derived]) -> None:
        """`sources` says which of the `words` come from tensors."""
        pointers = []
        for word, source in sources.items():
            tensor, encode = source if isinstance(source, Derived) else (source, None)
            if place := self._place_of(tensor):
                pointers.append(Pointer(word, *place, encode))
            else:
                self.spoilt = True
        self.launches.append(Launch(submit, words, pointers))


CURRENT: ContextVar[Recording | None] = ContextVar("recording", default=None)


def spoil() -> None:
    """Says that the current call does something that a replay would leave out."""
    if recording := CURRENT.get():
        recording.spoilt = True


def new_tensor(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An unwritten result or scratch tensor."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if not torch.compiler.is_compiling() and (recording := CURRENT.get()):
        recording.add_buffer(tensor)
    return tensor


def rows_of(tensor: Tensor, part: slice) -> Tensor:
    """`tensor[part]`, which a replay can find even if `tensor` is an argument."""
    cut = tensor[part]
    if not torch.compiler.is_compiling() and (recording := CURRENT.get()):
        recording.add_cut(cut, tensor)
    return cut
