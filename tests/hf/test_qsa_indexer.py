"""`qsa_select` against transformers' own indexer, at Qwen's 4 heads, whose ReLU leaves many ties."""

import pytest
import torch
from tiny_models import tiny_model
from transformers.models.qwen4_exp.modeling_qwen4_exp import apply_rotary_pos_emb

import keysift

LENGTH, BLOCK, BLOCKS = 150, 4, 6


def as_mask(indices):
    mask = torch.zeros(LENGTH, LENGTH + 1, dtype=torch.bool)
    return mask.scatter(1, torch.where(indices < 0, LENGTH, indices).long(), True)[:, :LENGTH]


@pytest.mark.large
@torch.no_grad()
def test_the_same_tokens_apart_from_ties(device):
    model = tiny_model("qwen4", indexer_n_heads=4, indexer_head_dim=128, indexer_budget=BLOCK * BLOCKS).model
    indexer, seen = model.layers[1].self_attn.indexer, {}
    indexer.index_qk_proj.register_forward_hook(lambda module, inputs, output: seen.update(qk=output[0]))
    indexer.register_forward_hook(lambda module, inputs, output: seen.update(chosen=output))
    model.rotary_emb.register_forward_hook(lambda module, inputs, output: seen.update(rope=output))
    model(torch.randint(3, 96, (1, LENGTH)))
    # Older releases return a mask, and newer ones indices.
    theirs = seen["chosen"][0, 0] if seen["chosen"].dtype == torch.bool else as_mask(seen["chosen"][0])

    (cos,), (sin,) = seen["rope"]
    q, raw_keys = seen["qk"].view(LENGTH, 5, 128).split([4, 1], 1)
    q = apply_rotary_pos_emb(indexer.q_layernorm(q), cos=cos, sin=sin)
    rows = keysift.Rows(torch.arange(1, LENGTH + 1, device=device))
    means = keysift.pool_keys(raw_keys.to(device), rows, block_size=BLOCK).data.cpu()
    keys = apply_rotary_pos_emb(
        indexer.k_layernorm(means), cos=cos[: -BLOCK + 1 : BLOCK], sin=sin[: -BLOCK + 1 : BLOCK]
    )
    indices = keysift.qsa_select(q.to(device), keys.to(device), rows, block_size=BLOCK, block_topk=BLOCKS)
    ours = as_mask(indices[:, 0].cpu())

    assert torch.equal(ours.sum(1), theirs.sum(1))
    scores = (q.double() @ keys[:, 0].double().T).relu().sum(1)
    # A GPU may multiply float32 with 10 bits, which makes ties of scores that close.
    rounding = 2**-10 if device.type == "cuda" else 2**-20
    differing = (ours != theirs).any(1).nonzero()[:, 0]
    for row in differing:
        disputed = scores[row, (ours[row] != theirs[row]).nonzero()[:, 0] // BLOCK]
        assert disputed.max() - disputed.min() <= rounding * scores[row].max()
    assert len(differing) < LENGTH / 10
