"""Replaces methods of single modules, and puts them back."""

from collections.abc import Callable
from typing import Any

from torch import nn

# Accelerate's hook, which moves a module's inputs to its device, takes over `forward` and calls this attribute.
_UNDER_HOOK = "_old_forward"
_NAMES = ("forward", _UNDER_HOOK, "extra_repr")


class _Replacement:
    def __init__(self, function: Callable[..., Any], stock: Callable[..., Any]) -> None:
        self.function = function
        self.__wrapped__ = stock  # under this name, `inspect.signature` follows it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.__wrapped__, *args, **kwargs)


def replace(module: nn.Module, function: Callable[..., Any], name: str = "forward") -> None:
    """`function` is called with the stock method, and then with the call's arguments."""
    if name == "forward" and hasattr(module, "_hf_hook") and hasattr(module, _UNDER_HOOK):
        name = _UNDER_HOOK
    setattr(module, name, _Replacement(function, getattr(module, name)))


def replacements(module: nn.Module) -> list[Callable[..., Any]]:
    return [found.function for name in _NAMES if isinstance(found := vars(module).get(name), _Replacement)]


def restore(module: nn.Module) -> None:
    for name in _NAMES:
        replacement = vars(module).get(name)
        if isinstance(replacement, _Replacement):
            delattr(module, name)
            if getattr(module, name, None) != replacement.__wrapped__:
                setattr(module, name, replacement.__wrapped__)
