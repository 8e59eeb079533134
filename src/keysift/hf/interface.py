"""keysift on transformers' attention interface."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from keysift.hf import gqa
from keysift.hf.masks import Mask, describe_mask
from keysift.hf.step import running_step

NAME = "keysift"

# Models hand every argument of their own call down to the attention function. These say nothing about attention,
# but for `sliding_window`, which repeats what the mask says for kernels that take no mask.
_PASSED_THROUGH = frozenset(
    {"use_cache", "return_dict", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "tie_last_hidden_states"}
    | {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "sliding_window"}
)


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`key` and `value` hold only the step's own tokens. All three are `[batch, heads, columns, dim]`."""
    step, name = running_step(), type(module).__name__
    unknown = [argument for argument, x in others.items() if x is not None and argument not in _PASSED_THROUGH]
    if unknown:
        raise NotImplementedError(f"{name} gives attention an argument that keysift does not know: {unknown[0]}")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not (is_causal and isinstance(attention_mask, Mask) and attention_mask.is_causal):
        raise NotImplementedError(f"{name} has a mask that keysift does not know; it must be causal or sliding")
    if not query.shape[2] == key.shape[2] == value.shape[2] == step.columns:
        raise NotImplementedError(f"{name} attends with other tokens than those of the input")
    if dropout:
        raise NotImplementedError(
            "a model that keysift patched has no attention dropout; call model.eval(), or set it to 0"
        )

    # Stores are numbered by call, since a layer may attend twice, or run again with the same weights.
    layer, step.attended, step.owes_attention = step.attended, step.attended + 1, False
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    scale = q.shape[2] ** -0.5 if scaling is None else float(scaling)
    out = gqa.attend(step.context(q.device, attention_mask.window), layer, q, k, v, scale, softcap, s_aux)
    return out.view(len(query), step.columns, *out.shape[1:]), None


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, describe_mask)
