"""Attention with no indexer: each KV head selects by its own keys."""

import torch
from torch import Tensor

from keysift import KVCache, Rows, Store
from keysift.hf.step import Context
from keysift.selection.mass import Blocks, heaviest

# On a CPU, PyTorch's fused attention prefills in half of `paged_attention`'s time. It gets this many rows at a time.
FUSED_ROWS = 256


def _gathered(store: Store, pages: Tensor) -> Tensor:
    """`[1, heads, tokens, dim]`, in float32."""
    tokens = Store(store.data[pages], None if store.scale is None else store.scale[pages]).dequantize()
    return tokens.flatten(0, 1).transpose(0, 1)[None]


def _fused_prefill(q: Tensor, kv: KVCache, rows: Rows, scale: float) -> Tensor:
    assert rows.page_table is not None and kv.v is not None  # noqa: PT018
    out, columns = torch.zeros_like(q), len(q) // len(rows.page_table)
    starts = torch.zeros_like(rows.ends) if rows.starts is None else rows.starts
    for sequence, pages in enumerate(rows.page_table):
        keys, values = _gathered(kv.k, pages[pages >= 0]), _gathered(kv.v, pages[pages >= 0])
        freed = int((pages >= 0).int().argmax()) * kv.k.data.shape[1]  # tokens that a window has left
        own = torch.arange(sequence * columns, (sequence + 1) * columns, device=q.device)
        for part in filter(len, own[rows.ends[own] > 0].split(FUSED_ROWS)):
            span = slice(int(starts[part[0]]) - freed, int(rows.ends[part[-1]]) - freed)
            position = torch.arange(span.start, span.stop, device=q.device) + freed
            seen = (position >= starts[part, None]) & (position < rows.ends[part, None])
            queries = q[part].float().transpose(0, 1)[None]
            with torch.autocast("cpu", enabled=False):  # as in `paged_attention`
                result = torch.nn.functional.scaled_dot_product_attention(
                    queries, keys[:, :, span], values[:, :, span], seen, scale=scale, enable_gqa=True
                )
            out[part] = result[0].transpose(0, 1).to(q.dtype)
    return out


def attend(
    context: Context,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None,
    sink: Tensor | None,
) -> Tensor:
    """Stores `k` and `v`, and attends. All are `[rows, heads, dim]`."""
    kv = KVCache(context.append_keys((layer, "k"), k), context.append((layer, "v"), v))
    rows, options, indices = context.rows, context.options, None
    if context.selects:
        keep, cut, blocks = (options.keep_first, options.keep_last), context.cut(q.shape[1], k.shape[1]), None
        if options.block_topk is not None:
            blocks = Blocks(context.pages[layer, "pooled"], options.block_size, options.block_topk)
        indices = heaviest(q, kv.k, rows, options.k, scale, keep, blocks, softcap=softcap, sink=sink, cut=cut)
    elif q.is_cpu and (rows.max_query_length or 0) >= FUSED_ROWS and softcap is None and sink is None:
        return _fused_prefill(q, kv, rows, scale)
    return context.attend(q, kv, indices, scale=scale, softcap=softcap, sink=sink)
