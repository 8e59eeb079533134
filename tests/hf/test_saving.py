"""A patched model's cache, saved, pickled or copied, continues as the original does."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from ambient import every_state
from safetensors.torch import load_file
from tiny_models import INDEXED, LLAMA_LIKE, VOCABULARY, K, assert_close, generate, prompts, randomized, tiny_model

import keysift
from keysift.cli.generator import mix
from keysift.hf import cache_bytes, load_cache, patch, save_cache

STORED = Path(__file__).parents[1] / "stored" / "model-cache-1.safetensors"
pytestmark = pytest.mark.large


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def through_file(model, cache, path):
    save_cache(cache, path)
    return load_cache(model, path)


def through_torch(model, cache, path):
    torch.save(cache, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


COPIERS = {
    "file": through_file,
    "torch": through_torch,
    "pickle": lambda model, cache, path: pickle.loads(pickle.dumps(cache)),
    "deepcopy": lambda model, cache, path: copy.deepcopy(cache),
}


def hybrid_model():
    """Each layer has a Mamba state beside its attention."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "mamba_n_heads": 4, "mamba_d_ssm": 32}
    config = transformers.FalconH1Config(**sizes, **heads, mamba_d_state=8, mamba_chunk_size=16, initializer_range=0.2)
    return randomized(transformers.FalconH1ForCausalLM(config))


def started(model, *lengths):
    """A cache that has been decoded from, with the tokens and the mask that continue it."""
    ids, mask = prompts(*lengths, device=model.device)
    result = generate(model, ids, mask, 4)
    return result.past_key_values, result.sequences, torch.nn.functional.pad(mask, (0, 4), value=1)


def assert_continue_alike(model, caches, ids, mask):
    expected, *others = [generate(model, ids, mask, past_key_values=cache) for cache in caches]
    for actual in others:
        assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.unpoisoned
@pytest.mark.parametrize("name", [*INDEXED, *LLAMA_LIKE, "hybrid"])
def test_every_kind_of_copy_continues_as_the_original(device, name, path):
    model = patch((hybrid_model() if name == "hybrid" else tiny_model(name)).to(device), k=K)
    cache, ids, mask = started(model, 70, 45)
    copies = [copier(model, cache, path) for copier in COPIERS.values()]
    assert {cache_bytes(each) for each in copies} == {cache_bytes(cache)}
    for loaded, layer in zip(copies[0].layers, cache.layers, strict=True):
        assert vars(loaded).get("cumulative_length_linear") == vars(layer).get("cumulative_length_linear")
    assert_continue_alike(model, [cache, *copies], ids, mask)


@pytest.mark.parametrize("copier", COPIERS.values(), ids=list(COPIERS))
@pytest.mark.parametrize(("name", "kv_dtype"), [("llama", "int8"), ("deepseek", "fp8")])
def test_a_quantised_cache_with_pooled_keys(copier, name, kv_dtype, path):
    model = patch(tiny_model(name), k=K, kv_dtype=kv_dtype, selector="hisa", block_size=4)
    cache, ids, mask = started(model, 70)
    assert_continue_alike(model, [copier(model, cache, path), cache], ids, mask)


def test_a_file_has_only_the_pages_that_a_window_still_holds(path):
    model = patch(tiny_model("qwen2"), k=K, free_windows=True)
    ids = torch.randint(3, VOCABULARY, (1, 600))
    cache = generate(model, ids, torch.ones_like(ids), 2).past_key_values
    loaded = through_file(model, cache, path)
    assert [len(load_file(path)[name]) for name in ("full.pages", "window40.pages")] == [10, 4]
    with pytest.raises(ValueError, match="cannot be cropped"):
        loaded.crop(-500)
    for each in (cache, loaded):
        each.crop(-20)
    assert_continue_alike(model, [cache, loaded], ids, torch.ones_like(ids))


def test_beams_share_their_pages_in_the_file(path):
    model = patch(tiny_model("llama"), k=K)
    cache, ids, mask = started(model, 70)
    cache.batch_repeat_interleave(3)
    loaded = through_file(model, cache, path)
    assert len(load_file(path)["full.pages"]) == 2
    assert_continue_alike(model, [cache, loaded], ids.repeat(3, 1), mask.repeat(3, 1))


def test_recurrent_layers_that_record_their_past(path):
    model, (ids, mask) = patch(hybrid_model(), k=K), prompts(30)
    plain, recording = (transformers.DynamicCache(config=model.config) for _ in range(2))
    recording.activate_past_recording()
    for cache in (plain, recording):
        model(ids[:, :-1], past_key_values=cache)
    loaded = through_file(model, recording, path)
    assert_close(*[generate(model, ids, mask, past_key_values=cache).logits for cache in (loaded, plain)])


@every_state
def test_a_cache_loaded_under_any_defaults_continues_outside_them(state, path):
    model = patch(tiny_model("llama"), k=K)
    cache, ids, mask = started(model, 70)
    with state():
        loaded = through_file(model, cache, path)
    assert_continue_alike(model, [cache, loaded], ids, mask)


