"""What selecting, or storing in fewer bits, does to one layer's attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Rows, Store
from keysift.cli.activations.file import Layer
from keysift.cli.timing import median_us

Figures = dict[str, Any]
Selector = Callable[..., Tensor]
_FP8 = torch.float8_e4m3fn
_GROUP = 64


def _fp8_per_tensor(x: Tensor) -> Store:
    scale = (x.abs().max().float() / 448).clamp(min=1e-30)
    store = Store(torch.empty_like(x, dtype=_FP8), scale.expand(*x.shape[:-1], 1))
    keysift.append(store, x, Rows(torch.arange(1, len(x) + 1, device=x.device)))
    return store


def formats(dim: int) -> dict[str, Callable[[Tensor], Store]]:
    """The store formats that suit heads whose sizes have `dim` as their greatest common divisor."""
    grouped = {f"int8, group {_GROUP}": partial(keysift.quantize, dtype=torch.int8, group=_GROUP)}
    return {
        "bfloat16": partial(keysift.quantize, dtype=torch.bfloat16),
        **(grouped if dim > _GROUP and dim % _GROUP == 0 else {}),
        "int8": partial(keysift.quantize, dtype=torch.int8),
        "fp8": partial(keysift.quantize, dtype=_FP8),
        "fp8, pow2_scale": partial(keysift.quantize, dtype=_FP8, pow2_scale=True),
        "fp8, one scale": _fp8_per_tensor,
    }


def _error(actual: Tensor, expected: Tensor) -> float:
    """The relative L2 error of each token's or query's heads together, averaged."""
    difference, size = ((x.float().flatten(1).norm(dim=1)) for x in (actual.float() - expected, expected))
    return float((difference / size.clamp(min=1e-30)).mean()) if size.isfinite().all() else math.nan


def _recall(found: Tensor, exact: Tensor) -> float:
    both = torch.cat([found, exact], -1).sort().values
    shared = (both.diff() == 0) & (both[..., 1:] >= 0)
    return float(shared.sum() / (exact >= 0).sum())


class Judge:
    """Selects for each KV head from its own keys, with no ReLU, and compares the result with dense attention."""

    def __init__(self, layer: Layer, device: torch.device, keep_first: int, keep_last: int) -> None:
        self._q, self._k, self._v = (x.to(device) for x in layer[:3])
        self._kv, self._scale = KVCache(self._k, self._v), float(layer.scale)
        # A selection is padded to its width, so a budget beyond the length would cost time and change nothing.
        keep_first = min(keep_first, len(self._k))
        keep_last = min(keep_last, len(self._k) - keep_first)
        self._rule: dict[str, Any] = {"relu": False, "keep_first": keep_first, "keep_last": keep_last}
        ends = torch.arange(len(self._k) - len(self._q), len(self._k), dtype=torch.int32, device=device) + 1
        self._rows, self._last_row = Rows(ends), Rows(ends[-1:].clone())
        self._dense, self._dense_lse = self._attend(self._kv)
        self._exact: dict[int, Tensor] = {}

    def _attend(self, kv: KVCache, indices: Tensor | None = None) -> tuple[Tensor, Tensor]:
        out = self._q.new_empty((*self._q.shape[:2], self._v.shape[2]), dtype=torch.float32)
        if indices is None:
            return keysift.paged_attention(self._q, kv, self._rows, scale=self._scale, return_lse=True, out=out)
        return keysift.sparse_attention(self._q, kv, self._rows, indices, scale=self._scale, return_lse=True, out=out)

    def _selector(self, select: Selector, k: int, **options: Any) -> Selector:
        return partial(select, k=min(k, len(self._k)), **options, **self._rule)

    def _exact_indices(self, k: int) -> Tensor:
        if k not in self._exact:
            self._exact[k] = self._selector(keysift.select, k)(self._q, self._k, self._rows)
        return self._exact[k]

    def _judge(self, selector: Selector, indices: Tensor) -> Figures:
        out, lse = self._attend(self._kv, indices)
        mass = (lse - self._dense_lse).exp().clamp(max=1)
        q, kv, row = self._q[-1:], self._kv, self._last_row
        us, dense_us = median_us(
            q.device,
            lambda: keysift.sparse_attention(q, kv, row, selector(q, self._k, row), scale=self._scale),
            lambda: keysift.paged_attention(q, kv, row, scale=self._scale),
        )
        quality = {"mass": float(mass.mean()), "worst_head_mass": float(mass.mean(0).min())}
        return {**quality, "error": _error(out, self._dense), "us": us, "dense_us": dense_us}

    def exact(self, k: int) -> Figures:
        return {"k": k, **self._judge(self._selector(keysift.select, k), self._exact_indices(k))}

    def hisa(self, k: int, block_size: int, block_topk: int) -> Figures:
        setting = {"k": k, "block_size": block_size, "block_topk": block_topk}
        pooled = keysift.pool_keys(self._k, self._last_row, block_size=block_size)
        blocks = min(block_topk, math.ceil(len(self._k) / block_size))
        selector = self._selector(keysift.hisa_select, k, block_size=block_size, block_topk=blocks, pooled=pooled)
        indices = selector(self._q, self._k, self._rows)
        return {**setting, "recall": _recall(indices, self._exact_indices(k)), **self._judge(selector, indices)}

    def sketch(self, k: int) -> Figures:
        """Beside the same rule, `mass_select`, on the keys themselves."""
        rule = {name: value for name, value in self._rule.items() if name != "relu"}
        select: Selector = partial(keysift.mass_select, k=min(k, len(self._k)), scale=self._scale, **rule)
        sketches = keysift.sketch(self._k)
        indices, exact = (select(self._q, keys, self._rows) for keys in (sketches, self._k))
        keys_mass = (self._attend(self._kv, exact)[1] - self._dense_lse).exp().clamp(max=1).mean()
        figures = self._judge(lambda q, keys, rows: select(q, sketches, rows), indices)
        return {"k": k, "recall": _recall(indices, exact), "keys_mass": float(keys_mass), **figures}

    def stored(self, k: int, name: str, store: Callable[[Tensor], Store]) -> Figures:
        kv = KVCache(store(self._k), store(self._v))
        assert kv.v is not None
        return {
            "format": name,
            "key_error": _error(kv.k.dequantize(), self._k),
            "value_error": _error(kv.v.dequantize(), self._v),
            "error": _error(self._attend(kv)[0], self._dense),
            "k": k,
            "recall": _recall(self._selector(keysift.select, k)(self._q, kv.k, self._rows), self._exact_indices(k)),
        }
