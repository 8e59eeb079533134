"""What a cache remembers of the model that filled it, so that its file can be refused by another."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysift.arguments import listed

_SAMPLED_WEIGHTS, _SAMPLE_SIZE = 32, 8


class Origin(NamedTuple):
    config: dict[str, Any]
    samples: dict[str, Tensor]  # a few values of a few weights. They stay on the device, so that no call waits.


def origin_of(decoder: Any) -> Origin:
    # Quantised and offloaded weights have no values to read.
    weights = [
        (name, weight)
        for name, weight in decoder.named_parameters()
        if type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.is_contiguous()
        if not weight.is_meta
    ]
    samples = {}
    for name, weight in weights[:: len(weights) // _SAMPLED_WEIGHTS + 1 | 1]:  # an odd step meets more kinds of weight
        values = weight.detach().view(-1)[:: weight.numel() // _SAMPLE_SIZE + 1]
        samples[name] = values.to(torch.float32, copy=True)
    return Origin(decoder.config.to_dict() | {"dtype": listed([decoder.dtype])}, samples)
