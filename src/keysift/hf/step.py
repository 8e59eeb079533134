"""One pass of a few columns through the layers, and what their attention modules share."""

import torch
from torch import Tensor

import keysift
from keysift import KVCache, PagedCache, Rows, Store
from keysift.hf.options import Options


class Step:
    """Its rows are `[batch, columns]`, flattened. A padding token is an empty row, which is never stored.

    Args:
        pooled_size: the block size of the cache's pooled keys, if it keeps any.
        real: which tokens are not padding, `[batch, every column up to the step's last]`.
        ends: `[batch, columns]`.
        is_decode: whether the call that the step is part of has one token for each sequence.
    """

    def __init__(
        self,
        pages: PagedCache,
        pooled_size: int | None,
        options: Options,
        page_table: Tensor,
        real: Tensor,
        ends: Tensor,
        is_decode: bool,
    ) -> None:
        self.pages = pages
        self.options = options
        self.columns = ends.shape[1]
        self.max_length = int(ends.max())
        self._pooled_size = pooled_size
        self._page_table = page_table
        self._real = real
        self._ends = ends
        self._may_select = is_decode or options.sparse_prefill
        self._rows: dict[tuple[torch.device, int | None], Rows] = {}

    def rows(self, device: torch.device, window: int | None = None) -> Rows:
        """The rows on a layer's own device, each seeing at most the last `window` columns."""
        if window is not None and window >= self._real.shape[1]:
            window = None
        if (device, window) not in self._rows:
            batch, columns = self._ends.shape
            sequences = torch.arange(batch, dtype=torch.int32, device="cpu").repeat_interleave(columns)
            starts = None
            if window is not None:
                seen = self._real.cumsum(1, dtype=torch.int32)
                starts = torch.nn.functional.pad(seen, (window, -window))[:, -columns:].flatten()
            self._rows[device, window] = Rows(
                self._ends.flatten().to(device, non_blocking=True),
                starts=None if starts is None else starts.to(device, non_blocking=True),
                sequences=sequences.to(device, non_blocking=True),
                page_table=self._page_table.to(device, non_blocking=True),
                max_length=self.max_length,
                max_query_length=columns,
            )
        return self._rows[device, window]

    def selects(self, window: int | None = None) -> bool:
        """False if the step is dense, by choice or because no row sees more than `k` tokens."""
        return self._may_select and min(self.max_length, window or self.max_length) > self.options.k

    def store(
        self, name: tuple[int, str], x: Tensor, *, quantized: bool = True, group: int | None = None, block_size: int = 1
    ) -> Store:
        """The store for vectors like `x`. It is made on first use, when the layer's device and dtype are certain."""
        if name not in self.pages:
            dtype = self.options.kv_dtype if quantized and self.options.kv_dtype else x.dtype
            group = group if group and x.shape[2] % group == 0 else None
            self.pages.add_store(
                name, x.shape[1], x.shape[2], dtype, group=group, block_size=block_size, device=x.device
            )
        return self.pages[name]

    def append(self, name: tuple[int, str], x: Tensor, *, quantized: bool = True, group: int | None = None) -> Store:
        store = self.store(name, x, quantized=quantized, group=group)
        keysift.append(store, x, self.rows(x.device))
        return store

    def append_keys(self, name: tuple[int, str], x: Tensor) -> Store:
        """`append` for the keys that a layer selects by. It pools them too, if the cache keeps pooled keys."""
        keys = self.append(name, x)
        if self._pooled_size is not None:
            pooled = self.store((name[0], "pooled"), x, block_size=self._pooled_size)
            keysift.pool_keys(keys, self.rows(x.device), block_size=self._pooled_size, out=pooled)
        return keys

    def attend(
        self,
        q: Tensor,
        kv: KVCache,
        indices: Tensor | None,
        scale: float,
        *,
        gate: Tensor | None = None,
        window: int | None = None,
    ) -> Tensor:
        rows = self.rows(q.device, window)
        if indices is None:
            return keysift.paged_attention(q, kv, rows, scale=scale, gate=gate)
        return keysift.sparse_attention(q, kv, rows, indices.to(q.device), scale=scale, gate=gate)
