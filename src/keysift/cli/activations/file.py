"""The capture file: some layers' queries, keys and values, in safetensors."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from keysift.cli.files import replacing
from keysift.cli.terminal import CommandError

FORMAT, VERSION = "keysift-capture", "1"


class Layer(NamedTuple):
    q: Tensor  # [queries, heads, dim]: those of the last tokens, after RoPE
    k: Tensor  # [tokens, KV heads, dim], after RoPE
    v: Tensor  # [tokens, KV heads, dim of v]
    scale: Tensor  # a scalar that multiplies q . k


class Capture(NamedTuple):
    model: str
    layers: dict[int, Layer]


def save(path: Path, capture: Capture) -> None:
    tensors = {
        f"layers.{number}.{name}": tensor.contiguous()
        for number, layer in capture.layers.items()
        for name, tensor in layer._asdict().items()
    }
    with replacing(path) as draft:
        save_file(tensors, draft, {"format": FORMAT, "version": VERSION, "model": capture.model})


def problem(layer: Layer) -> str | None:
    """What keeps a layer from being evaluated."""
    q, k, v, scale = layer
    shaped = q.ndim == k.ndim == v.ndim == 3 and scale.ndim == 0 and all(tensor.numel() for tensor in layer)
    if (
        not shaped
        or len(q) > len(k)
        or q.shape[1] % k.shape[1]
        or q.shape[2] != k.shape[2]
        or k.shape[:2] != v.shape[:2]
    ):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in layer._asdict().items())
        return f"has shapes that do not fit together: {shapes}"
    for name, tensor in layer._asdict().items():
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"has {name} of {tensor.dtype}; it must be float32, float16 or bfloat16"
        if not tensor.isfinite().all():
            return f"has values in {name} that are not finite in {tensor.dtype}"
    return None if 0 < float(scale) < math.inf else f"has a scale of {float(scale)}; it must be positive"


def load(path: Path) -> Capture:
    if not path.is_file():
        raise CommandError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise CommandError(f"{path} is a safetensors file, but not one that keysift capture wrote")
            if (version := metadata.get("version")) != VERSION:
                raise CommandError(f"{path} has format version {version}; this keysift reads version {VERSION}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CommandError(f"{path} is cut off, or is not a safetensors file: {error}") from None

    layers = {}
    for number in sorted({int(found[1]) for name in tensors if (found := re.match(r"layers\.(\d+)\.", name))}):
        try:
            layers[number] = Layer(*(tensors[f"layers.{number}.{name}"] for name in Layer._fields))
        except KeyError as error:
            raise CommandError(f"{path} lacks the tensor {error.args[0]}") from None
        if reason := problem(layers[number]):
            raise CommandError(f"layer {number} of {path} {reason}")
    if not layers:
        raise CommandError(f"{path} holds no layers")
    return Capture(metadata.get("model", "an unnamed model"), layers)
