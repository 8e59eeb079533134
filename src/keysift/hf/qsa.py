"""Qwen's attention: a trained indexer selects blocks of tokens, and a gate scales the result."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen4_exp.modeling_qwen4_exp import apply_rotary_pos_emb

import keysift
from keysift import KVCache, Rows, Store
from keysift.hf.step import Context
from keysift.hf.training import TrainingContext

# Quantised keys and values get a scale for this many values.
_GROUP = 64


def _append_block_keys(indexer: Any, context: Context, k: Tensor, cos: Tensor, sin: Tensor) -> Store:
    """A block's key is the mean of its raw keys, normalised, and rotated as its first token is."""
    layer, size, rows = indexer.layer_idx, indexer.compress_ratio, context.rows
    assert rows.page_table is not None and rows.sequences is not None  # noqa: PT018
    # A block may begin in an earlier call, and with images a token's angles do not follow from its position.
    tokens = torch.cat([k, cos.to(k.dtype), sin.to(k.dtype)], 1)[:, None]
    raw = context.append((layer, "raw index"), tokens, quantized=False).data

    # Every row makes the key of the block that it is in, and only a block's last row writes it.
    first = (rows.ends - 1).clamp(min=0) // size * size
    page = rows.page_table[rows.sequences, first // context.pages.page_size]
    block = raw.view(len(raw), -1, size, raw.shape[3])[page, first % context.pages.page_size // size]
    keys, first_cos, first_sin = block.split([k.shape[1], cos.shape[1], sin.shape[1]], 2)
    keys = indexer.k_layernorm(keys.float().mean(1, keepdim=True).to(k.dtype))
    keys = apply_rotary_pos_emb(keys, cos=first_cos[:, 0], sin=first_sin[:, 0])
    block_ends = torch.where(rows.ends % size == 0, rows.ends // size, 0)
    store = context.store((layer, "index"), keys, quantized=False, block_size=size)
    keysift.append(store, keys, Rows(block_ends, sequences=rows.sequences, page_table=rows.page_table))
    return store


def _select(indexer: Any, context: Context, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    if not context.rows.max_length:  # all is padding, so there may be no page to read
        return None
    q, k = indexer.index_qk_proj(x).unflatten(1, (-1, indexer.index_head_dim)).split([indexer.index_n_heads, 1], 1)
    block_keys, size = _append_block_keys(indexer, context, k[:, 0], cos, sin), indexer.compress_ratio
    if not context.selects:
        return None
    q = apply_rotary_pos_emb(indexer.q_layernorm(q), cos=cos, sin=sin)
    return keysift.qsa_select(q, block_keys, context.rows, block_size=size, block_topk=context.options.k // size)


def attend(module: Any, context: Context, x: Tensor, cos: Tensor, sin: Tensor, shared: None) -> tuple[Tensor]:
    layer, dim = module.layer_idx, module.head_dim
    q, gate = module.q_proj(x).unflatten(1, (-1, 2 * dim)).chunk(2, 2)
    k, v = module.k_proj(x).unflatten(1, (-1, dim)), module.v_proj(x).unflatten(1, (-1, dim))
    q, k = apply_rotary_pos_emb(module.q_norm(q), module.k_norm(k), cos, sin)
    kv = KVCache(context.append((layer, "k"), k, group=_GROUP), context.append((layer, "v"), v, group=_GROUP))
    if isinstance(context, TrainingContext):
        context.note_indexer(module.indexer)
    with torch.no_grad():
        indices = _select(module.indexer, context, x, cos, sin)
    return (module.o_proj(context.attend(q, kv, indices, scale=module.scaling, gate=gate).flatten(1)),)
