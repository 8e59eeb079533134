"""Random models of every family that `keysift.hf` patches, so small that 70 tokens are well past their top-k."""

import torch
import transformers
from transformers import AutoModelForCausalLM

K = 16
VOCABULARY = 96
INDEXED = ["deepseek", "glm", "qwen4"]
LLAMA_LIKE = ["llama", "mistral", "qwen2", "qwen3"]
ONLY_FULL_ATTENTION = {"layer_types": ["full_attention"] * 3, "ple_layer_ids": []}  # for qwen4

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # so that attention is peaked, and a wrong selection shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Many index heads, as the ReLU of a few leaves ties at zero, which stock breaks in no fixed way.
_MLA = {
    "num_key_value_heads": 4,
    "intermediate_size": 32,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": K,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 32}
_QSA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "num_hidden_layers": 3,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": K,
    "indexer_compress_ratio": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "hc_count": 2,
    "hc_lowrank": 8,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
}
_GQA = {"intermediate_size": 32, "head_dim": 32}
_CONFIGS = {
    "deepseek": ("DeepseekV32Config", {**_MLA, "rope_parameters": _YARN, "max_position_embeddings": 128}),
    "glm": ("GlmMoeDsaConfig", {**_MLA, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
    "qwen4": ("Qwen4ExpTextConfig", _QSA),
    "llama": ("LlamaConfig", _GQA),
    "mistral": ("MistralConfig", {**_GQA, "sliding_window": 40}),
    "qwen2": ("Qwen2Config", {**_GQA, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("Qwen3Config", _GQA),
    "gemma2": (
        "Gemma2Config",
        {**_GQA, "sliding_window": 40, "attn_logit_softcapping": 4.0, "query_pre_attn_scalar": 9},
    ),
    "gpt_oss": ("GptOssConfig", {**_GQA, "sliding_window": 40, "num_local_experts": 2, "num_experts_per_tok": 2}),
}


def tiny_config(name, **changes):
    kind, settings = _CONFIGS[name]
    settings = {**_COMMON, **settings, **changes}
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, **settings.get("rope_parameters", {})}
    return getattr(transformers, kind)(**settings)


def randomized(model):
    """Norms start as ones and biases as zeros, which would hide one that is left out."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
        # The padding token's embedding starts as zeros, so all its scores would tie if it were generated.
        model.get_input_embeddings().weight[0].normal_(std=0.2)
    return model.eval()


def tiny_model(name, **changes):
    torch.manual_seed(0)
    return randomized(AutoModelForCausalLM.from_config(tiny_config(name, **changes)))


def prompts(*lengths, device="cpu"):
    """`input_ids` and `attention_mask` of a left-padded batch. No token repeats nearby, as that would tie scores."""
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    ids = torch.stack([torch.randperm(VOCABULARY - 3).repeat(3)[: max(lengths)] + 3 for _ in lengths])
    return (ids * mask).to(device), mask.long().to(device)


def generate(model, ids, mask, tokens=6, **options):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, **options}
    return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, min_new_tokens=tokens, **options)


def assert_close(actual, expected):
    """Float32 rounding, on logits of about 1. One wrongly selected token moves them by a thousand times as much."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
