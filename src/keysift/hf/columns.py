"""Cuts a decoder's call by its columns, and joins the outputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_BY_COLUMN = ("input_ids", "inputs_embeds", "ple_input_ids", "position_ids")
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")  # which models hand down, and no layer reads


def real_tokens(call: dict[str, Any], mask: Tensor | None, past: int) -> np.ndarray:
    """Which of all columns, past and new, are not padding. It is on the host, where pages are allocated."""
    inputs = [call[name] for name in ("input_ids", "inputs_embeds") if call.get(name) is not None]
    if len(inputs) != 1 or inputs[0].ndim < 2 or not inputs[0].numel():
        raise ValueError("exactly one of input_ids and inputs_embeds must be given, as [batch, tokens] and not empty")
    shape = (inputs[0].shape[0], past + inputs[0].shape[1])
    if mask is None:
        return np.ones(shape, bool)
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; with the cache's tokens it must be {list(shape)}"
        )
    return mask.to(torch.bool, copy=True).cpu().numpy()


def other_tensor(call: dict[str, Any]) -> str | None:
    """An argument that `cut_call` leaves whole, though it may have a part for each column."""
    others = [name for name in call if name not in (*_BY_COLUMN, *_FOR_THE_LOSS)]
    return next((name for name in others for x in tree_leaves(call[name]) if isinstance(x, Tensor)), None)


def cut_call(call: dict[str, Any], part: slice, row: int | None = None) -> dict[str, Any]:
    cut = dict(call)
    for name in _BY_COLUMN:
        if call.get(name) is not None:
            x = call[name][..., part] if name == "position_ids" else call[name][:, part]
            axis = x.ndim - 2 if name == "position_ids" else 0
            cut[name] = x if row is None or axis < 0 or x.shape[axis] == 1 else x.narrow(axis, row, 1)
    return cut


def joined(parts: list[Any], batch: int) -> Any:
    """One field of the output, from that of each step."""
    if isinstance(parts[0], tuple):
        return tuple(joined(list(layer), batch) for layer in zip(*parts, strict=True))
    if not isinstance(parts[0], Tensor) or len(parts) == 1:
        return parts[0]
    if parts[0].ndim == 2:  # router logits, with batch and columns on one axis
        return torch.cat([part.unflatten(0, (batch, -1)) for part in parts], 1).flatten(0, 1)
    return torch.cat(parts, 1)


def in_rows(x: Any, batch: int) -> Any:
    """A field of the output, from one row that has the columns of all."""
    if isinstance(x, tuple):
        return tuple(in_rows(part, batch) for part in x)
    return x[0].unflatten(0, (batch, -1)) if isinstance(x, Tensor) and x.ndim > 2 else x
