"""A CUDA graph's stand-in on the CPU: it records a step's operators once, and replays them on the same tensors.

As on a GPU, a capture has no effect and fails if it reads a tensor on the host, no Python of the model runs in a
replay, and each replay overwrites the results of the last.
"""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from keysift.hf import capture, gqa

_TOLIST = torch.Tensor.tolist


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _refuse(*args):
    raise RuntimeError("operation not permitted when stream is capturing")


@contextlib.contextmanager
def _tolist(function):
    """It reads a CPU tensor through no operator."""
    before, torch.Tensor.tolist = torch.Tensor.tolist, function
    try:
        yield
    finally:
        torch.Tensor.tolist = before


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in function.tags or function is torch.ops.aten.nonzero.default:
            _refuse()
        kwargs, parameters = kwargs or {}, function._schema.arguments
        given = dict(zip([each.name for each in parameters], args, strict=False), **kwargs)
        written = _tensors([given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write])
        self.overwritten += [(x.detach(), x.clone()) for x in written]
        # A graph holds addresses and sizes, and does not see a later change to a tensor's own.
        frozen = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        with _tolist(_TOLIST):  # keysift's own operators use it on the CPU
            result = function(*args, **kwargs)
        inputs = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))}
        new = [None if x.untyped_storage().data_ptr() in inputs else x.detach() for x in _tensors(result)]
        if written or any(x is not None for x in new):
            self.calls.append((function, *frozen, new))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)
        for *_, new in self.calls:
            for x in new:
                if x is not None and x.is_floating_point():
                    x.fill_(torch.nan)

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for function, args, kwargs, new in self.calls:
                for target, result in zip(new, _tensors(function(*args, **kwargs)), strict=True):
                    if target is not None:
                        target.copy_(result)


class TapedRecorder:
    def __init__(self):
        self.lock = threading.RLock()

    def capture(self, function):
        tape = _Tape()
        try:
            with _tolist(_refuse), tape:
                return tape.replay, function()
        finally:
            tape.undo()


class Counts:
    """Of the captures and replays on any device. The CPU gets the stand-in."""

    def __init__(self, monkeypatch):
        self.captures = self.replays = 0
        taped, on_gpu = TapedRecorder(), capture.recorder
        monkeypatch.setattr(capture, "recorder", lambda device: taped if device.type == "cpu" else on_gpu(device))
        monkeypatch.setattr(gqa, "_decodes_by_pages", lambda *args: False)  # the CPU takes the GPU's path
        for kind in (TapedRecorder, capture.Recorder):
            monkeypatch.setattr(kind, "capture", self._counted(kind.capture))

    def _counted(self, original):
        def capture(recorder, function):
            replay, result = original(recorder, function)
            self.captures += 1

            def counted_replay():
                self.replays += 1
                replay()

            return counted_replay, result

        return capture
