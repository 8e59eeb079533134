"""Makes reads of unwritten memory, and writes outside an output, visible."""

import math

import torch

from keysift.runtime import prepared


def poison(tensor):
    """Fills with NaN or, for integers, the largest value."""
    if tensor.dtype != torch.bool:
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)
    return tensor


def poison_allocations(monkeypatch):
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")):
        allocate = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, _new=allocate, **kwargs: poison(_new(*args, **kwargs)))
    monkeypatch.setattr(prepared, "takes_raw_memory", lambda program: False)
    empty_strided = prepared.empty_strided
    monkeypatch.setattr(prepared, "empty_strided", lambda device: lambda *form: poison(empty_strided(device)(*form)))


def placed(into_line, shape, dtype, device):
    """A poisoned tensor with a storage of its own, which starts `into_line` bytes after a multiple of 512."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * dtype.itemsize
    room = torch.zeros(size + 1024, dtype=torch.uint8, device=device)
    part = room[-room.data_ptr() % 512 + into_line :][:size]
    return poison(torch.from_dlpack(part).view(dtype).view(shape))


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_same_bits(actual, expected):
    """For two tensors, or two tuples of them."""
    if isinstance(actual, torch.Tensor):
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(bits(actual), bits(expected), rtol=0, atol=0)
    else:
        for a, b in zip(actual, expected, strict=True):
            assert_same_bits(a, b)


class Guarded:
    """A poisoned `tensor` with guard words before it, after it and, `gap` of them, after each of its last axes."""

    MARGIN = 256
    WORD = 90

    def __init__(self, shape, dtype, device, gap=0):
        self._shape, self._gap = tuple(shape), gap
        size = math.prod(shape[:-1]) * (shape[-1] + gap)
        self._buffer = torch.full((size + 2 * self.MARGIN,), self.WORD, dtype=dtype, device=device)
        self.tensor = poison(self._inside(self._buffer))

    def _inside(self, buffer):
        *outer, last = self._shape
        return buffer[self.MARGIN : -self.MARGIN].view(*outer, last + self._gap)[..., :last]

    def assert_intact(self):
        changed = self._buffer != self.WORD
        self._inside(changed).fill_(False)
        assert not changed.any(), f"written outside the output, at {(changed.nonzero()[:8, 0] - self.MARGIN).tolist()}"
