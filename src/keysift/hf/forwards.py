"""Replaces the `forward` of one module, and puts it back."""

from collections.abc import Callable
from typing import Any

from torch import nn

# Accelerate's hook, which moves a module's inputs to its device, takes over `forward` and calls this attribute.
_UNDER_HOOK = "_old_forward"


class _Replacement:
    def __init__(self, function: Callable[..., Any], stock: Callable[..., Any]) -> None:
        self.function = function
        self.stock = stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.stock, *args, **kwargs)


def replace_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    """`function` is called with the stock `forward`, and then with the call's arguments."""
    name = _UNDER_HOOK if hasattr(module, "_hf_hook") and hasattr(module, _UNDER_HOOK) else "forward"
    setattr(module, name, _Replacement(function, getattr(module, name)))


def restore_forward(module: nn.Module) -> None:
    for name in ("forward", _UNDER_HOOK):
        replacement = vars(module).get(name)
        if isinstance(replacement, _Replacement):
            delattr(module, name)
            if getattr(module, name, None) != replacement.stock:
                setattr(module, name, replacement.stock)
