"""Layers with a sliding window free the pages that it has left."""

import pytest
import torch
from tiny_models import K, assert_close, assert_same_generation, generate, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from keysift.hf import cache_bytes, cpu, decoder, history, patch

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}


def batch(length):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, :70] = mask[1, length - 90 : length - 70] = 0
    return torch.randint(3, 96, mask.shape), mask


@pytest.mark.parametrize("fused_rows", [16, 256], ids=["fused", "paged"])
@pytest.mark.parametrize("name", ["mistral", "qwen2"])
@torch.no_grad()
def test_a_long_context_gives_stocks_logits(name, fused_rows, monkeypatch):
    monkeypatch.setattr(decoder, "STEP_ROWS", 200)
    monkeypatch.setattr(cpu, "FUSED_ROWS", fused_rows)
    model, (ids, mask) = tiny_model(name), batch(600)
    stock, cache = model(ids, attention_mask=mask).logits, DynamicCache()
    patch(model, free_windows=True)
    calls = [(0, 450), (450, 598), (598, 599), (599, 600)]
    ours = [model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits for a, b in calls]
    assert_close(torch.cat(ours, 1)[mask == 1], stock[mask == 1])


@pytest.mark.parametrize("selector", ["exact", "hisa"])
def test_freeing_changes_no_selection(selector, monkeypatch):
    monkeypatch.setattr(decoder, "STEP_ROWS", 200)
    model = patch(tiny_model("mistral"), k=K, selector=selector, sparse_prefill=True, free_windows=True)
    ids, mask = batch(500)
    monkeypatch.setattr(history, "CROP_ROOM", 500)
    kept = model(ids, attention_mask=mask)
    monkeypatch.setattr(history, "CROP_ROOM", 0)
    freed = model(ids, attention_mask=mask)
    assert cache_bytes(freed.past_key_values) < cache_bytes(kept.past_key_values)
    assert_close(freed.logits, kept.logits)


@pytest.mark.parametrize(("name", "options"), [("mistral", {"free_windows": True}), ("ministral", {})])
def test_memory_stops_growing(monkeypatch, name, options):
    monkeypatch.setattr(decoder, "STEP_ROWS", 256)
    config = AutoConfig.for_model(name, **SIZES, sliding_window=24)
    model = patch(AutoModelForCausalLM.from_config(config).eval(), **options)
    short, long = (model(torch.randint(3, 96, (1, n)), logits_to_keep=1).past_key_values for n in (1024, 4096))
    assert cache_bytes(long) == cache_bytes(short)


@pytest.mark.parametrize("records", [False, True])
def test_a_crop_goes_back_only_as_far_as_pages_were_kept(records):
    model, ids = tiny_model("qwen2"), torch.randint(3, 96, (1, 402))
    stock, cache = model(ids).logits, DynamicCache(config=model.config)
    if records:
        cache.activate_past_recording()
    for part in ids.split(400, 1):
        patch(model, free_windows=True)(part, past_key_values=cache)
    if not records:
        with pytest.raises(ValueError, match="cannot be cropped to 100 tokens, only to 272 or more"):
            cache.crop(-302)
        assert cache.get_seq_length() == 402
    kept = 100 if records else 272
    cache.crop(kept - 402)
    assert_close(model(ids[:, kept:], past_key_values=cache).logits, stock[:, kept:])


@pytest.mark.parametrize("name", ["mistral", "qwen2"])
def test_by_default_mistral_and_qwen_can_be_cropped_anywhere(name):
    model, ids = tiny_model(name), torch.randint(3, 96, (1, 402))
    stock, cache = model(ids).logits, DynamicCache(config=model.config)
    for part in ids.split(400, 1):
        patch(model)(part, past_key_values=cache)
    cache.crop(-390)
    assert_close(model(ids[:, 12:], past_key_values=cache).logits, stock[:, 12:])


def test_beams_and_drafts_past_freed_pages(monkeypatch):
    monkeypatch.setattr(history, "CROP_ROOM", 0)
    model, assistant, ids = tiny_model("qwen2"), tiny_model("mistral"), torch.randint(3, 96, (1, 200))
    assistant.generation_config.assistant_confidence_threshold = 0
    mask = torch.ones_like(ids)
    beams, greedy = generate(model, ids, mask, num_beams=2), generate(model, ids, mask)
    assert_same_generation(generate(patch(model, free_windows=True), ids, mask, num_beams=2), beams)
    assert_same_generation(generate(model, ids, mask, assistant_model=patch(assistant, free_windows=True)), greedy)
