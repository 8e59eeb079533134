"""The fused RMSNorm, RoPE and projections against transformers' own."""

import pytest
import torch
from tiny_models import assert_same_generation, generate, prompts, tiny_model
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama import modeling_llama
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.qwen3 import modeling_qwen3

from keysift.hf import fusions, patch

triton_layers = pytest.importorskip("keysift.hf.triton_layers")

# Triton's interpreter does not round to bfloat16 as a GPU does.
PLACE, DTYPES = ("cuda", [torch.float16, torch.bfloat16]) if torch.cuda.is_available() else ("cpu", [torch.float16])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 4096), (2, 5, 3, 80)])
def test_rms_norm_differs_only_where_the_order_of_a_sum_tips_a_rounding(shape, dtype):
    norm = modeling_llama.LlamaRMSNorm(shape[-1], eps=0.01).to(PLACE, dtype).requires_grad_(False)
    norm.weight.normal_()
    x = torch.randn(*shape[:-1], 2 * shape[-1]).to(PLACE, dtype)[..., : shape[-1]]
    ours, stock = triton_layers.rms_norm(x, norm.weight, 0.01), norm(x)
    torch.testing.assert_close(ours, stock, atol=0, rtol=2 * torch.finfo(dtype).eps)
    assert (ours != stock).sum() <= x.numel() // 200


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "angles", "columns", "heads", "dim"), [(1, 1, 1, 32, 128), (2, 1, 3, 9, 24), (2, 2, 3, 9, 24)]
)
def test_rope_gives_the_same_bits(batch, angles, columns, heads, dim, dtype):
    q, k = torch.randn(batch, columns, heads + 3, dim).to(PLACE, dtype).transpose(1, 2).split([heads, 3], 1)
    cos, sin = torch.randn(2, angles, columns, dim).to(PLACE, dtype)
    expected = modeling_llama.apply_rotary_pos_emb(q, k, cos, sin)
    torch.testing.assert_close(triton_layers.rotate(q, k, cos, sin), expected, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("dim", "counts", "has_bias"), [(4096, [32, 16, 16], False), (2100, [7, 1, 4], True), (40, [5], True)]
)
@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (2, 2)])
def test_projections_are_rounded_once(tokens, dim, counts, has_bias, dtype):
    x = torch.randn(*tokens, 2 * dim).to(PLACE, dtype)[..., :dim]
    layers = [torch.nn.Linear(dim, count, has_bias, PLACE, dtype).requires_grad_(False) for count in counts]
    ours = triton_layers.project(x, [layer.weight for layer in layers], [layer.bias for layer in layers])
    for result, layer in zip(ours, layers, strict=True):
        assert result.dtype == dtype
        torch.testing.assert_close(
            result.double(), layer.double()(x.double()), atol=1e-6, rtol=torch.finfo(dtype).eps / 2
        )


@pytest.mark.skipif(PLACE == "cuda", reason="the GPU has a test of its own")
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_model_gives_the_same_logits_through_the_interpreted_kernels(name, monkeypatch):
    model, (ids, mask), used = patch(tiny_model(name, num_hidden_layers=1)), prompts(3), []
    expected, launched = generate(model, ids, mask, 2), fusions._launched
    monkeypatch.setattr(fusions, "_fusible", lambda *tensors: True)
    monkeypatch.setattr(fusions, "_launched", lambda name, *arguments: used.append(name) or launched(name, *arguments))
    assert_same_generation(generate(model, ids, mask, 2), expected)
    assert (used.count("rotate"), used.count("project")) == (2, 8)


def test_only_the_same_arithmetic_is_replaced():
    assert fusions.is_rms_norm(modeling_qwen3.Qwen3RMSNorm(8))
    assert not fusions.is_rms_norm(modeling_gemma2.Gemma2RMSNorm(8))
    assert not fusions.is_rms_norm(modeling_olmo2.Olmo2RMSNorm(8))  # it multiplies by the weight before it rounds
    kinds = (modeling_gemma2.Gemma2Attention, modeling_cohere.CohereAttention)
    assert fusions.rope_sources([object.__new__(kind) for kind in kinds]) == [modeling_gemma2.__name__]


def test_a_models_module_gets_its_own_rope_back():
    stock = modeling_llama.apply_rotary_pos_emb
    model = patch(tiny_model("llama"))
    model(prompts(5)[0])
    with pytest.raises(IndexError):
        model(torch.tensor([[1000]]))
    assert modeling_llama.apply_rotary_pos_emb is stock
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.gpu
def test_a_model_uses_each_and_goes_on_without_them_if_they_cannot_be_built(monkeypatch):
    model, (ids, _), used = patch(tiny_model("qwen3").to("cuda", torch.float16)), prompts(20, device="cuda"), set()
    launched = fusions._launched
    monkeypatch.setattr(fusions, "_launched", lambda name, *arguments: used.add(name) or launched(name, *arguments))
    fused = model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits
    assert used == {"rms_norm", "rotate", "project"}

    monkeypatch.setattr(fusions, "_is_broken", False)
    monkeypatch.setattr(triton_layers, "_rms_norm", None)
    with pytest.warns(UserWarning, match="the model's own RMSNorm"):
        plain = model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits
    assert (fused - plain).norm() < 2**-7 * plain.norm()
