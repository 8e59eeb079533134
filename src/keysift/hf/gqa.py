"""Llama-like attention, which has no indexer: each KV head selects by its own keys."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import keysift
from keysift import KVCache, Rows, Store
from keysift.hf.options import Options
from keysift.hf.step import Step

# On a CPU, PyTorch's fused attention prefills in half of `paged_attention`'s time. It gets this many rows at a time.
FUSED_ROWS = 256
# The exact selector holds this many logits at a time, or one row's if that is more.
MOST_LOGITS = 1 << 25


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
        own = torch.arange(sequence * columns, (sequence + 1) * columns)
        for part in filter(len, own[rows.ends[own] > 0].split(FUSED_ROWS)):
            span = slice(int(starts[part[0]]), int(rows.ends[part[-1]]))
            position = torch.arange(span.start, span.stop)
            seen = (position >= starts[part, None]) & (position < rows.ends[part, None])
            queries = q[part].float().transpose(0, 1)[None]
            result = torch.nn.functional.scaled_dot_product_attention(
                queries, keys[:, :, span], values[:, :, span], seen, scale=scale, enable_gqa=True
            )
            out[part] = result[0].transpose(0, 1).to(q.dtype)
    return out


def _heaviest(q: Tensor, keys: Store, rows: Rows, options: Options, scale: float) -> Tensor:
    """For each KV head, the `k` positions that get the most attention from its query heads together."""
    assert rows.sequences is not None and rows.max_length is not None  # noqa: PT018
    kv_heads = keys.data.shape[2]
    group, count = q.shape[1] // kv_heads, max(MOST_LOGITS // (q.shape[1] * rows.max_length), 1)
    all_starts = torch.zeros_like(rows.ends) if rows.starts is None else rows.starts
    position = torch.arange(rows.max_length, dtype=torch.int32, device=q.device)
    indices = rows.ends.new_empty((len(q), kv_heads, options.k))
    for first in range(0, len(q), count):
        part = slice(first, first + count)
        spans = torch.stack([all_starts[part], rows.ends[part], rows.sequences[part]])
        # Each query head of a group is a row of its own, which keeps their logits apart and reads the keys once.
        starts, ends, sequences = spans.repeat_interleave(group, 1)
        each_head = Rows(
            ends,
            starts=starts,
            sequences=sequences,
            page_table=rows.page_table,
            max_length=rows.max_length,
            max_query_length=group * (rows.max_query_length or len(q)),
        )
        queries = q[part].unflatten(1, (kv_heads, group)).transpose(1, 2).flatten(0, 1)
        logits = keysift.index_scores(queries, keys, each_head, relu=False).mul_(scale)
        mass = logits.softmax(-1).unflatten(0, (-1, group)).sum(1).flatten(0, 1)

        starts, ends = spans[:2].repeat_interleave(kv_heads, 1)
        kept = (position < starts[:, None] + options.keep_first) | (position >= ends[:, None] - options.keep_last)
        mass.masked_fill_(kept, torch.inf)
        out = indices[part].flatten(0, 1)
        keysift.topk(mass, options.k, lengths=ends - starts, starts=starts, offsets=starts, out=out)
    return indices


def attend(module: Any, step: Step, x: Tensor, cos: Tensor, sin: Tensor, shared: None) -> tuple[Tensor]:
    layer = module.layer_idx
    q, k, v = (
        project(x).unflatten(1, (-1, module.head_dim)) for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = apply_rotary_pos_emb(q, k, cos, sin)
    kv = KVCache(step.append_keys((layer, "k"), k), step.append((layer, "v"), v))

    # Qwen has a window for each layer, and Mistral one for all. Llama ignores the setting.
    window = getattr(module.config if module.config.model_type == "mistral" else module, "sliding_window", None)
    rows = step.rows(q.device, window)
    if not step.selects(window):
        indices = None
    elif step.options.block_topk is None:
        indices = _heaviest(q, kv.k, rows, step.options, module.scaling)
    else:
        # A softmax needs every key, so here a token scores the sum of the logits that the head's queries give it.
        indices = step.select(layer, q, kv.k, rows, relu=False)
    if indices is None and q.is_cpu and step.columns >= FUSED_ROWS:
        out = _fused_prefill(q, kv, rows, module.scaling)
    else:
        out = step.attend(q, kv, indices, module.scaling, window=window)
    return (module.o_proj(out.flatten(1)),)
