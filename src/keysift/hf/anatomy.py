"""Finds a model's decoder and its attention modules."""

import functools
import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from keysift.hf import versions


@functools.cache
def _calls_interface(kind: Any) -> bool:
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)]
    return any("ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names for each in forwards if inspect.isfunction(each))


def attention_modules(module: Any) -> list[Any]:
    return [part for part in module.modules() if _calls_interface(part.__class__)]


def transformers_models(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, PreTrainedModel)]


def find_decoder(model: Any) -> Any:
    """The innermost model that takes a cache and has attention."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a loaded transformers model")
    name, models = type(model).__name__, transformers_models(model)
    cached = [part for part in models if versions.argument_names(type(part).forward)[1] and attention_modules(part)]
    found = [part for part in cached if not any(inner in cached for inner in transformers_models(part)[1:])]
    if not found:
        raise NotImplementedError(
            f"model is a {name}, which has no decoder that takes a cache and attends through transformers' attention "
            "interface"
        )
    if len(found) > 1:
        raise NotImplementedError(f"model is a {name}, which has {len(found)} decoders; patch one at a time")
    if any(part.config.is_encoder_decoder for part in models):
        raise NotImplementedError(f"model is a {name}, whose decoder attends to an encoder; keysift does not")
    if (getattr(model, "_tp_size", None) or 1) > 1:
        raise NotImplementedError(
            "model is tensor-parallel; keysift patches models whose layers each lie on one device"
        )
    return found[0]


def mask_makers(model: nn.Module, decoder: nn.Module) -> list[nn.Module]:
    """The models around the decoder that have other inputs too, such as images, and so may make its masks."""
    around = [part for part in transformers_models(model) if decoder in transformers_models(part)[1:]]
    return [part for part in around if part.config is not decoder.config]


def output_layer(model: nn.Module) -> nn.Module | None:
    layer = transformers_models(model)[0].get_output_embeddings()
    return layer if isinstance(layer, nn.Module) else None
