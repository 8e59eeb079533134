"""With default options a patched model is the stock model, within rounding."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from ambient import every_state
from tiny_models import (
    INDEXED,
    LLAMA_LIKE,
    ONLY_FULL_ATTENTION,
    K,
    assert_close,
    assert_same_generation,
    generate,
    prompts,
    randomized,
    tiny_config,
    tiny_model,
)
from transformers import DynamicCache

from keysift.hf import cache_bytes, cpu, decoder, patch, unpatch

every_family = pytest.mark.parametrize("name", INDEXED + LLAMA_LIKE)
each_kind = pytest.mark.parametrize("name", [*INDEXED, "mistral"])


@every_family
def test_logits_of_a_left_padded_batch(name):
    model, (ids, mask) = tiny_model(name), prompts(70, 33, 3)
    stock = model(ids, attention_mask=mask).logits
    assert_close(patch(model)(ids, attention_mask=mask).logits[mask == 1], stock[mask == 1])


@pytest.mark.parametrize("name", INDEXED)
def test_the_tiny_models_are_really_sparse(name):
    model, (ids, _) = tiny_model(name), prompts(70)
    sparse, dense = patch(model)(ids).logits, patch(model, k=72)(ids).logits
    assert_close(sparse[:, :K], dense[:, :K])
    assert (sparse - dense)[0, 2 * K :].abs().amax(1).min() > 0.01


@every_family
def test_greedy_generation_across_a_page_boundary(name):
    model, (ids, mask) = tiny_model(name), prompts(61, 14)
    stock = generate(model, ids, mask)
    assert_same_generation(generate(patch(model), ids, mask), stock)


@each_kind
def test_a_cache_continued_in_chunks(name):
    model, (ids, mask) = tiny_model(name), prompts(70, 45)
    stock, cache, chunks = model(ids, attention_mask=mask).logits, DynamicCache(), []
    patch(model)
    for first, stop in [(0, 7), (7, 30), (30, 31), (31, 66), (66, 70)]:
        chunks.append(model(ids[:, first:stop], attention_mask=mask[:, :stop], past_key_values=cache).logits)
    assert cache.get_seq_length() == 70
    assert_close(torch.cat(chunks, 1)[mask == 1], stock[mask == 1])


@each_kind
def test_a_long_input_runs_in_steps(name, monkeypatch):
    model, (ids, mask) = tiny_model(name), prompts(70, 45)
    outputs = {"output_hidden_states": True, "output_router_logits": name == "qwen4", "use_cache": False}
    stock = model(ids, attention_mask=mask, **outputs)
    monkeypatch.setattr(decoder, "STEP_ROWS", 46)  # 23 columns, so the last step has one
    ours = patch(model)(inputs_embeds=model.get_input_embeddings()(ids), attention_mask=mask, **outputs)
    assert list(ours) == list(stock)
    for actual, expected in zip([ours.logits, *ours.hidden_states], [stock.logits, *stock.hidden_states], strict=True):
        assert_close(actual[mask == 1], expected[mask == 1])
    if name == "qwen4":
        assert_close(ours.router_logits[-1][mask.flatten() == 1], stock.router_logits[-1][mask.flatten() == 1])


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_a_long_dense_prefill_on_the_cpu_equals_a_short_one(kv_dtype, monkeypatch):
    # One layer, as in a second the last bit could round a code the other way.
    model, (ids, mask) = patch(tiny_model("mistral", num_hidden_layers=1), kv_dtype=kv_dtype), prompts(70, 45, 3)
    monkeypatch.setattr(decoder, "STEP_ROWS", 3 * 35)
    expected = model(ids, attention_mask=mask).logits
    monkeypatch.setattr(cpu, "FUSED_ROWS", 16)
    monkeypatch.delattr("keysift.paged_attention")
    assert_close(model(ids, attention_mask=mask).logits, expected)


def test_rope_that_depends_on_the_length_is_not_cut_into_steps(monkeypatch):
    settings = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}
    ids, _ = prompts(70)
    monkeypatch.setattr(decoder, "STEP_ROWS", 20)
    assert_close(patch(tiny_model("llama", **settings))(ids).logits, tiny_model("llama", **settings)(ids).logits)


@each_kind
def test_generate_continues_a_copy_of_a_prompts_cache(name):
    model, (ids, mask) = tiny_model(name), prompts(50)
    stock = generate(model, ids, mask, 3)
    cache = patch(model)(ids[:, :30]).past_key_values
    for _ in range(2):
        assert_same_generation(generate(model, ids, mask, 3, past_key_values=copy.deepcopy(cache)), stock)


@pytest.mark.parametrize("name", ["deepseek", "qwen4", "llama"])
def test_beam_search(name):
    model, (ids, mask) = tiny_model(name), prompts(30, 21)
    stock = generate(model, ids, mask, 5, num_beams=3, num_return_sequences=2)
    assert_same_generation(generate(patch(model), ids, mask, 5, num_beams=3, num_return_sequences=2), stock)


@pytest.mark.parametrize("mode", [{"prefill_chunk_size": 13}, {"use_cache": False}, {"do_sample": True}], ids=str)
def test_other_modes_of_generate(mode):
    model, (ids, mask) = tiny_model("glm"), prompts(30, 21)
    torch.manual_seed(1)
    stock = generate(model, ids, mask, 3, **mode)
    torch.manual_seed(1)
    assert_same_generation(generate(patch(model), ids, mask, 3, **mode), stock)


@pytest.mark.parametrize("chunk", [1, 2])
@every_family
def test_chunks_of_nothing_but_padding_before_anything_is_cached(name, chunk, monkeypatch):
    monkeypatch.setattr(cpu, "FUSED_ROWS", 2)
    model, ids = tiny_model(name), torch.tensor([[0, 0, 5, 6], [0, 0, 0, 7]])
    mask = ids.sign()
    # Whole, as in a chunk of one token stock lets padding into its linear-attention layers.
    stock = generate(model, ids, mask, 2)
    for options in [{}] if name == "qwen4" else [{}, {"selector": "hisa", "sparse_prefill": True}]:
        assert_same_generation(generate(patch(model, **options), ids, mask, 2, prefill_chunk_size=chunk), stock)


def test_speculative_decoding_rolls_back_both_caches():
    model, assistant, (ids, mask) = tiny_model("deepseek"), tiny_model("llama"), prompts(60)
    stock = generate(model, ids, mask, 8)
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 3
    assert_same_generation(generate(patch(model), ids, mask, 8, assistant_model=patch(assistant)), stock)


@pytest.mark.parametrize("name", ["deepseek", "mistral"])
def test_padding_on_the_right_and_in_the_middle(name):
    model, (ids, mask) = tiny_model(name), prompts(70, 70)
    mask[0, 50:] = mask[1, 20:33] = 0
    stock = model(ids, attention_mask=mask).logits
    assert_close(patch(model)(ids, attention_mask=mask).logits[mask == 1], stock[mask == 1])


def test_a_cache_is_cropped_repeated_selected_and_reset():
    model, (ids, mask) = tiny_model("qwen4", **ONLY_FULL_ATTENTION), prompts(70, 45)
    stock = model(ids, attention_mask=mask).logits
    cache = patch(model)(torch.cat([ids[:, :50], ids[:, 50:].flip(1)], 1), attention_mask=mask).past_key_values
    cache.crop(-20)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    rows = [1, 0, 1]
    assert_close(model(ids[rows, 50:], attention_mask=mask[rows], past_key_values=cache).logits, stock[rows, 50:])
    cache.reset()
    assert_close(model(ids[:1], past_key_values=cache).logits, stock[:1])


@every_state
@pytest.mark.parametrize("name", ["deepseek", "qwen4", "qwen2"])
def test_pytorchs_defaults_change_no_logit(name, state, monkeypatch):
    monkeypatch.setattr(cpu, "FUSED_ROWS", 8)
    model = tiny_model(name, **(ONLY_FULL_ATTENTION if name == "qwen4" else {}))
    (ids, mask), rows = prompts(K, 9), torch.tensor([3, 0])

    def logits():
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(rows)
        return model(ids.flip(0)[:, -1:], attention_mask=mask.flip(0), past_key_values=cache).logits

    stock = logits()
    patch(model)
    with state():
        ours, is_autocast = logits(), torch.is_autocast_enabled("cpu")
    if is_autocast:  # the model's own layers then run in float16; every token is selected, so only rounding differs
        assert (ours - stock).norm() < 2**-7 * stock.norm()
    else:
        assert_close(ours, stock)


def test_autocast_does_not_round_a_long_dense_prefill(monkeypatch):
    model, (ids, _), mixed = patch(tiny_model("llama", num_hidden_layers=1)), prompts(40), []
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda module, args: mixed.append(args[0]))
    with torch.autocast("cpu"):
        model(ids)
        monkeypatch.setattr(cpu, "FUSED_ROWS", 8)
        model(ids)
    assert_close(*mixed)


def test_latents_are_absorbed_through_a_layer_with_no_plain_weight():
    model, (ids, _) = tiny_model("deepseek"), prompts(40)
    for layer in model.model.layers:
        project = layer.self_attn.kv_b_proj
        layer.self_attn.kv_b_proj = torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False), project)
    stock = model(ids).logits
    assert_close(patch(model)(ids).logits, stock)


class Halved(torch.Tensor):
    """As torchao's weights do, it holds other numbers than it stands for, and only a linear layer can use it."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is torch.nn.functional.linear else result


