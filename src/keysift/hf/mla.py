"""DeepSeek V3.2's and GLM's attention: a trained indexer selects tokens, and every head reads the same latents."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb, apply_rotary_pos_emb_interleave

import keysift
from keysift import KVCache
from keysift.hf.step import Context
from keysift.hf.training import Scorer, TrainingContext

# Quantised latents get a scale for this many values, as in DeepSeek's own cache.
_LATENT_GROUP = 128


def _select(
    indexer: Any, rotate: Callable[..., Any], context: Context, x: Tensor, q_latent: Tensor, cos: Tensor, sin: Tensor
) -> Tensor | None:
    rope = indexer.qk_rope_head_dim
    if context.trains:  # the indexer's loss trains nothing else
        x, q_latent = x.detach(), q_latent.detach()
    q = indexer.wq_b(q_latent).unflatten(1, (indexer.n_heads, -1))
    k = indexer.k_norm(indexer.wk(x))[:, None]
    q[..., :rope], k[..., :rope] = rotate(q[..., :rope], k[..., :rope], cos, sin)
    # Stock also multiplies all scores by two positive constants, which changes no rank.
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float()
    keys = context.append_keys((indexer.layer_idx, "index"), k)
    if isinstance(context, TrainingContext):
        context.note_indexer(indexer, Scorer(q, keys, weights, indexer.softmax_scale * indexer.n_heads**-0.5))
        q = q.detach()
    if not context.selects:
        return None
    if keys.data.dtype == torch.float8_e4m3fn:  # as in DeepSeek's own indexer; the tuned kernel needs both in fp8
        rounded = keysift.quantize(q, keys.data.dtype)
        assert rounded.scale is not None
        q, weights = rounded.data, weights * rounded.scale[..., 0]
    rows, options = context.rows, context.options
    if options.block_topk is None:
        return keysift.select(q, keys, rows, options.k, weights=weights)
    blocks: dict[str, Any] = {"block_size": options.block_size, "block_topk": options.block_topk}
    pooled = context.pages[indexer.layer_idx, "pooled"]
    return keysift.hisa_select(q, keys, rows, options.k, pooled=pooled, weights=weights, **blocks)


def _up_projections(module: Any, like: Tensor) -> list[Tensor]:
    """The matrices that make each head's keys and values from a latent, `[heads, dim, latent]` each."""
    project = module.kv_b_proj
    if type(project) is nn.Linear and type(project.weight) is nn.Parameter and project.weight.device == like.device:
        weight = project.weight.to(like.dtype)
    else:
        # A quantised, adapted or offloaded layer has no plain weight, but gives it as its image of the identity.
        weight = project(torch.eye(module.kv_lora_rank, dtype=like.dtype, device=like.device)).T
    return list(weight.unflatten(0, (module.num_heads, -1)).split([module.qk_nope_head_dim, module.v_head_dim], 1))


def _attend(
    module: Any, context: Context, x: Tensor, q_latent: Tensor, cos: Tensor, sin: Tensor, indices: Tensor | None
) -> Tensor:
    layer, rank, rope = module.layer_idx, module.kv_lora_rank, module.qk_rope_head_dim
    q_plain, q_rope = (
        module.q_b_proj(q_latent).unflatten(1, (module.num_heads, -1)).split([module.qk_nope_head_dim, rope], 2)
    )
    latent, k_rope = module.kv_a_proj_with_mqa(x)[:, None].split([rank, rope], 2)
    q_rope, k_rope = apply_rotary_pos_emb_interleave(q_rope, k_rope, cos, sin)
    kv = KVCache(
        context.append((layer, "latent"), module.kv_a_layernorm(latent), group=_LATENT_GROUP),
        rope=context.append((layer, "rope"), k_rope, quantized=False),
    )

    # Keys and values are never expanded: their matrices are applied to the queries and the results instead.
    to_keys, to_values = _up_projections(module, q_plain)
    if context.trains:  # autograd cannot follow `out=`
        q = torch.cat([torch.einsum("thd,hdl->thl", q_plain, to_keys), q_rope.to(q_plain.dtype)], 2)
        mixed = context.attend(q, kv, indices, scale=module.scaling)
        return module.o_proj(torch.einsum("thl,hdl->thd", mixed, to_values).flatten(1))
    q = q_plain.new_empty((len(x), module.num_heads, rank + rope))
    torch.bmm(q_plain.transpose(0, 1), to_keys, out=q[..., :rank].transpose(0, 1))
    q[..., rank:] = q_rope
    mixed = context.attend(q, kv, indices, scale=module.scaling)
    out = mixed.new_empty((len(x), module.num_heads, module.v_head_dim))
    torch.bmm(mixed.transpose(0, 1), to_values.mT, out=out.transpose(0, 1))
    return module.o_proj(out.flatten(1))


def attend_deepseek(module: Any, context: Context, x: Tensor, cos: Tensor, sin: Tensor, shared: None) -> tuple[Tensor]:
    q_latent = module.q_a_layernorm(module.q_a_proj(x))
    indices = _select(module.indexer, apply_rotary_pos_emb, context, x, q_latent, cos, sin)
    return (_attend(module, context, x, q_latent, cos, sin, indices),)


def attend_glm(
    module: Any, context: Context, x: Tensor, cos: Tensor, sin: Tensor, indices: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A layer with no indexer uses the `indices` of the one before."""
    q_latent = module.q_a_layernorm(module.q_a_proj(x))
    if module.indexer is not None:
        indices = _select(module.indexer, apply_rotary_pos_emb_interleave, context, x, q_latent, cos, sin)
    elif indices is None and context.selects:
        raise ValueError(f"layer {module.layer_idx} shares indices, but no layer before it has an indexer")
    return _attend(module, context, x, q_latent, cos, sin, indices), indices
