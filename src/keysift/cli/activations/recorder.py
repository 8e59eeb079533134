"""Runs a transformers model, and keeps what some of its layers pass to attention."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from keysift.cli.activations.file import Layer, problem
from keysift.cli.terminal import CommandError

_IMPLEMENTATION = "keysift_capture"
_SPREAD = 3


class _Finished(Exception):
    """The layers after the last chosen one need not run."""


def choose_layers(model: Any, choice: str | None) -> list[int]:
    """`choice` is `all`, or numbers with commas between. By default a few are spread over the depth."""
    config = model.config.get_text_config()
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * count
    # Failing those, a model's own sparse layers also hold keys for the whole context.
    others = [number for number, kind in enumerate(kinds) if kind != "linear_attention"] or list(range(count))
    full = [number for number, kind in enumerate(kinds) if kind == "full_attention"] or others
    if choice is None:
        return sorted({full[len(full) * (2 * part + 1) // (2 * _SPREAD)] for part in range(_SPREAD)})
    if choice == "all":
        return full
    words = [word.strip() for word in choice.split(",")]
    if not all(word.isdecimal() and int(word) < count for word in words):
        raise CommandError(f"--layers is {choice!r}; it must be 'all', or numbers from 0 to {count - 1} with commas")
    return sorted(set(map(int, words)))


def _layer(number: int, tokens: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Layer:
    window = options.get("sliding_window")
    if window is not None and window < tokens:
        raise CommandError(f"layer {number} sees only its last {window} tokens; choose layers with full attention")
    for option, name in (("softcap", "a soft cap"), ("s_aux", "attention sinks")):
        if options.get(option) is not None:
            raise CommandError(f"layer {number} has {name}, which a capture cannot describe")
    dtype = torch.bfloat16 if k.dtype == torch.bfloat16 else torch.float16
    q, k, v = (x[0].transpose(0, 1).to("cpu", dtype, copy=True) for x in (q, k, v))
    layer = Layer(q, k, v, torch.tensor(options.get("scaling") or q.shape[2] ** -0.5))
    if reason := problem(layer):
        raise CommandError(f"layer {number} {reason}")
    return layer


def record(
    model: Any, ids: list[int], numbers: list[int], queries: int, advance: Callable[[], None]
) -> dict[int, Layer]:
    """The chosen layers' activations for one sequence. `advance` is called for each layer that runs."""
    layers: dict[int, Layer] = {}

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
        number = getattr(module, "layer_idx", None)
        if number in numbers:
            layers[number] = _layer(number, len(ids), q[:, :, -queries:], k, v, options)
            if len(layers) == len(numbers):
                raise _Finished
        if q.shape[2] > 1:
            advance()
        return AttentionInterface()["sdpa"](module, q, k, v, *args, **options)

    AttentionInterface.register(_IMPLEMENTATION, attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_IMPLEMENTATION)
    for part in (ids[:1], ids):  # one token is enough to find a layer that must be refused
        layers.clear()
        with torch.no_grad(), contextlib.suppress(_Finished):
            model.base_model(input_ids=torch.tensor([part], device=model.device), use_cache=False)
        if missing := sorted(set(numbers) - set(layers)):
            raise CommandError(f"layer {missing[0]} of this model does not use transformers' attention interface")
    return layers
