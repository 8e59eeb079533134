"""Llama-like attention, which has no indexer: each KV head selects by its own keys."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from keysift import KVCache, Rows, Store
from keysift.hf.step import Step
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
        own = torch.arange(sequence * columns, (sequence + 1) * columns, device=q.device)
        for part in filter(len, own[rows.ends[own] > 0].split(FUSED_ROWS)):
            span = slice(int(starts[part[0]]), int(rows.ends[part[-1]]))
            position = torch.arange(span.start, span.stop, device=q.device)
            seen = (position >= starts[part, None]) & (position < rows.ends[part, None])
            queries = q[part].float().transpose(0, 1)[None]
            with torch.autocast("cpu", enabled=False):  # as in `paged_attention`
                result = torch.nn.functional.scaled_dot_product_attention(
                    queries, keys[:, :, span], values[:, :, span], seen, scale=scale, enable_gqa=True
                )
            out[part] = result[0].transpose(0, 1).to(q.dtype)
    return out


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
    indices = None
    if step.selects(window):
        options, blocks = step.options, None
        if options.block_topk is not None:
            blocks = Blocks(step.pages[layer, "pooled"], options.block_size, options.block_topk)
        indices = heaviest(q, kv.k, rows, options.k, module.scaling, (options.keep_first, options.keep_last), blocks)
    if indices is None and q.is_cpu and step.columns >= FUSED_ROWS:
        out = _fused_prefill(q, kv, rows, module.scaling)
    else:
        out = step.attend(q, kv, indices, module.scaling, window=window)
    return (module.o_proj(out.flatten(1)),)
