"""Finds what would keep a decode step out of a graph, or make its replay wrong."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_COPIES = (_aten._to_copy, _aten.copy_)


def _needs_host(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    packet = function.overloadpacket
    if packet in _INDEXING:
        is_fill = packet is not _aten.index and args[2].numel() == 1
        indices, device = [x for x in args[1] if x is not None], args[0].device
        return any((x.dtype == torch.bool and not is_fill) or x.device != device for x in indices)
    if packet in _COPIES:
        return len({x.device for x in tree_leaves((args, result)) if isinstance(x, Tensor)}) > 1
    if packet is _aten.lift_fresh:  # `torch.tensor` has copied it from the host
        return not result.is_cpu
    if packet is _aten.repeat_interleave and kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in function.tags or torch.Tag.dynamic_output_shape in function.tags


class HostWatch(TorchDispatchMode):
    """Notes the first operator that waits for the device, or copies to or from the host."""

    found: str | None = None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self.found is None and _needs_host(function, args, kwargs or {}, result):
            self.found = f"its layers call {function.overloadpacket}, which needs the host in the middle of a step"
        return result


def _is_foreign(hook: Callable[..., Any]) -> bool:
    """transformers' own only collect the outputs that a call asks for."""
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"


class Weights:
    """A decoder's modules as they are now. A graph holds their addresses, and calls none of their hooks."""

    def __init__(self, decoder: nn.Module) -> None:
        self._modules = list(decoder.modules())
        self._children = [each._modules for each in self._modules if each._modules]
        self._tensors = [x for each in self._modules for x in (each._parameters, each._buffers) if x]
        self._hooks = [x for each in self._modules[1:] for x in (each._forward_hooks, each._forward_pre_hooks)]
        self._hooks += [module_hooks._global_forward_hooks, module_hooks._global_forward_pre_hooks]
        self._fingerprint = self._take_fingerprint()
        self.have_gone: list[Any] = []  # not empty once the memory of a weight is freed, when no replay is safe
        storages = [x.untyped_storage() for named in self._tensors for x in named.values() if x is not None]
        self._watches = [weakref.ref(storage, self.have_gone.append) for storage in storages]

    def _take_fingerprint(self) -> list[Any]:
        return [
            [x.data_ptr() for named in self._tensors for x in named.values() if x is not None],
            [child for named in self._children for child in named.values()],
            [hook for hooks in filter(None, self._hooks) for hook in hooks.values() if _is_foreign(hook)],
        ]

    def have_changed(self) -> bool:
        return self._take_fingerprint() != self._fingerprint

    def obstacle(self, device: torch.device) -> str | None:
        if any(x is not None and x.device != device for each in self._modules for x in each._parameters.values()):
            return f"its weights are not all on {device}"
        if self._fingerprint[2]:
            return "its layers have forward hooks, which a graph would not call"
        return None

    def attributes(self) -> list[Any]:
        """Differs after a step if a module kept a new tensor, which the next replay would not read."""
        named = [x for each in self._modules for x in (vars(each), each._buffers)]
        return [id(x) for values in named for x in values.values() if isinstance(x, Tensor)]


def slots(owners: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each container and key under which these objects hold a tensor or a number, directly or in a dict or list."""

    def within(container: Any) -> Iterator[tuple[Any, Any]]:
        for key, x in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(x, dict | list):
                yield from within(x)
            elif isinstance(x, Tensor | int | float):
                yield container, key

    for owner in owners:
        yield from within(vars(owner))
