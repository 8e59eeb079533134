"""A paged cache of noise, with a few passages whose keys point the way that the query does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Rows, Store
from keysift.cli.timing import median_us

NEEDLE_TOKENS = 8
_HEADS, _KV_HEADS, _INDEX_HEADS, _DIM = 16, 4, 32, 128
_PAGE, _BLOCK, _CHUNK = 64, 128, 8192
_PULL = 1.25  # how far a needle's keys lean toward the query: enough to hold most of the attention among 1M tokens


class Haystack:
    def __init__(self, context: int, needles: int, device: torch.device) -> None:
        self._random = torch.Generator(device).manual_seed(0)
        self._device = device
        pages = -(-context // _PAGE)
        table = torch.randperm(pages, generator=self._random, device=device, dtype=torch.int32)[None]
        self._rows = Rows(torch.tensor([context], dtype=torch.int32, device=device), page_table=table)
        places = torch.randperm(context // NEEDLE_TOKENS, generator=self._random, device=device)[:needles]
        self._needles = places[:, None] * NEEDLE_TOKENS + torch.arange(NEEDLE_TOKENS, device=device)

        topic, index_topic = self._noise(_KV_HEADS, _DIM).sign(), self._noise(1, _DIM).sign()
        self._q = (topic.repeat_interleave(_HEADS // _KV_HEADS, 0) + self._noise(1, _HEADS, _DIM) / 2).bfloat16()
        self._index_q = (index_topic + self._noise(1, _INDEX_HEADS, _DIM)).to(torch.float8_e4m3fn)

        keys, values = torch.zeros(2, pages, _PAGE, _KV_HEADS, _DIM, dtype=torch.bfloat16, device=device)
        self._kv = KVCache(keys, values)
        codes = torch.zeros(pages, _PAGE, 1, _DIM, dtype=torch.float8_e4m3fn, device=device)
        scales = torch.zeros(pages, _PAGE, 1, 1, device=device)
        self._index_keys = Store(codes, scales)
        self.cache_bytes = sum(tensor.nbytes for tensor in (keys, values, codes, scales))

        for positions in torch.arange(context, device=device).split(_CHUNK):
            rows = Rows(positions + 1, sequences=torch.zeros_like(positions), page_table=table)
            lean = torch.isin(positions, self._needles)[:, None, None] * _PULL
            keysift.append(keys, self._noise(len(positions), _KV_HEADS, _DIM) + lean * topic, rows)
            keysift.append(values, self._noise(len(positions), _KV_HEADS, _DIM), rows)
            keysift.append(self._index_keys, self._noise(len(positions), 1, _DIM) + lean * index_topic, rows)
        self._pooled = keysift.pool_keys(self._index_keys, self._rows, block_size=_BLOCK)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self._device)

    def compare(self, k: int) -> list[dict[str, Any]]:
        """Figures for dense attention, and then for each selector."""
        q, kv, rows, index = self._q, self._kv, self._rows, (self._index_q, self._index_keys, self._rows, k)
        blocks = max(4 * k // _BLOCK, 64)
        dense = keysift.paged_attention(q, kv, rows).float()
        (dense_us,) = median_us(self._device, lambda: keysift.paged_attention(q, kv, rows))

        def sparse(method: str, selector: Callable[[], Tensor]) -> dict[str, Any]:
            indices = selector()
            error = (keysift.sparse_attention(q, kv, rows, indices) - dense).norm() / dense.norm()
            found = torch.isin(self._needles, indices.long()).all(1).sum()
            (us,) = median_us(self._device, lambda: keysift.sparse_attention(q, kv, rows, selector()))
            return {
                "method": method,
                "tokens": int((indices >= 0).sum()),
                "found": int(found),
                "error": float(error),
                "us": us,
            }

        return [
            {"method": "dense", "tokens": int(rows.ends), "found": len(self._needles), "error": 0.0, "us": dense_us},
            sparse("exact", lambda: keysift.select(*index)),
            sparse(
                "HISA", lambda: keysift.hisa_select(*index, block_size=_BLOCK, block_topk=blocks, pooled=self._pooled)
            ),
        ]
