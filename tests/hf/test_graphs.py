"""Decoding from a graph gives what decoding eagerly does. On the CPU, taped.py stands in for CUDA's graphs."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
from taped import Counts
from tiny_models import K, assert_close, assert_same_generation, generate, prompts, tiny_model
from transformers import DynamicCache

from keysift.hf import graphs, history, patch
from keysift.hf.cache_layers import history_of
from keysift.hf.obstacles import Weights

pytestmark = pytest.mark.filterwarnings("error:keysift decodes", "ignore:keysift computed")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture
def counts(monkeypatch):
    return Counts(monkeypatch)


def twins(name, place, changes=None, **options):
    """A model that captures, and one that does not."""
    models = [tiny_model(name, **changes or {}).to(place) for _ in range(2)]
    for model in models:
        if "grouped_mm" in model.get_experts_implementation().values():
            model.set_experts_implementation("batched_mm")  # as `generate` does on a GPU
    return patch(models[0], **options), patch(models[1], cuda_graphs=False, **options)


class Pair:
    """Makes each call of both models, and compares their logits."""

    def __init__(self, name, place, length=30, changes=None, **options):
        self.models, self.place = twins(name, place, changes, **{"k": K, **options}), place
        self.caches = [DynamicCache(), DynamicCache()]
        self.mask = torch.ones(2, 0, dtype=torch.long, device=place)
        self.feed(*prompts(length, length - 9, device=place))

    @torch.no_grad()
    def feed(self, ids, mask, **arguments):
        self.mask = torch.cat([self.mask, mask], 1)
        ours, eager = (
            model(ids, attention_mask=self.mask, past_key_values=cache, **arguments)
            for model, cache in zip(self.models, self.caches, strict=True)
        )
        assert list(ours) == list(eager)
        assert_close(ours.logits[mask == 1], eager.logits[mask == 1])
        return ours, eager

    def decode(self, tokens=1, **arguments):
        ids = torch.randperm(93, device=self.place).repeat(9)[: tokens * len(self.mask)].view(tokens, -1, 1) + 3
        return [self.feed(each, torch.ones_like(each), **arguments) for each in ids]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen2", {"k": K}),
        ("qwen2", {"k": K, "selector": "sketch"}),
        ("mistral", {"k": K, "selector": "hisa", "block_size": 4, "block_topk": 7}),
        ("deepseek", {"kv_dtype": "fp8"}),
        ("gemma2", {"k": K}),
        ("gpt_oss", {"k": K}),
        ("glm", {}),
        ("qwen4", {}),
    ],
)
def test_generate_replays_and_gives_the_eager_tokens(name, options, place, counts):
    (model, eager), (ids, mask) = twins(name, place, **options), prompts(58, 33, device=place)
    assert_same_generation(generate(model, ids, mask, 10), generate(eager, ids, mask, 10))
    assert (counts.captures, counts.replays) == (1, 8)  # after the prefill and one rehearsal


@pytest.mark.parametrize("name", ["llama", "qwen4"])
def test_beams_keep_their_graph(name, place, counts):
    (model, eager), (ids, mask) = twins(name, place, k=K), prompts(30, 21, device=place)
    assert_same_generation(*[generate(each, ids, mask, 8, num_beams=3) for each in (model, eager)])
    assert counts.captures <= 2
    assert counts.replays == 6


def test_a_context_that_grows_past_k_its_pages_and_its_capacity(place, counts, monkeypatch):
    monkeypatch.setattr(history, "DECODE_ROOM", 0)
    monkeypatch.setattr(graphs, "SHORTEST", 0)
    pair = Pair("qwen2", place, 10)
    pair.decode(10)
    assert counts.captures == 2
    pages = history_of(pair.caches[0]).pages[None]
    pair.feed(*prompts(232, 232, device=place))
    pair.decode(8)
    assert counts.captures == 4  # the pages had moved, and then the length passed 256
    pages.grow(1)
    pair.decode(2)
    assert (counts.captures, counts.replays) == (5, 17)


def test_a_window_frees_its_pages_under_a_graph(place, counts, monkeypatch):
    monkeypatch.setattr(history, "CROP_ROOM", 0)
    pair = Pair("mistral", place, 120, {"num_hidden_layers": 1}, free_windows=True)
    pages = history_of(pair.caches[0]).pages[40]
    pair.decode(3)
    pair.decode(72)
    assert (counts.captures, pages.num_pages - pages.free_pages) == (1, 2 + 1)  # of 4 + 3


def test_crops_new_batches_padding_and_copies(place, counts):
    pair = Pair("qwen2", place)
    pair.decode(4)
    for cache in pair.caches:
        cache.crop(-6)
    pair.mask = pair.mask[:, :-6]
    pair.decode(2)
    pair.feed(torch.tensor([[5], [0]], device=place), torch.tensor([[1], [0]], device=place))
    pair.decode(2)
    assert (counts.captures, counts.replays) == (1, 7)

    rows = torch.tensor([1, 0, 1], device=place)
    for cache in pair.caches:
        cache.batch_select_indices(rows)
    pair.mask = pair.mask[rows]
    pair.decode(3)
    original, pair.caches[0] = pair.caches[0], copy.deepcopy(pair.caches[0])
    pair.decode(2)
    assert original.get_seq_length() == pair.caches[0].get_seq_length() - 2
    torch.save(pair.caches[0], file := io.BytesIO())
    pair.caches[0] = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    pair.decode(2)
    assert counts.replays == 13


def test_results_are_never_overwritten_though_caches_take_turns(place, counts):
    first, second = Pair("llama", place), Pair("llama", place, 44)
    second.models, results = first.models, []
    for _ in range(4):
        results += first.decode(output_hidden_states=True) + second.decode(output_hidden_states=True)
    assert (counts.captures, counts.replays) == (2, 7)
    for ours, eager in results:
        assert_close([ours.logits, *ours.hidden_states], [eager.logits, *eager.hidden_states])


def test_new_weights_are_followed(place, counts):
    pair = Pair("llama", place)
    pair.decode(3)
    for model in pair.models:
        weight = model.model.layers[0].mlp.up_proj.weight
        weight.data = 2 * weight.data
    pair.decode(3)
    assert counts.replays == 4 or place == "cpu"  # none read the freed weight; the stand-in keeps it alive
    for model in pair.models:
        model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    pair.decode(3)
    assert counts.captures == 3


def test_freed_weights_are_noticed_without_a_look_at_each():
    layer = torch.nn.Linear(4, 4)
    weights = Weights(layer)
    gc.collect()
    assert not weights.have_gone
    layer.weight.data = layer.weight.data.clone()
    assert weights.have_gone


def test_modes_of_pytorch_may_change_between_tokens(place, counts):
    pair = Pair("llama", place, k=64)
    with torch.inference_mode():
        pair.decode(3)
    pair.decode(3)
    for _ in range(3):
        with torch.autocast(place, torch.bfloat16):
            pair.decode()
    assert counts.captures == 3


def test_a_graph_keeps_no_cache_alive_and_a_copy_of_the_model_has_its_own(place, counts):
    pair = Pair("llama", place)
    pair.decode(3)
    pair.models = copy.deepcopy(pair.models[0]), pair.models[1]
    pair.decode(3)
    assert counts.captures == 2
    models, keys = pair.models, weakref.ref(history_of(pair.caches[0]).pages[None][0, "k"].data)
    gc.disable()
    try:
        del pair
        assert keys() is None, models
    finally:
        gc.enable()


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def remembers(module, x):
    module.last = getattr(module, "last", 0) + x.mean()
    return x * module.last.cos()


def waits_unseen(module, x):
    """No operator shows it, so the capture itself fails."""
    if x.is_cuda:
        torch.cuda.current_stream().synchronize()
    else:
        x.tolist()
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda module, x: x * x.max().item(), "_local_scalar_dense, which needs the host"),
        (lambda module, x: x * x[x > 0].mean(), "aten.index, which needs the host"),
        (lambda module, x: x * x.flatten().tolist()[0], "needs the host|capture failed"),
        (remembers, "a state that they do not update in place"),
        (waits_unseen, "its capture failed"),
    ],
    ids=["item", "mask", "tolist", "state", "unseen"],
)
def test_a_layer_that_cannot_be_captured_runs_eagerly_and_says_why_once(function, reason, place, counts):
    pair = Pair("llama", place)
    for model in pair.models:
        model.model.layers[1].mlp.act_fn = Wrapped(function)
    with pytest.warns(UserWarning, match=f"without a CUDA graph, because .*({reason})") as caught:
        pair.decode(5)
    assert sum("CUDA graph" in str(each.message) for each in caught) == 1
    assert not counts.replays
    Pair("llama", place).decode(3)  # which also draws random numbers on the device
    assert counts.replays == 2


def test_a_failed_capture_leaves_no_positions_on_qwens_cache(place, counts):
    pair = Pair("qwen4", place)
    for model in pair.models:
        model.model.layers[1].mlp = torch.nn.Sequential(model.model.layers[1].mlp, Wrapped(waits_unseen))
    with pytest.warns(UserWarning, match="its capture failed"):
        pair.decode(4)
    assert not counts.replays


def test_a_hook_is_always_called(place, counts):
    pair, calls = Pair("llama", place), []
    pair.decode(3)
    hook = pair.models[0].model.layers[0].register_forward_hook(lambda *args: calls.append(1))
    with pytest.warns(UserWarning, match="forward hooks"):
        pair.decode(3)
    assert len(calls) == 3
    hook.remove()
    replays = counts.replays
    pair.decode(3)
    assert counts.replays == replays + 2


def test_a_refused_token_leaves_the_graph_usable(place, counts):
    pair = Pair("llama", place)
    pair.decode(3)
    with pytest.raises(ValueError, match="cannot hide or reveal"):
        pair.models[0](torch.ones(2, 1, dtype=torch.long, device=place), past_key_values=pair.caches[0])
    pair.decode(2)
    assert (counts.captures, counts.replays) == (1, 4)


def test_the_cpu_decodes_eagerly_and_says_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generate(patch(tiny_model("llama")), *prompts(20))
    assert not [each for each in caught if "keysift" in str(each.message)]