def fixed_model():
    """One with a window, whose weights are the same in every release of torch and transformers."""
    model = tiny_model("qwen2", head_dim=8, num_key_value_heads=1)
    for number, (_, weight) in enumerate(sorted(model.named_parameters())):
        weight.data = (mix(torch.arange(weight.numel()), number) % 64 / 64 - 0.5).view_as(weight) + (weight.ndim == 1)
    return patch(model, k=K)


def test_the_stored_file_of_version_1_loads():
    model, ids = fixed_model(), torch.arange(3, 54)[None]
    cache = load_cache(model, STORED)
    assert cache.get_seq_length() == 50
    model(ids[:, :50], past_key_values=(fresh := transformers.DynamicCache()), logits_to_keep=1)
    assert_close(*[model(ids[:, 50:], past_key_values=each).logits for each in (cache, fresh)])


def other_weights():
    model = tiny_model("llama")
    for weight in model.parameters():
        weight.data *= 1.01
    return patch(model)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: patch(tiny_model("qwen3")), 'another model: its model_type is "llama", and the model\'s is "qwen3"'),
        (
            lambda: patch(tiny_model("llama", num_key_value_heads=4)),
            "its num_key_value_heads is 2, and the model's is 4",
        ),
        (lambda: patch(tiny_model("llama", num_hidden_layers=1)), "its num_hidden_layers is 2"),
        (lambda: patch(tiny_model("llama", rope_parameters={"rope_theta": 5e5})), "its rope_parameters is"),
        (other_weights, "filled with other weights in embed_tokens.weight"),
        (lambda: patch(tiny_model("llama").bfloat16()), 'its dtype is "float32", and the model.s is "bfloat16"'),
        (lambda: patch(tiny_model("llama"), kv_dtype="int8"), "other options of patch: its kv_dtype"),
        (lambda: patch(tiny_model("llama"), selector="hisa"), 'its selector is "exact"'),
        (lambda: tiny_model("llama"), "model is not patched"),
    ],
)
def test_a_file_for_another_model_is_refused_by_name(other, message, path):
    save_cache(started(patch(tiny_model("llama")), 20)[0], path)
    with pytest.raises(ValueError, match=message):
        load_cache(other(), path)


def test_a_geometry_that_the_config_does_not_show_is_refused(path):
    model, wider = tiny_model("llama"), tiny_model("llama", num_key_value_heads=4)
    wider.config.num_key_value_heads = 2
    save_cache(started(patch(model), 20)[0], path)
    with pytest.raises(ValueError, match=r"another geometry: .* is \[64, 2, 32\], and the model's is \[64, 4, 32\]"):
        load_cache(patch(wider), path)


def test_the_same_model_from_its_folder_takes_the_file_with_any_k(path, tmp_path):
    model = patch(tiny_model("llama"))
    cache, ids, mask = started(model, 70)
    save_cache(cache, path)
    model.save_pretrained(tmp_path / "model")
    again = patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), k=K)
    assert_continue_alike(again, [cache, load_cache(again, path)], ids, mask)


def test_damaged_and_foreign_files_are_refused(path):
    model = patch(tiny_model("qwen4"))
    save_cache(started(model, 20)[0], path)
    with pytest.raises(ValueError, match=r"'keysift-model-cache', and not one that PagedCache\.save wrote"):
        keysift.PagedCache.load(path)
    whole = path.read_bytes()
    for at in range(200, len(whole), len(whole) // 20):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(ValueError, match=r"is damaged|is cut off"):
            load_cache(model, path)
    keysift.PagedCache(1).save(path)
    with pytest.raises(ValueError, match=r"not one that keysift\.hf\.save_cache wrote"):
        load_cache(model, path)


def test_a_cache_that_cannot_be_continued_is_not_saved(path):
    model = patch(tiny_model("qwen4"))
    with pytest.raises(ValueError, match="that no patched model has filled"):
        save_cache(transformers.DynamicCache(), path)
    cache, ids, _ = started(model, 20)
    model.model.layers[-1].register_forward_hook(lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(ids[:, -1:], past_key_values=cache)
    with pytest.raises(ValueError, match="half written"):
        save_cache(cache, path)
    cache.reset()
    with pytest.raises(ValueError, match="has no tokens"):
        save_cache(cache, path)
    assert not path.exists()


def test_sketches_are_kept_and_belong_to_their_selector(path):
    model = patch(tiny_model("qwen2"), selector="sketch", k=K, kv_dtype="int8")
    cache, ids, mask = started(model, 70, 45)
    assert_continue_alike(model, [cache, *(copier(model, cache, path) for copier in COPIERS.values())], ids, mask)
    with pytest.raises(ValueError, match='its selector is "sketch"'):
        load_cache(patch(model, k=K, kv_dtype="int8"), path)
