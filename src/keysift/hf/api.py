"""`patch`, `unpatch` and `cache_bytes`."""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from keysift.hf.forwards import replace, replacements, restore
from keysift.hf.objective import make_objective
from keysift.hf.options import make_options
from keysift.hf.versions import expect_transformers

if TYPE_CHECKING:
    from keysift.hf.decoder import Patch

Model = TypeVar("Model", bound=nn.Module)

# Programs rely on cropping these models' caches to any length.
_CROPPED_ANYWHERE = ("mistral", "qwen2", "qwen3")


def patch(
    model: Model,
    *,
    selector: str = "exact",
    kv_dtype: torch.dtype | str | None = None,
    k: int | None = None,
    block_size: int | None = None,
    block_topk: int | None = None,
    sparse_prefill: bool = False,
    cuda_graphs: bool = True,
    free_windows: bool | None = None,
    indexer_loss: float = 0.0,
    dense_warm_up: bool = False,
) -> Model:
    """Makes a transformers model select and attend with keysift, over a paged cache. Returns the same model.

    DeepSeek V3.2 and V4, GLM-5, Qwen and the other sparse models select with their own indexers. Any other decoder on
    transformers' attention interface prefills densely and then selects per KV head by its keys, which is an
    approximation. Patching again replaces the options. Weights are never changed. In `train()` mode the model has a
    backward.

    Args:
        selector: `"exact"`; `"sketch"`, by a 2-bit copy of the keys, for a model with no indexer; or `"hisa"`, the
            hierarchical selection. An indexer that selects blocks takes only the first.
        kv_dtype: the cache's dtype or its name, such as `torch.int8` or `"fp8"`; by default the model's.
        k: the tokens that a query attends to; by default the indexer's own number, or else 2048, or 3072
            with sketches.
        block_size, block_topk: as in `hisa_select`. By default the kept blocks hold `4 * k` tokens in blocks of 128
            or, with no indexer, `2 * k` for each query head in blocks of 16.
        sparse_prefill: without an indexer, select in calls of several tokens too, as decoding one by one would.
        cuda_graphs: on a GPU, replay each call of one token for each sequence from a CUDA graph.
        free_windows: free the pages that a sliding window has left, which limits how far a cache can be cropped. By
            default it is on, except for Mistral, Qwen2 and Qwen3.
        indexer_loss: in training, add this many times each indexer's mean `keysift.indexer_loss` to the model's `loss`.
        dense_warm_up: in training, attend densely, and take that loss over all the tokens that a query sees.
    """
    expect_transformers()
    from keysift.hf import anatomy, cache_layers, fusions
    from keysift.hf.decoder import Patch
    from keysift.hf.families.table import family_of

    decoder = anatomy.find_decoder(model)
    family, modules = family_of(decoder), anatomy.attention_modules(decoder)
    indexer = family and family.indexer(decoder.config)
    options = make_options(indexer, selector, kv_dtype, k, block_size, block_topk, sparse_prefill, cuda_graphs)
    if free_windows is None:
        free_windows = decoder.config.model_type not in _CROPPED_ANYWHERE
    options = options._replace(free_windows=bool(free_windows))
    outermost = anatomy.transformers_models(model)[0]
    scores_tokens = indexer is not None and indexer.block_size is None
    objective = make_objective(indexer_loss, dense_warm_up, scores_tokens, has_head=outermost is not decoder)
    if family is None:
        cache_layers.expect_plain_cache(decoder)
    else:
        for module in modules:
            family.expect_known(module)
    patched = Patch(decoder, options, objective, has_indexer=family is not None)

    unpatch(model)
    replace(decoder, patched.forward)
    replace(decoder, patched.describe, "extra_repr")
    for module in filter(fusions.is_rms_norm, decoder.modules()):
        replace(module, functools.partial(fusions.rms_norm, module))
    if family is not None:
        for module in modules:
            replace(module, functools.partial(family.forward, module))
        if objective.indexer_loss:
            replace(outermost, functools.partial(objective.add_to_loss, outermost.config))
    else:
        for module in modules:
            replace(module, patched.resume)
        groups = {layer: group for part in decoder.modules() for group in fusions.projections(part) for layer in group}
        for layer, group in groups.items():
            replace(layer, functools.partial(fusions.project, layer, group))
        for module in anatomy.mask_makers(model, decoder):
            replace(module, patched.surround)
        if (head := anatomy.output_layer(model)) is not None:
            replace(head, patched.head)
    return model


def patch_of(model: nn.Module) -> "Patch | None":
    """What `patch` has done to a model, if anything."""
    from keysift.hf.decoder import Patch

    owners = (getattr(function, "__self__", None) for module in model.modules() for function in replacements(module))
    return next((owner for owner in owners if isinstance(owner, Patch) and owner.is_in_force), None)


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if the model is patched. Returns the same model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a loaded transformers model")
    for module in model.modules():
        restore(module)
    return model


def cache_bytes(cache: Any) -> int:
    """The memory of the pages in a transformers cache that a patched model has filled."""
    expect_transformers()
    from keysift.hf.cache_layers import history_of

    history = history_of(cache)
    if history is None:
        raise ValueError(f"cache is a {type(cache).__name__} that no patched model has filled")
    return history.nbytes
