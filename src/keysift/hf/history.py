"""A `PagedCache` inside transformers' `DynamicCache`, whose own layers it replaces."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from keysift import PagedCache
from keysift.hf.options import Options
from keysift.hf.step import Step

_PAGE_SIZE = 64


class History:
    """A batch's tokens. transformers counts columns, padding included; the pages hold only real tokens."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.pooled_size = None if options.block_topk is None else options.block_size
        # A block and a page must divide one another.
        page_size = _PAGE_SIZE if options.block_topk else math.lcm(_PAGE_SIZE, options.block_size)
        self.pages = PagedCache(0, page_size)
        self.sequences: list[int] = []
        self.real = torch.ones((0, 0), dtype=torch.bool, device="cpu")  # [batch, columns]
        self.step: Step | None = None  # the running one; left behind by a failed call that cannot be undone

    @property
    def columns(self) -> int:
        return self.real.shape[1]

    def expect_continuation(self, real: Tensor, options: Options) -> None:
        if self.step is not None:
            raise ValueError("the cache was left half written by a call that failed; start a new cache")
        # The exact selector can continue any cache, and keeps its pooled keys current.
        lacks_pooled_keys = options.block_topk is not None and options.block_size != self.pooled_size
        if lacks_pooled_keys or options.kv_dtype != self.options.kv_dtype:
            raise ValueError(f"the cache was filled with {self.options.layout}, but the model now has {options.layout}")
        if self.columns and len(real) != len(self.real):
            raise ValueError(f"the input has {len(real)} sequences; it must have {len(self.real)}, as the cache does")
        if self.columns and not torch.equal(real[:, : self.columns], self.real):
            raise ValueError(
                "attention_mask differs, for tokens already in the cache, from the mask that they came with; a patched "
                "model needs the whole mask on every call once there is padding, and cannot hide or reveal past tokens"
            )

    def reserve(self, real: Tensor) -> tuple[Tensor, Tensor]:
        """Makes room for the new columns of `real`. Returns the page table and their ends, which are 0 at padding."""
        if not self.columns:
            self._replace_sequences([self.pages.add() for _ in real])
        new = real[:, self.columns :]
        counts = new.sum(1).tolist()
        missing = self.pages.pages_needed(self.sequences, counts) - self.pages.free_pages
        if missing > 0:
            # Growing copies every store, so leave room for the tokens to come.
            self.pages.grow(missing + len(real) + (self.pages.num_pages + missing) // 16)
        rows = self.pages.extend(self.sequences, counts)
        assert rows.page_table is not None
        return rows.page_table, rows.ends.new_zeros(new.shape).masked_scatter_(new, rows.ends)

    def keep_columns(self, columns: int) -> None:
        self.real = self.real[:, :columns]
        for sequence, length in zip(self.sequences, self.real.sum(1).tolist(), strict=False):
            self.pages.truncate(sequence, length)

    def keep_rows(self, rows: Tensor) -> None:
        """Makes a new batch of these rows of the old. Repeated ones share their pages."""
        if self.columns:
            chosen = torch.arange(len(self.real), device="cpu")[torch.as_tensor(rows, device="cpu")]
            self.real, forks = self.real[chosen], [self.pages.fork(self.sequences[row]) for row in chosen.tolist()]
            self._replace_sequences(forks)

    def _replace_sequences(self, sequences: list[int]) -> None:
        for sequence in self.sequences:
            self.pages.free(sequence)
        self.sequences = sequences


class PagedLayer(CacheLayerMixin):
    """One layer's face of the history. transformers sends each change to every layer, so only the first acts on it."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, history: History, is_first: bool) -> None:
        super().__init__()
        self.history = history
        self.is_first = is_first

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache was filled by a model that keysift patched; an unpatched model needs a new cache")

    lazy_initialization = get_mask_sizes = update

    def get_seq_length(self) -> int:
        return self.history.columns

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number removes that many columns, and a positive one is the number to keep."""
        if self.is_first:
            count = int(tokens_to_remove)
            self.history.keep_columns(count if count > 0 else max(self.history.columns + count, 0))

    def reset(self) -> None:
        self.history.keep_columns(0)
        self.history.step = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_first:
            self.history.keep_rows(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.history.real), device="cpu").repeat_interleave(repeats))


def history_of(cache: Any) -> History | None:
    return next((layer.history for layer in getattr(cache, "layers", ()) if isinstance(layer, PagedLayer)), None)


def _adopt(cache: Any, config: Any, options: Options) -> History:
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
    if cache.get_seq_length():
        raise ValueError("the cache was filled by an unpatched model; a patched model needs an empty one, or its own")
    history, layers = History(options), list(cache.layers) or DynamicCache(config=config).layers
    # The others are the states of linear-attention layers, which stay as they are.
    attention = [index for index, layer in enumerate(layers) if isinstance(layer, CacheLayerMixin)]
    for index in attention:
        layers[index] = PagedLayer(history, is_first=index == attention[0])
    cache.layers, cache.layer_class_to_replicate = layers, None
    return history


@contextmanager
def adopted(cache: Any, config: Any, options: Options) -> Iterator[History]:
    """The cache's history, for one call. If that call fails, the cache is put back as it was."""
    attributes = dict(getattr(cache, "__dict__", {}))
    history = _adopt(cache, config, options)
    columns = history.columns
    try:
        yield history
    except BaseException:
        # Linear-attention layers overwrite their states, so they cannot go back once a step has begun.
        if history.step is None or all(isinstance(layer, PagedLayer) for layer in cache.layers):
            history.keep_columns(columns)
            history.step, cache.__dict__ = None, attributes
        raise
    history.step = None
