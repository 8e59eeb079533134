"""The models with a trained indexer, whose attention modules keysift runs itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from keysift.hf import mla, qsa
from keysift.hf.masks import training_step
from keysift.hf.options import Indexer
from keysift.hf.step import running_step


class Family(NamedTuple):
    # (module, context, x, cos, sin, the previous layer's indices) -> (out, whatever else the stock module returns)
    attend: Callable[..., tuple[Any, ...]]
    # The parts of an attention module that `attend` uses. Any other would be silently left out.
    parts: frozenset[str]
    indexer: Callable[[Any], Indexer]

    def expect_known(self, module: nn.Module) -> None:
        if not _is_stock(module) or not module.is_causal:
            raise NotImplementedError(f"{type(module).__name__} is not transformers' own causal attention")
        prefixes = tuple(f"{part}." for part in self.parts)
        for name, _ in module.named_parameters():
            if not name.startswith(prefixes):
                raise NotImplementedError(f"{type(module).__name__} has a weight that keysift does not know: {name}")

    def forward(
        self,
        module: Any,
        stock: Callable[..., Any],
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        step, (batch, columns, _) = training_step(kwargs.values()) or running_step(), hidden_states.shape
        step.attended += 1
        cos, sin = (x.to(hidden_states.device).expand(batch, -1, -1).flatten(0, 1) for x in position_embeddings)
        context, x = step.context(hidden_states.device), hidden_states.flatten(0, 1)
        out, *shared = self.attend(module, context, x, cos, sin, kwargs.get("prev_topk_indices"))
        return out.unflatten(0, (batch, columns)), None, *shared


def _token_indexer(config: Any) -> Indexer:
    return Indexer(config.index_topk)


def _block_indexer(config: Any) -> Indexer:
    return Indexer(config.indexer_budget, config.indexer_compress_ratio)


_MLA_PARTS = frozenset(
    {"q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
    | {"indexer.wq_b", "indexer.wk", "indexer.k_norm", "indexer.weights_proj"}
)
_QSA_PARTS = frozenset(
    {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"}
    | {"indexer.index_qk_proj", "indexer.q_layernorm", "indexer.k_layernorm"}
)

# By the class of the decoder.
_FAMILIES = {
    "DeepseekV32Model": Family(mla.attend_deepseek, _MLA_PARTS, _token_indexer),
    "GlmMoeDsaModel": Family(mla.attend_glm, _MLA_PARTS, _token_indexer),
    "Qwen4ExpTextModel": Family(qsa.attend, _QSA_PARTS, _block_indexer),
}


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def family_of(decoder: nn.Module) -> Family | None:
    return _FAMILIES.get(type(decoder).__name__) if _is_stock(decoder) else None