def test_latents_are_absorbed_through_a_quantised_weight():
    model, (ids, _) = tiny_model("deepseek"), prompts(40)
    stock = model(ids).logits
    for layer in model.model.layers:
        project = layer.self_attn.kv_b_proj
        project.weight = torch.nn.Parameter((project.weight.detach() / 2).as_subclass(Halved))
    assert_close(patch(model)(ids).logits, stock)


def test_threads_share_a_model():
    model, batches = tiny_model("qwen2"), [prompts(30 + row, 9) for row in range(4)]
    stock = [generate(model, *batch) for batch in batches]
    with ThreadPoolExecutor(4) as threads:
        for ours, expected in zip(
            threads.map(partial(generate, patch(model)), *zip(*batches, strict=True)), stock, strict=True
        ):
            assert_same_generation(ours, expected)
    assert model.config._attn_implementation == "sdpa"


def test_a_patched_model_is_pickled_and_compiled():
    model, (ids, _) = patch(tiny_model("qwen2"), k=K, sparse_prefill=True), prompts(40)
    expected = model(ids).logits
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, expected)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="eager")(ids).logits, expected)


def test_qwen_with_an_image():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen4ExpConfig(
        text_config=tiny_config("qwen4").to_dict(), vision_config={**vision, "patch_size": 2}, image_token_id=1
    )
    model, (ids, mask) = randomized(transformers.Qwen4ExpForConditionalGeneration(config)), prompts(45)
    ids[0, 9:21] = config.image_token_id
    image = {
        "pixel_values": torch.randn(48, 24),
        "image_grid_thw": torch.tensor([[1, 6, 8]]),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
    }
    stock = generate(model, ids, mask, **image)
    assert_same_generation(generate(patch(model), ids, mask, **image), stock)


