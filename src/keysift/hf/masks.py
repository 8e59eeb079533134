"""What a patched model makes in the place of a mask: a description of it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import Tensor
from transformers import masking_utils

from keysift.hf.step import RUNNING, Step

_SLIDING = masking_utils.sliding_window_causal_mask_function(1)


class _MaskWasRead(NotImplementedError, AttributeError):
    """Code that only asks whether the attribute exists is told that it does not."""

    def __init__(self) -> None:
        super().__init__("the model computes with its attention mask, which a model that keysift patched never builds")


class Mask:
    """Causal attention over the last `window` columns or over all, unless `is_causal` is false.

    Args:
        padding: the `[batch, tokens]` mask that it was made from.

    Attributes:
        step: the one that trains, if any. Checkpointing keeps a layer's arguments, so this is there when it runs again.
    """

    def __init__(self, is_causal: bool, window: int | None, padding: Tensor | None) -> None:
        self.is_causal, self.window, self.padding = is_causal, window, padding
        self.step = step if (step := RUNNING.get()) is not None and step.trains else None

    def _refuse(self, *args: Any) -> NoReturn:
        raise _MaskWasRead

    __getattr__ = __getitem__ = __invert__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise _MaskWasRead


def _structure(function: Callable[..., Any]) -> Any:
    """Its code, and that of the mask functions which it combines."""
    parts = inspect.getclosurevars(function).nonlocals.get("mask_functions", ())
    return function.__code__, *map(_structure, parts)


_SLIDING_STRUCTURE = _structure(_SLIDING)


def describe_mask(
    *, mask_function: Callable[..., Any], attention_mask: Tensor | None = None, local_size: int | None = None, **_: Any
) -> Mask:
    """For transformers' `AttentionMaskInterface`. A mask that no layer uses is not an error, so this never raises."""
    if mask_function is masking_utils.causal_mask_function:
        return Mask(True, None, attention_mask)
    is_sliding = local_size is not None and _structure(mask_function) == _SLIDING_STRUCTURE
    return Mask(is_sliding, local_size, attention_mask)


def training_step(arguments: Iterable[Any]) -> Step | None:
    """The one that a mask among a module's arguments was made in. Some take a dict of masks."""
    for argument in arguments:
        for x in argument.values() if isinstance(argument, dict) else (argument,):
            if isinstance(x, Mask):
                return x.step
    return None


def padding_of(mask: Any) -> Any:
    """A model around the decoder may have made the masks already. This undoes that."""
    made = [x for x in (mask.values() if isinstance(mask, dict) else [mask]) if isinstance(x, Mask)]
    if not all(x.is_causal for x in made):
        raise NotImplementedError("a model that keysift patched does not support a mask that is not causal or sliding")
    return made[0].padding if made else mask
