"""`patch`'s options that train a model's own indexers."""

import pytest
import torch
from gradients import assert_same_gradients, checkpointed, gradients, gradients_of, packed, padded
from tiny_models import K, assert_close, prompts, tiny_model
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb, apply_rotary_pos_emb_interleave

from keysift.hf import patch


def loss_by_definition(model, ids):
    """From the attention probabilities of a stock model, which are 0 outside its selection."""
    inputs, attention = [], [layer.self_attn for layer in model.model.layers]
    hooks = [x.register_forward_pre_hook(lambda _, __, call: inputs.append(call), with_kwargs=True) for x in attention]
    with torch.no_grad():
        probabilities = model(ids, output_attentions=True, use_cache=False).attentions
    for hook in hooks:
        hook.remove()
    rotate = apply_rotary_pos_emb if model.config.model_type == "deepseek_v32" else apply_rotary_pos_emb_interleave
    total = 0
    for module, call, found in zip(attention, inputs, probabilities, strict=True):
        if (indexer := module.indexer) is None:
            continue
        x, rope = call["hidden_states"][0], indexer.qk_rope_head_dim
        q = indexer.wq_b(module.q_a_layernorm(module.q_a_proj(x)).detach()).view(len(x), indexer.n_heads, -1)
        k = indexer.k_norm(indexer.wk(x))[:, None]
        rotated = rotate(q[..., :rope], k[..., :rope], *[each[0] for each in call["position_embeddings"]])
        q, k = (torch.cat([new, old[..., rope:]], 2) for new, old in zip(rotated, (q, k), strict=True))
        scores = (indexer.weights_proj(x)[..., None] * (q @ k[:, 0].T).relu()).sum(1) / q[0].numel() ** 0.5
        target = found[0].mean(0)
        logs = scores.masked_fill(target == 0, -torch.inf).log_softmax(1).masked_fill(target == 0, 0)
        total = total + (torch.xlogy(target, target) - target * logs).sum(1).mean()
    return total


@pytest.mark.parametrize("name", ["deepseek", "glm"])
@pytest.mark.parametrize("is_dense", [False, True], ids=["sparse", "warm-up"])
def test_the_weighted_loss_is_added(name, is_dense):
    stock, (ids, _) = tiny_model(name, index_topk=50 if is_dense else K).train(), prompts(50)
    stock.set_attn_implementation("eager")
    own_loss = 0.5 * loss_by_definition(stock, ids)
    expected = gradients_of(stock, stock(ids, labels=ids).loss + own_loss)
    model = patch(tiny_model(name).train(), indexer_loss=0.5, dense_warm_up=is_dense)
    assert "indexer_loss=0.5" in str(model)
    assert_same_gradients(gradients(model, {"input_ids": ids, "labels": ids}), expected)
    assert_same_gradients(gradients(checkpointed(model), {"input_ids": ids, "labels": ids}), expected)
    assert_close(model(ids, labels=ids, return_dict=False)[0], expected["loss"])
    assert_close(model(ids, logits_to_keep=1).loss, own_loss)
    assert_close(model.eval()(ids, labels=ids).loss, tiny_model(name)(ids, labels=ids).loss)
    assert model(ids).loss is None


def test_it_is_a_mean_over_real_tokens():
    model, (batch, documents) = patch(tiny_model("deepseek").train(), indexer_loss=1.0), packed([40, 25])
    expected = sum(model(x).loss * x.shape[1] for x in documents) / 65
    assert_close(model(batch["input_ids"], position_ids=batch["position_ids"]).loss, expected)
    ids, mask = torch.zeros(2, 2, 40, dtype=torch.int64)
    ids[0], ids[1, :25], mask[0], mask[1, :25] = *[x[0] for x in documents], 1, 1
    assert_close(model(ids, attention_mask=mask).loss, expected)


def test_the_warm_up_teaches_the_indexers_to_select_what_dense_attention_reads():
    model, (ids, _) = tiny_model("deepseek"), prompts(60, 60)
    dense = patch(model, k=60)(ids).logits
    for name, parameter in patch(model, indexer_loss=1.0, dense_warm_up=True).named_parameters():
        parameter.requires_grad_("indexer" in name)
    before, optimizer = (model(ids).logits - dense).norm(), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(30):
        optimizer.zero_grad()
        model.train()(ids).loss.backward()
        optimizer.step()
    assert (model.eval()(ids).logits - dense).norm() < before / 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("deepseek", {"indexer_loss": -1.0}, "must not be negative"),
        ("deepseek", {"indexer_loss": float("nan")}, "indexer_loss is nan"),
        ("deepseek", {"dense_warm_up": True}, "would learn nothing"),
        ("qwen4", {"indexer_loss": 1.0}, "whose indexer scores tokens"),
        ("llama", {"indexer_loss": 1.0}, "whose indexer scores tokens"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        patch(tiny_model(name), **options)


def test_the_loss_is_never_dropped_in_silence():
    model, batch = tiny_model("deepseek").train(), padded(20)
    with pytest.raises(ValueError, match="bare decoder"):
        patch(model.model, indexer_loss=1.0)
    with pytest.warns(UserWarning, match="called alone"):
        patch(model, indexer_loss=1.0).model(batch["input_ids"])
    with pytest.raises(NotImplementedError, match="use_reentrant"):
        checkpointed(model, use_reentrant=True)(**batch)