@each_kind
def test_unpatch_leaves_no_trace(name):
    model, (ids, _) = tiny_model(name), prompts(40)
    stock, config = model(ids).logits, model.config.to_dict()
    attributes = [set(vars(module)) for module in model.modules()]
    assert not torch.equal(patch(patch(model), k=8, kv_dtype="int8")(ids).logits, stock)
    assert model.config.to_dict() == config
    assert torch.equal(unpatch(unpatch(model))(ids).logits, stock)
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize("is_unpatched", [True, False], ids=["unpatched", "collected"])
@each_kind
def test_a_deleted_model_frees_its_weights(name, is_unpatched):
    model = patch(tiny_model(name))
    generate(model, *prompts(30), tokens=2)
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.disable()
    try:
        if is_unpatched:
            unpatch(model)
        del model
        if not is_unpatched:
            gc.collect()
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_copy_of_a_patched_model_stands_alone():
    model, (ids, _) = patch(tiny_model("deepseek")), prompts(40)
    expected, twin = model(ids).logits, copy.deepcopy(model)
    for parameter in unpatch(model).parameters():
        parameter.data.zero_()
    assert torch.equal(twin(ids).logits, expected)
    assert_close(unpatch(twin)(ids).logits, expected)


def test_the_bare_decoder_takes_positional_arguments_and_gives_tuples():
    model, (ids, mask) = tiny_model("llama").model, prompts(20, 20)
    stock, _ = model(ids, mask, return_dict=False)
    hidden, cache = patch(model)(ids, mask, return_dict=False)
    assert_close(hidden, stock)
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize("patches_first", [False, True])
def test_layers_that_accelerate_moves_keep_its_hooks(patches_first, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, (ids, _) = tiny_model("deepseek"), prompts(40)
    stock = model(ids).logits
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    accelerate.dispatch_model(
        patch(model) if patches_first else model, {**places, "model.layers.1": "disk"}, offload_dir=tmp_path
    )
    output = (model if patches_first else patch(model))(ids)
    assert cache_bytes(output.past_key_values)
    assert_close(output.logits, stock)
    assert torch.equal(unpatch(model)(ids).logits, stock)
