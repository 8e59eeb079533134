"""The models that can be patched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keysift.hf import gqa, mla, qsa, versions
from keysift.hf.options import Indexer


class Family(NamedTuple):
    # (module, step, x, cos, sin, the previous layer's indices) -> (out, whatever else the stock module returns)
    attend: Callable[..., tuple[Any, ...]]
    # The parts of an attention module that `attend` uses. Any other would be silently left out.
    parts: frozenset[str]
    indexer: Callable[[Any], Indexer | None]
    # (the step's real tokens, the caller's mask) -> an attention_mask from which the decoder builds nothing
    no_mask: Callable[[Tensor, Tensor | None], Any]


def _no_indexer(config: Any) -> None:
    return None


def _token_indexer(config: Any) -> Indexer:
    return Indexer(config.index_topk)


def _block_indexer(config: Any) -> Indexer:
    return Indexer(config.indexer_budget, config.indexer_compress_ratio)


def _empty_mask(real: Tensor, given: Tensor | None) -> Tensor:
    return torch.empty((0, 0, 0, 0), dtype=torch.bool, device="cpu")


def _masks_by_layer_type(real: Tensor, given: Tensor | None) -> Any:
    """Linear-attention layers still need to know the padding."""
    return versions.masks_by_layer_type(None if given is None or real.all() else real.to(given.device))


_GQA_PARTS = frozenset({"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"})
_MLA_PARTS = frozenset(
    {"q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
    | {"indexer.wq_b", "indexer.wk", "indexer.k_norm", "indexer.weights_proj"}
)
_QSA_PARTS = _GQA_PARTS | {"indexer.index_qk_proj", "indexer.q_layernorm", "indexer.k_layernorm"}
_LLAMA_LIKE = Family(gqa.attend, _GQA_PARTS, _no_indexer, _empty_mask)

# By the class of the decoder.
_FAMILIES = {
    "DeepseekV32Model": Family(mla.attend_deepseek, _MLA_PARTS, _token_indexer, _masks_by_layer_type),
    "GlmMoeDsaModel": Family(mla.attend_glm, _MLA_PARTS, _token_indexer, _masks_by_layer_type),
    "Qwen4ExpTextModel": Family(qsa.attend, _QSA_PARTS, _block_indexer, _masks_by_layer_type),
    "LlamaModel": _LLAMA_LIKE,
    "MistralModel": _LLAMA_LIKE,
    "Qwen2Model": _LLAMA_LIKE,
    "Qwen3Model": _LLAMA_LIKE,
}


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def find_decoder(model: Any) -> tuple[Any, Family]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a loaded transformers model")
    found = [module for module in model.modules() if type(module).__name__ in _FAMILIES and _is_stock(module)]
    if len(found) != 1:
        raise NotImplementedError(
            f"model is a {type(model).__name__}; keysift patches transformers' own deepseek_v32, glm_moe_dsa, "
            "qwen4_exp, llama, mistral, qwen2 and qwen3, one decoder at a time"
        )
    if (getattr(model, "_tp_size", None) or 1) > 1:
        raise NotImplementedError(
            "model is tensor-parallel; keysift patches models whose layers each lie on one device"
        )
    return found[0], _FAMILIES[type(found[0]).__name__]


def attention_modules(decoder: Any, family: Family) -> list[nn.Module]:
    modules = [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]
    if not modules:
        raise NotImplementedError("model has only linear-attention layers, so keysift has nothing to patch")
    prefixes = tuple(f"{part}." for part in family.parts)
    for module in modules:
        if not _is_stock(module) or not module.is_causal:
            raise NotImplementedError(f"{type(module).__name__} is not transformers' own causal attention")
        for name, _ in module.named_parameters():
            if not name.startswith(prefixes):
                raise NotImplementedError(f"{type(module).__name__} has a weight that keysift does not know: {name}")
    return modules
