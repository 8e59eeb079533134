"""The forward of a patched decoder: it checks the call, then runs the stock forward in steps, with no mask."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache

from keysift.hf import versions
from keysift.hf.families import Family
from keysift.hf.history import History, adopted, history_of
from keysift.hf.options import Options
from keysift.hf.step import Step

# A long input runs in steps of this many rows, which bounds every activation.
STEP_ROWS = 8192


def _expect_supported(decoder: Any, call: dict[str, Any], has_cache: bool) -> None:
    config, mask, positions = decoder.config, call.get("attention_mask"), call.get("position_ids")
    # With no mask and no cache, transformers takes a jump in the positions for the start of another sequence.
    may_be_packed = mask is None and not has_cache
    is_packed = may_be_packed and positions is not None and positions.ndim == 2 and (positions.diff() != 1).any()
    unsupported = {
        "output_attentions": call.get("output_attentions", config.output_attentions),
        "attention that is not causal": call.get("is_causal", getattr(config, "is_causal", None)) is False,
        "training; call model.eval()": decoder.training
        and (config.attention_dropout or decoder.gradient_checkpointing),
        "an attention_mask that is not [batch, tokens]": mask is not None and getattr(mask, "ndim", None) != 2,
        "packed sequences or continuous batching": is_packed or call.get("cu_seq_lens_q") is not None,
    }
    for what, is_asked in unsupported.items():
        if is_asked:
            raise NotImplementedError(f"a model that keysift patched does not support {what}")


def _real_tokens(call: dict[str, Any], past: int) -> Tensor:
    """Which of all columns, past and new, are not padding. It is on the host, where pages are allocated."""
    inputs = [call[name] for name in ("input_ids", "inputs_embeds") if call.get(name) is not None]
    if len(inputs) != 1 or inputs[0].ndim < 2 or not inputs[0].numel():
        raise ValueError("exactly one of input_ids and inputs_embeds must be given, as [batch, tokens] and not empty")
    shape, mask = (inputs[0].shape[0], past + inputs[0].shape[1]), call.get("attention_mask")
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; with the cache's tokens it must be {list(shape)}"
        )
    return (mask != 0).cpu()


def _step_columns(config: Any, batch: int, columns: int) -> int:
    rope_type = (config.rope_parameters or {}).get("rope_type", "default")
    # These kinds of RoPE depend on the largest position in the call.
    return columns if "dynamic" in rope_type or rope_type == "longrope" else max(STEP_ROWS // batch, 1)


def _steps(history: History, options: Options, config: Any, real: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Sets up each step in turn, and gives its columns of the input and which of those tokens are real."""
    past, (page_table, ends) = history.columns, history.reserve(real)
    batch, columns = ends.shape
    width = _step_columns(config, batch, columns)
    for first in range(0, columns, width):
        part, seen = slice(first, first + width), real[:, : past + first + width]
        history.step = Step(history.pages, history.pooled_size, options, page_table, seen, ends[:, part], columns == 1)
        yield part, seen[:, past + first :]
        history.real = seen


def _cut(call: dict[str, Any], part: slice) -> dict[str, Any]:
    cut = dict(call)
    for name in ("input_ids", "inputs_embeds", "ple_input_ids", "position_ids"):
        if call.get(name) is not None:
            cut[name] = call[name][..., part] if name == "position_ids" else call[name][:, part]
    return cut


def _joined(parts: list[Any], batch: int) -> Any:
    """One field of the output, from that of each step."""
    if isinstance(parts[0], tuple):
        return tuple(_joined(list(layer), batch) for layer in zip(*parts, strict=True))
    if not isinstance(parts[0], Tensor) or len(parts) == 1:
        return parts[0]
    if parts[0].ndim == 2:  # router logits, with batch and columns on one axis
        return torch.cat([part.unflatten(0, (batch, -1)) for part in parts], 1).flatten(0, 1)
    return torch.cat(parts, 1)


def _refuse_backward(gradient: Tensor) -> NoReturn:
    raise NotImplementedError("a model that keysift patched has no backward; call keysift.hf.unpatch(model) to train")


@torch.compiler.disable
def decoder_forward(
    decoder: Any, family: Family, options: Options, stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    names, cache_name = versions.argument_names(type(decoder).forward)
    call = dict(zip(names, args, strict=False), **kwargs)
    given = versions.pop_cache(call)
    use_cache = decoder.config.use_cache if call.get("use_cache") is None else call["use_cache"]
    returns_cache = use_cache or given is not None
    cache = DynamicCache(config=decoder.config) if given is None else given
    outputs, fixed = [], {cache_name: cache, "use_cache": True, "return_dict": True}
    with adopted(cache, decoder.config, options) as history, torch.no_grad():
        _expect_supported(decoder, call, returns_cache)
        real = _real_tokens(call, history.columns)
        history.expect_continuation(real, options)
        for part, real_in_step in _steps(history, options, decoder.config, real):
            mask = family.no_mask(real_in_step, call.get("attention_mask"))
            outputs.append(stock(**{**_cut(call, part), **fixed, "attention_mask": mask}))
            versions.forget_positions(cache)
        fields = {name: _joined([output[name] for output in outputs], len(real)) for name in outputs[0]}
    if not returns_cache:
        versions.pop_cache(fields)
    if torch.is_grad_enabled():
        # Otherwise a backward would quietly train the output layer alone.
        fields["last_hidden_state"].requires_grad_().register_hook(_refuse_backward)
    output = type(outputs[0])(**fields)
    return output if call.get("return_dict", decoder.config.return_dict) is not False else output.to_tuple()


def attention_forward(
    attend: Callable[..., tuple[Tensor, ...]],
    module: Any,
    stock: Callable[..., Any],
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **kwargs: Any,
) -> tuple[Any, ...]:
    history = history_of(versions.pop_cache(kwargs))
    if history is None or history.step is None:
        raise RuntimeError("a layer that keysift patched runs only inside its model's forward")
    batch, columns, _ = hidden_states.shape
    cos, sin = (x.to(hidden_states.device).expand(batch, -1, -1).flatten(0, 1) for x in position_embeddings)
    out, *shared = attend(module, history.step, hidden_states.flatten(0, 1), cos, sin, kwargs.get("prev_topk_indices"))
    return out.unflatten(0, (batch, columns)), None, *shared
