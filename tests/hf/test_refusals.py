"""What a patched model cannot do raises an error that says so."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from gradients import checkpointed
from tiny_models import ONLY_FULL_ATTENTION, assert_close, generate, prompts, tiny_model
from transformers import DynamicCache

import keysift
from keysift.hf import cache_bytes, decoder, patch, unpatch


def test_keysift_imports_without_transformers():
    code = "import sys; sys.modules['transformers'] = None; import keysift; keysift.hf.patch(None)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: keysift.hf needs transformers" in result.stderr


@pytest.mark.parametrize("version", ["4.57.1", "5.16.2", "6.0.0.dev0"])
def test_an_unsupported_version(version, monkeypatch):
    model = tiny_model("llama")
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ImportError, match=f"transformers is {version}"):
        patch(model)


def test_unsupported_models():
    with pytest.raises(TypeError, match="model is a str"):
        patch("gpt2")
    with pytest.raises(NotImplementedError, match="model is a BloomModel, which has no decoder"):
        patch(transformers.BloomModel(transformers.BloomConfig(n_layer=1, hidden_size=8, vocab_size=8)))
    with torch.device("meta"), pytest.raises(NotImplementedError, match="attends to an encoder"):
        patch(transformers.BartModel(transformers.BartConfig(encoder_layers=1, decoder_layers=1)))
    with pytest.raises(NotImplementedError, match="has 2 decoders"):
        patch(torch.nn.ModuleList([tiny_model("llama"), tiny_model("qwen3")]))
    model = tiny_model("deepseek")
    model.model.layers[1].self_attn.sinks = torch.nn.Parameter(torch.zeros(4))
    with pytest.raises(NotImplementedError, match="does not know: sinks"):
        patch(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_cache_of_a_model_with_other_layers():
    ids, _ = prompts(5)
    cache = patch(tiny_model("llama"))(ids).past_key_values
    with pytest.raises(ValueError, match="no layer with a window of 40"):
        patch(tiny_model("mistral"))(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="nothing for layer 0"):
        patch(tiny_model("deepseek"))(ids, past_key_values=cache)
    assert cache.get_seq_length() == 5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"selector": "fast"}, "selector is 'fast'"),
        ("llama", {"k": 0}, "k is 0"),
        ("llama", {"kv_dtype": torch.int32}, "kv_dtype is torch.int32"),
        ("llama", {"block_size": 16}, "only for selector='hisa'"),
        ("llama", {"selector": "hisa", "block_size": 24}, "power of two"),
        ("llama", {"selector": "hisa", "block_topk": 100}, "block_topk is 100; it must be from 128"),
        ("qwen4", {"selector": "hisa"}, "already selects blocks"),
        ("qwen4", {"k": 10}, "multiple of the indexer's block size, 4"),
    ],
)
def test_a_bad_option_keeps_the_last_patch(name, options, message):
    model, (ids, _) = patch(tiny_model(name), kv_dtype="int8"), prompts(5)
    before = model(ids).logits
    with pytest.raises(ValueError, match=message):
        patch(model, **options)
    assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"output_attentions": True}, NotImplementedError, "output_attentions"),
        ({"is_causal": False}, NotImplementedError, "not causal"),
        ({"attention_mask": torch.ones(1, 1, 4, 10)}, NotImplementedError, r"not \[batch, tokens\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, NotImplementedError, "packed"),
        ({"alibi_slopes": torch.ones(4)}, NotImplementedError, "LlamaAttention gives .* not know: alibi_slopes"),
        ({"attention_mask": torch.ones(1, 4)}, ValueError, r"must be \[1, 10\]"),
        ({"attention_mask": (torch.arange(10) > 0)[None]}, ValueError, "cannot hide or reveal"),
        ({"input_ids": torch.ones(2, 4, dtype=torch.long)}, ValueError, "has 2 sequences"),
        ({"input_ids": None}, ValueError, "exactly one"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(arguments, error, message):
    model, (ids, _) = patch(tiny_model("llama")), prompts(10)
    cache = model(ids[:, :6]).past_key_values
    with pytest.raises(error, match=message):
        model(**{"input_ids": ids[:, 6:], "past_key_values": cache, **arguments})
    assert_close(model(ids[:, 6:], past_key_values=cache).logits, model(ids).logits[:, 6:])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, ValueError, "must rise from 0 to the number of tokens, 4"),
        ({"seq_idx": torch.zeros(4)}, ValueError, r"seq_idx has shape \[4\]"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 2, 4]), "token_type_ids": torch.zeros(1, 4)},
            NotImplementedError,
            "cut token_type_ids",
        ),
    ],
)
def test_packed_documents_that_cannot_be_parted(arguments, error, message):
    with pytest.raises(error, match=message):
        patch(tiny_model("llama"))(prompts(4)[0], **arguments)


@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_a_static_cache(name):
    with pytest.raises(NotImplementedError, match="StaticCache"):
        generate(patch(tiny_model(name)), *prompts(5), cache_implementation="static")


def test_caches_do_not_cross_between_patches():
    model, (ids, _) = tiny_model("llama"), prompts(5)
    stock = model(ids).past_key_values
    with pytest.raises(ValueError, match="no patched model"):
        cache_bytes(stock)
    with pytest.raises(ValueError, match="filled by an unpatched model"):
        patch(model)(ids, past_key_values=stock)
    ours = model(ids).past_key_values
    with pytest.raises(ValueError, match="filled with selector='exact'"):
        patch(model, selector="hisa")(ids, past_key_values=ours)
    with pytest.raises(ValueError, match=r"now has selector='exact', kv_dtype=torch\.int8"):
        patch(model, kv_dtype="int8")(ids, past_key_values=ours)
    with pytest.raises(ValueError, match="an unpatched model needs a new cache"):
        unpatch(model)(ids, past_key_values=ours)


def test_a_refused_call_leaves_an_empty_cache_to_any_model():
    model, (ids, _) = patch(tiny_model("qwen4")), prompts(5)
    cache = DynamicCache(config=model.config)
    with pytest.raises(NotImplementedError, match="not causal"):
        model(ids, past_key_values=cache, is_causal=False)
    assert torch.equal(unpatch(model)(ids, past_key_values=cache).logits, model(ids).logits)


def failing(owner, name, after=0):
    """Runs out of memory after that many calls."""
    function, calls = getattr(owner, name), iter(range(after))

    def fail(*args, **kwargs):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return function(*args, **kwargs)

    return mock.patch.object(owner, name, fail)


@pytest.mark.parametrize("past", [0, 30])
@pytest.mark.parametrize(
    ("name", "changes", "options", "fault"),
    [
        ("qwen4", {}, {}, (keysift.PagedCache, "grow", 0)),
        ("qwen4", {}, {}, (decoder, "Step", 0)),
        ("qwen4", ONLY_FULL_ATTENTION, {}, (keysift, "sparse_attention", 2)),
        ("deepseek", {}, {"selector": "hisa", "block_size": 4, "block_topk": 7}, (keysift, "sparse_attention", 3)),
        ("llama", {}, {}, (decoder, "joined", 0)),
    ],
    ids=["growing", "before the first step", "in the first step", "in the second step", "after the last step"],
)
def test_a_call_that_runs_out_of_memory_is_undone(name, changes, options, fault, past, monkeypatch):
    monkeypatch.setattr(decoder, "STEP_ROWS", 20)
    model, (ids, _), cache = patch(tiny_model(name, **changes), **options), prompts(70), DynamicCache()
    if past:
        model(ids[:, :past], past_key_values=cache)
    with pytest.raises(torch.OutOfMemoryError), failing(*fault):
        model(ids[:, past:].flip(1).repeat(1, 3), past_key_values=cache)
    assert cache.get_seq_length() == past
    assert_close(model(ids[:, past:], past_key_values=cache).logits, model(ids).logits[:, past:])


def test_a_cache_with_linear_attention_states_that_a_failed_call_left_behind():
    model, (ids, _), cache = patch(tiny_model("qwen4")), prompts(5), DynamicCache()
    with pytest.raises(IndexError):
        model(ids + 1000, past_key_values=cache)
    with pytest.raises(ValueError, match="half written"):
        model(ids, past_key_values=cache)
    cache.reset()
    assert_close(model(ids, past_key_values=cache).logits, model(ids).logits)


def test_training():
    model, (ids, _) = patch(tiny_model("llama", attention_dropout=0.1)), prompts(5)
    loss = model(ids, labels=ids).loss
    with pytest.raises(NotImplementedError, match="no backward"):
        loss.backward()
    with pytest.raises(NotImplementedError, match=r"model\.eval"):
        model.train()(ids)
    with pytest.raises(NotImplementedError, match="a cache under gradient checkpointing"):
        checkpointed(patch(tiny_model("llama"))).train()(ids, past_key_values=DynamicCache())
