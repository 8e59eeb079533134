"""Llama-like attention, which has no indexer: each KV head selects by its own keys."""

from typing import Any

from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from keysift import KVCache
from keysift.hf.step import Step


def attend(module: Any, step: Step, x: Tensor, cos: Tensor, sin: Tensor, shared: None) -> tuple[Tensor]:
    layer = module.layer_idx
    q, k, v = (
        project(x).unflatten(1, (-1, module.head_dim)) for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = apply_rotary_pos_emb(q, k, cos, sin)
    kv = KVCache(step.append((layer, "k"), k), step.append((layer, "v"), v))

    # Qwen has a window for each layer, and Mistral one for all. Llama ignores the setting.
    window = getattr(module.config if module.config.model_type == "mistral" else module, "sliding_window", None)
    # Without the ReLU a token scores the sum of the logits that the head's queries give it.
    indices = step.select(layer, q, k, kv.k, relu=False, window=window)
    return (module.o_proj(step.attend(q, kv, indices, module.scaling, window=window).flatten(1)),)
