"""A patched model in `train()` mode has stock's gradients, and keeps packed documents apart."""

import copy

import pytest
import torch
from gradients import (
    assert_same_gradients,
    checkpointed,
    gradients,
    gradients_of,
    gradients_one_by_one,
    packed,
    padded,
)
from tiny_models import INDEXED, K, assert_close, assert_same_generation, generate, prompts, tiny_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from keysift.hf import decoder, patch, unpatch

FAMILIES = [*INDEXED, "llama", "gemma2", "gpt_oss"]


def trainable(name, **changes):
    model = tiny_model(name, **changes).train()
    if name in ("gemma2", "gpt_oss"):
        model.set_attn_implementation("eager")  # SDPA leaves soft caps out
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_stocks_gradients(name):
    model, batch = trainable(name), padded(70, 45)
    expected = gradients(model, batch, use_cache=False)
    for use_cache in (False, True):
        assert_same_gradients(gradients(patch(model), batch, use_cache=use_cache), expected)
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)


@pytest.mark.parametrize(("name", "reentrant"), [("glm", False), ("glm", True), ("qwen4", True), ("gpt_oss", True)])
def test_checkpointing_changes_no_gradient(name, reentrant):
    model, batch = patch(trainable(name)), padded(50, 21)
    expected = gradients(model, batch, use_cache=False)
    assert_same_gradients(gradients(checkpointed(model, use_reentrant=reentrant), batch), expected)
    with torch.no_grad():  # as for a reference policy
        assert_close(model(**batch).loss, expected["loss"])


@pytest.mark.parametrize("name", ["deepseek", "mistral"])
def test_checkpointing_from_outside_transformers_leaves_the_cache_alone(name):
    model, batch = patch(trainable(name)), padded(50, 21)
    expected = list(gradients(model, batch).values())
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    torch.testing.assert_close(list(gradients(model, batch).values()), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_documents_never_see_each_other(name):
    model, (batch, documents) = trainable(name), packed([45, 1, 24], [3, 67])
    expected = gradients_one_by_one(model, documents)
    assert_same_gradients(gradients(patch(model), batch, use_cache=True), expected)
    assert_same_gradients(gradients(checkpointed(model), batch), expected)
    for use_cache in (False, True):
        output = model.eval()(**batch, use_cache=use_cache, output_hidden_states=True)
        assert_close(output.loss, expected["loss"])
        assert output.past_key_values is None
        assert all(x.shape[:2] == (2, 70) for x in output.hidden_states)


@pytest.mark.parametrize("name", ["deepseek", "mistral"])
@pytest.mark.parametrize("marker", ["cu_seq_lens_q", "seq_idx", "positions and padding"])
@pytest.mark.parametrize("training", [False, True])
def test_every_way_to_mark_documents(name, marker, training):
    model, (batch, documents) = patch(trainable(name)).train(training), packed([50, 20, 5])
    marks = {
        "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor([0, 50, 70, 75]), "max_length_q": 50},
        "seq_idx": {"seq_idx": (batch["position_ids"] == 0).cumsum(1)},
        "positions and padding": {"position_ids": batch["position_ids"], "attention_mask": torch.arange(75)[None] < 70},
    }
    expected = torch.cat([model(x).logits for x in documents[:2]], 1)
    assert_close(model(batch["input_ids"], **marks[marker]).logits[:, :70], expected)


def test_positions_that_only_jump_forward_part_documents_where_stock_does():
    model, (ids, _) = trainable("llama"), prompts(8)
    positions = torch.tensor([[0, 1, 2, 3, 9, 10, 11, 12]])
    for use_cache in (False, True):
        expected = unpatch(model)(ids, position_ids=positions, use_cache=use_cache).logits
        assert_close(patch(model)(ids, position_ids=positions, use_cache=use_cache).logits, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek", {"selector": "hisa", "block_size": 4, "block_topk": 7}),
        ("glm", {"kv_dtype": "fp8"}),
        ("qwen4", {"kv_dtype": "int8"}),
        ("mistral", {"k": K, "sparse_prefill": True}),
        ("llama", {"k": K, "sparse_prefill": True, "selector": "sketch", "kv_dtype": "float16"}),
    ],
)
def test_training_selects_and_rounds_as_inference_does(name, options):
    model, batch = patch(trainable(name), **options), padded(70, 45)
    expected = model.eval()(**batch).logits
    assert_close(model.train()(**batch, use_cache=False).logits, expected)
    found = gradients(model, batch)
    assert all(x.any() for name, x in found.items() if ".k_proj" in name or ".kv_a" in name)


@pytest.mark.parametrize("name", ["deepseek", "qwen4", "mistral"])
def test_a_model_left_in_train_mode_generates_and_continues_its_cache(name):
    model, (ids, mask) = patch(trainable(name)), prompts(60, 41)
    assert_same_generation(generate(model.train(), ids, mask), generate(model.eval(), ids, mask))
    expected = model.eval()(ids, attention_mask=mask).logits[:, 50:]
    first = model.train()(ids[:, :50], attention_mask=mask[:, :50])
    for cache in (copy.deepcopy(first.past_key_values), first.past_key_values):
        logits = model(ids[:, 50:], attention_mask=mask, past_key_values=cache).logits
        assert_close(logits, expected)
    first.logits.sum().backward()  # what the cache has gained since does not disturb it
    with pytest.raises(NotImplementedError, match="given a cache"):
        logits.sum().backward()


@pytest.mark.parametrize("packs", [False, True])
def test_eval_mode_keeps_no_graph_and_runs_in_steps(packs, monkeypatch):
    monkeypatch.setattr(decoder, "STEP_ROWS", 20)
    model, seen = patch(tiny_model("deepseek")), []
    model.model.layers[0].register_forward_hook(lambda _, args, out: seen.append((out.shape[1], out.requires_grad)))
    model(**packed([30, 20] if packs else [50])[0])
    assert sorted(seen) == [(10, False), (20, False), (20, False)]


@pytest.mark.parametrize("name", ["deepseek", "qwen4", "llama"])
def test_autocast(name):
    """It errs about as much as stock does. Nothing is left out, since rounding would select other tokens."""
    model = checkpointed(
        trainable(name, **{"deepseek": {"index_topk": 72}, "qwen4": {"indexer_budget": 72}}.get(name, {}))
    )
    batch = padded(70, 45)
    exact = gradients(model, batch)

    def error():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        return torch.cat([(x - exact[name]).flatten() for name, x in gradients_of(model, loss).items()]).norm()

    stocks = error()
    patch(model)
    assert error() < 1.5 * stocks


def test_a_batch_of_padding_alone():
    model, (ids, mask) = patch(trainable("deepseek")), prompts(5)
    for use_cache in (False, True):
        model(ids, attention_mask=0 * mask, use_cache=use_cache).logits.sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters())
