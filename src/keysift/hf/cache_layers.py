"""A `History` inside transformers' `DynamicCache`, whose attention layers it replaces."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, cache_utils
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin, LinearAttentionLayer

from keysift.hf.history import History
from keysift.hf.obstacles import slots
from keysift.hf.options import Options
from keysift.hf.step import RUNNING

_PLAIN = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (cache_utils.LinearAttentionAndFullAttentionLayer, cache_utils.LinearAttentionAndSlidingWindowAttentionLayer)


class PagedLayer(CacheLayerMixin):
    """One layer's face of the history. transformers sends each change to every layer, so only the first acts on it."""

    is_sliding = False
    is_croppable = True
    is_compileable = False
    supports_early_init = False

    def __init__(self, history: History, is_first: bool) -> None:
        CacheLayerMixin.__init__(self)
        self.history = history
        self.is_first = is_first

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Gives back only the new tokens. The attention function stores them, in whatever form they reach it."""
        step = RUNNING.get()
        if step is None:
            raise ValueError(
                "this cache was filled by a model that keysift patched; an unpatched model needs a new cache"
            )
        if step.history is not self.history:
            raise NotImplementedError("the model makes cache layers of its own, which keysift cannot page")
        step.updated.add(self)
        step.owes_attention = True
        return key_states, value_states

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("the pages of a patched model's cache cannot be allocated ahead of a call")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, 0

    def get_seq_length(self) -> Any:
        step = RUNNING.get()
        if step is None or step.history is not self.history:
            return self.history.columns
        return step.past + step.columns if self in step.updated else step.past

    def get_max_length(self) -> int:
        return -1

    @property
    def record_past(self) -> bool:
        return self.history.keeps_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.history.keeps_past = value

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number removes that many columns, and a positive one is the number to keep."""
        if self.is_first:
            count = int(tokens_to_remove)
            self.history.keep_columns(count if count > 0 else max(self.history.columns + count, 0))
            self.history.free_old_pages()

    def reset(self) -> None:
        self.history.keep_columns(0)
        self.history.is_half_written = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_first:
            self.history.keep_rows(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.history.real), device="cpu").repeat_interleave(repeats))


class PagedHybridLayer(PagedLayer, LinearAttentionLayer):
    """For a layer that has a recurrent state beside its attention. The state stays as transformers has it."""

    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]
    is_croppable = LinearAttentionLayer.is_croppable  # type: ignore[assignment]
    activate_past_recording = LinearAttentionLayer.activate_past_recording  # type: ignore[assignment]

    def __init__(self, history: History, is_first: bool, stock: Any) -> None:
        vars(self).update(vars(stock))
        PagedLayer.__init__(self, history, is_first)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PagedLayer.crop(self, tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PagedLayer.reset(self)

    def reorder_cache(self, beam_idx: Any) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PagedLayer.reorder_cache(self, beam_idx)


def history_of(cache: Any) -> History | None:
    return next((layer.history for layer in getattr(cache, "layers", ()) if isinstance(layer, PagedLayer)), None)


def recurrent_layers(cache: Any) -> list[Any]:
    """The layers with states of their own, which each step overwrites."""
    return [layer for layer in cache.layers if _is_recurrent(layer)]


def detach_states(cache: Any) -> None:
    """After a step that autograd recorded. A cache that held its graph could not be copied."""
    for container, key in list(slots(recurrent_layers(cache))):
        if isinstance(container[key], Tensor):
            container[key] = container[key].detach().clone()


def _is_recurrent(layer: Any) -> bool:
    # Every token asks this of every layer, and an abstract class is slow to say no.
    return type(layer) is not PagedLayer and isinstance(layer, LinearAttentionCacheLayerMixin)


def expect_plain_cache(decoder: Any) -> None:
    """For a model whose own attention modules run, and could ask the cache for more than keys and values."""
    config, source = decoder.config, type(decoder).__module__
    for kind in vars(sys.modules[source]).values():
        if isinstance(kind, type) and issubclass(kind, Cache) and kind.__module__ == source:
            raise NotImplementedError(
                f"{config.model_type} has a cache of its own, {kind.__name__}, which keysift cannot page"
            )
    for layer in DynamicCache(config=config).layers:
        if isinstance(layer, CacheLayerMixin) and type(layer) not in _PLAIN + _HYBRID:
            raise NotImplementedError(
                f"{config.model_type} caches more than keys and values, in a {type(layer).__name__}; "
                "keysift does not know how it attends"
            )


def adopt(cache: Any, config: Any, options: Options) -> History:
    """The cache's history. An empty cache gets one in place, as its owner may never look at the one that we return."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded cache" if getattr(cache, "offloading", False) else f"a {type(cache).__name__}"
        raise NotImplementedError(
            f"the cache is {kind}; a patched model keeps its own pages inside a plain DynamicCache, so pass that or "
            "nothing, and no cache_implementation (patch's kv_dtype quantises the cache)"
        )
    history = history_of(cache)
    if history is not None:
        return history
    if any(layer.get_seq_length() for layer in cache.layers if isinstance(layer, CacheLayerMixin)):
        raise ValueError("the cache was filled by an unpatched model; a patched model needs an empty one, or its own")
    history, layers = History(options), list(cache.layers) or DynamicCache(config=config).layers
    history.keeps_past = any(getattr(layer, "record_past", False) for layer in layers)
    attention = [index for index, layer in enumerate(layers) if isinstance(layer, CacheLayerMixin)]
    if not attention:
        raise NotImplementedError(f"the cache of {config.model_type} has no attention layer, so keysift has no part")
    for index in attention:
        layer, is_first = layers[index], index == attention[0]
        is_hybrid = _is_recurrent(layer)
        layers[index] = PagedHybridLayer(history, is_first, layer) if is_hybrid else PagedLayer(history, is_first)
    cache.layers, cache.layer_class_to_replicate = layers, None
    return history


@contextmanager
def adopted(cache: Any, config: Any, options: Options) -> Iterator[History]:
    """The cache's history, for one call. If that call fails, the cache is put back as it was."""
    attributes = dict(getattr(cache, "__dict__", {}))
    history = adopt(cache, config, options)
    columns = history.columns
    try:
        yield history
    except BaseException:
        if not history.is_half_written:
            history.keep_columns(columns)
            cache.__dict__ = attributes
        raise
