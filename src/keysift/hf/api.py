"""`patch`, `unpatch` and `cache_bytes`."""

import functools
from typing import Any, TypeVar

import torch
from torch import nn

from keysift.hf.forwards import replace_forward, restore_forward
from keysift.hf.options import make_options
from keysift.hf.versions import expect_transformers

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    *,
    selector: str = "exact",
    kv_dtype: torch.dtype | str | None = None,
    k: int | None = None,
    block_size: int | None = None,
    block_topk: int | None = None,
    sparse_prefill: bool = False,
) -> Model:
    """Makes a transformers model select and attend with keysift, over a paged cache. Returns the same model.

    DeepSeek V3.2, GLM (`glm_moe_dsa`) and Qwen (`qwen4_exp`) select with their own indexers. Llama, Mistral, Qwen2 and
    Qwen3 have none: they prefill densely and then select per KV head by its keys, which is an approximation.
    Patching again replaces the options. Weights and config are never changed.

    Args:
        selector: `"exact"` or `"hisa"`, the hierarchical selection. `qwen4_exp` takes only the first.
        kv_dtype: the cache's dtype or its name, such as `torch.int8` or `"fp8"`; by default the model's.
        k: the tokens that a query attends to; by default the indexer's own number, or else 2048.
        block_size, block_topk: as in `hisa_select`. By default the kept blocks hold `4 * k` tokens in blocks of 128
            or, with no indexer, `2 * k` for each query head in blocks of 16.
        sparse_prefill: without an indexer, select in calls of several tokens too, as decoding one by one would.
    """
    expect_transformers()
    from keysift.hf import decoder, families

    text_model, family = families.find_decoder(model)
    options = make_options(
        family.indexer(text_model.config), selector, kv_dtype, k, block_size, block_topk, sparse_prefill
    )
    modules = families.attention_modules(text_model, family)
    unpatch(model)
    for module in modules:
        replace_forward(module, functools.partial(decoder.attention_forward, family.attend, module))
    replace_forward(text_model, functools.partial(decoder.decoder_forward, text_model, family, options))
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if the model is patched. Returns the same model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a loaded transformers model")
    for module in model.modules():
        restore_forward(module)
    return model


def cache_bytes(cache: Any) -> int:
    """The memory of the pages in a transformers cache that a patched model has filled."""
    expect_transformers()
    from keysift.hf.history import history_of

    history = history_of(cache)
    if history is None:
        raise ValueError(f"cache is a {type(cache).__name__} that no patched model has filled")
    return history.pages.nbytes
