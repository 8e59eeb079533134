"""All that differs between the releases of transformers."""

import functools
import importlib.util
import inspect
from collections import defaultdict
from typing import Any

from torch import Tensor

_OLDEST = (5, 17)
_FIRST_UNSUPPORTED = (6, 0)

# Later releases call `past_key_values` `cache`.
_CACHE_NAMES = ("past_key_values", "cache")
_SETTINGS = (
    "num_hidden_layers",
    "_experts_implementation_internal",
    "output_hidden_states",
    "output_router_logits",
)


def expect_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("keysift.hf needs transformers; install it with: pip install 'keysift[hf]'")
    import transformers

    version = transformers.__version__
    if not _OLDEST <= tuple(int(part) for part in version.split(".")[:2]) < _FIRST_UNSUPPORTED:
        raise ImportError(f"transformers is {version}; keysift.hf needs 5.17 or a later 5.x")


@functools.cache
def argument_names(forward: Any) -> tuple[list[str], str | None]:
    """The parameters of a decoder class's `forward` in order, and the one that takes the cache."""
    names = list(inspect.signature(forward).parameters)[1:]
    return names, next((name for name in names if name in _CACHE_NAMES), None)


def pop_cache(arguments: dict[str, Any]) -> Any:
    """Takes the cache out of a call's arguments or an output's fields."""
    found = [arguments.pop(name, None) for name in _CACHE_NAMES]
    return next((cache for cache in found if cache is not None), None)


def masks_by_layer_type(linear_attention: Tensor | None, sparse: Any) -> dict[str, Any]:
    """Masks that a decoder takes as already made. The name of a sparse layer's type varies, so any name gives it."""
    return defaultdict(lambda: sparse, linear_attention=linear_attention)


def forget_positions(cache: Any) -> None:
    """Qwen in 5.17 keeps all position ids on the cache, and would hand each layer the RoPE of the whole context."""
    vars(cache).pop("position_ids", None)


def settings(config: Any) -> tuple[Any, ...]:
    """The parts of a config that transformers itself changes between calls, or that choose a call's outputs."""
    own = vars(config)
    return tuple(str(own.get(name)) for name in _SETTINGS)
