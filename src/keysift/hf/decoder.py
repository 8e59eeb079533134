"""The forward of a patched decoder: it checks the call, then runs the stock forward in steps, with no mask."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache

from keysift.hf import versions
from keysift.hf.families import Family
from keysift.hf.history import History, adopt, history_of
from keysift.hf.options import Options
from keysift.hf.step import Step

# A long input runs in steps of this many rows, which bounds every activation.
STEP_ROWS = 8192

# The arguments that have an entry for each column, and the axis of those.
_COLUMN_AXES = {"input_ids": 1, "inputs_embeds": 1, "ple_input_ids": 1, "position_ids": -1}


def _expect_supported(decoder: Any, call: dict[str, Any], has_cache: bool) -> None:
    config, mask, positions = decoder.config, call.get("attention_mask"), call.get("position_ids")
    # With no mask and no cache, transformers takes a jump in the positions for the start of another sequence.
    may_be_packed = positions is not None and mask is None and not has_cache
    unsupported = {
        "output_attentions": call.get("output_attentions", config.output_attentions),
        "attention that is not causal": call.get("is_causal", getattr(config, "is_causal", None)) is False,
        "training; call model.eval()": decoder.training
        and (config.attention_dropout or decoder.gradient_checkpointing),
        "an attention_mask that is not [batch, tokens]": mask is not None and getattr(mask, "ndim", None) != 2,
        "packed sequences or continuous batching": call.get("cu_seq_lens_q") is not None
        or (may_be_packed and positions.ndim == 2 and bool((positions.diff() != 1).any())),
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


def _run_steps(
    stock: Callable[..., Any],
    decoder: Any,
    family: Family,
    options: Options,
    cache: Any,
    real: Tensor,
    call: dict[str, Any],
) -> list[Any]:
    history, cache_name = adopt(cache, decoder.config, options), versions.argument_names(decoder)[1]
    past, rows = history.columns, history.reserve(real)
    new = real[:, past:]
    ends = rows.ends.new_zeros(new.shape).masked_scatter_(new, rows.ends)
    width, outputs = _step_columns(decoder.config, *new.shape), []
    for first in range(0, new.shape[1], width):
        count = min(width, new.shape[1] - first)
        part = {
            name: value.narrow(_COLUMN_AXES[name], first, count)
            if name in _COLUMN_AXES and value is not None
            else value
            for name, value in call.items()
        }
        part["attention_mask"] = family.no_mask(new[:, first : first + count], call.get("attention_mask"))
        seen = real[:, : past + first + count]
        history.step = Step(
            history.pages, options, rows.page_table, seen, ends[:, first : first + count], new.shape[1] == 1
        )
        outputs.append(stock(**{**part, cache_name: cache, "use_cache": True, "return_dict": True}))
        versions.forget_positions(cache)
        history.real = seen
    history.step = None
    return outputs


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
    call = dict(zip(versions.argument_names(decoder)[0], args, strict=False), **kwargs)
    given = versions.pop_cache(call)
    use_cache = decoder.config.use_cache if call.get("use_cache") is None else call["use_cache"]
    returns_cache = use_cache or given is not None
    cache = DynamicCache(config=decoder.config) if given is None else given
    history: History = adopt(cache, decoder.config, options)
    _expect_supported(decoder, call, returns_cache)
    real = _real_tokens(call, history.columns)
    history.expect_continuation(real, options)

    with torch.no_grad():
        outputs = _run_steps(stock, decoder, family, options, cache, real, call)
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
