"""Prefill time, decode time and peak memory of patched models against stock transformers, on a GPU.

    python benchmarks/model_speed.py [--models llama deepseek qwen] [--settings NAME ...] [--lengths N ...]
        [--batch B] [--decode-only]

Each model has random bfloat16 weights. Llama has the whole shape of Llama-3-8B. The others have their real attention
geometry, few layers and a small MLP. Times are by the wall clock, through a second `generate`: kernels are
built by then, but a patched model's capture of its graph is part of its decode time.
"""

import argparse
import functools
import gc
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import keysift

LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
}
SMALL = {"vocab_size": 1024, "eos_token_id": 2}
QWEN = {
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "num_experts": 2,
    "num_experts_per_tok": 1,
}
TOKENS = 256
# Where a prompt is this short, no model selects, so rounding alone parts a patched model from stock.
CHECKED_LENGTH = 512
MOST_ERROR = 0.1  # of the logits' norm. Unrelated logits differ by 1.4.


class Setting(NamedTuple):
    patch: dict | None = None  # None is the stock model
    generate: dict | None = None
    tokens: int = TOKENS  # fewer where they are slow, and there is no capture to spread over them
    longest: int = 1 << 20


class Model(NamedTuple):
    config: transformers.PreTrainedConfig
    lengths: list[int]
    settings: dict[str, Setting]


COMPILED = Setting(generate={"cache_implementation": "static"})  # `generate` then compiles
MODELS = {
    "llama": Model(
        transformers.LlamaConfig(**LLAMA),
        [8192, 32768],
        {
            "stock, compiled": COMPILED,
            "stock": Setting(tokens=16),
            "exact": Setting({}),
            "sketch": Setting({"selector": "sketch"}),
            "exact, no graph": Setting({"cuda_graphs": False}, tokens=16, longest=8192),
        },
    ),
    "deepseek": Model(
        transformers.DeepseekV32Config(**SMALL, num_hidden_layers=4, first_k_dense_replace=4, intermediate_size=1024),
        [8192, 131072],
        {
            "stock": Setting(tokens=16, longest=8192),  # it is out of memory by 11,264 tokens
            "exact": Setting({}),
            "hisa": Setting({"selector": "hisa"}),
            "exact, fp8": Setting({"kv_dtype": "fp8"}),
        },
    ),
    "qwen": Model(
        transformers.Qwen4ExpTextConfig(**SMALL, **QWEN),
        [4096, 131072],
        {
            "stock": Setting(tokens=8, longest=4096),  # it loops over queries in Python
            "exact": Setting({}),
            "exact, int8": Setting({"kv_dtype": "int8"}),
        },
    ),
}


class FirstToken(transformers.LogitsProcessor):
    """Notes when the prefill ends."""

    at = None

    def __call__(self, ids, scores):
        if self.at is None:
            self.at = now()
        return scores


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


def build(config, device="cuda"):
    torch.manual_seed(0)
    config.max_position_embeddings = 1 << 18
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.lm_head.weight.data[config.eos_token_id] = 0  # so that no answer ends early
    return model


def prompt(model, shape):
    """`shape` is the batch size and the length."""
    generator = torch.Generator().manual_seed(shape[1])
    return torch.randint(3, model.config.get_text_config().vocab_size, shape, generator=generator).to(model.device)


def generate(model, ids, setting, **options):
    options = {"max_new_tokens": setting.tokens, "do_sample": False, **(setting.generate or {}), **options}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)


def apply(model, setting):
    return keysift.hf.unpatch(model) if setting.patch is None else keysift.hf.patch(model, **setting.patch)


def check_against_stock(model, setting):
    """Decodes a few tokens, and compares their logits with those that stock gives the same text."""
    ids = prompt(model, (1, CHECKED_LENGTH))
    ours = generate(apply(model, setting), ids, Setting(tokens=5), output_logits=True, return_dict_in_generate=True)
    stock = keysift.hf.unpatch(model)(ours.sequences[:, :-1], logits_to_keep=5).logits[0].float()
    error = ((torch.cat(ours.logits) - stock).norm(dim=1) / stock.norm(dim=1)).max()
    if not error < MOST_ERROR:
        raise RuntimeError(f"with {setting.patch}, the logits differ from stock's by {error:.3f} of their norm")


def measure(model, ids, setting, **options):
    """The new tokens, prefill seconds, seconds for each later token, and peak bytes with the weights."""
    torch.cuda.reset_peak_memory_stats()
    first, start = FirstToken(), now()
    tokens = generate(model, ids, setting, logits_processor=[first], **options)[0, ids.shape[1] :]
    end = now()
    if len(tokens) != setting.tokens:
        raise RuntimeError(f"the answer ended after {len(tokens)} tokens")
    return tokens, first.at - start, (end - first.at) / (len(tokens) - 1), torch.cuda.max_memory_allocated()


@functools.lru_cache(1)
def compile_stock(model, shape):
    """A static cache's size is compiled in, so this takes the whole answer."""
    torch.compiler.reset()  # or a second length would be compiled for dynamic shapes
    vars(model).pop("_previous_max_cache_length", None)  # or `generate` would keep a longer prompt's size
    generate(keysift.hf.unpatch(model), prompt(model, shape), COMPILED)


def warm_up(model, shape, setting):
    apply(model, setting)
    if setting is COMPILED:
        compile_stock(model, shape)
    else:
        generate(model, prompt(model, shape), Setting(tokens=4))


def random_cache(model, shape, is_static):
    """For a stock model, whose time does not depend on what is cached, and whose long prefills take minutes."""
    config, (batch, length) = model.config, shape
    cache = transformers.DynamicCache(config=config)
    if is_static:
        cache = transformers.StaticCache(config=config, max_cache_len=length + 2 * TOKENS)
    for layer in range(config.num_hidden_layers):
        size = (2, batch, config.num_key_value_heads, length - 1, config.head_dim)
        cache.update(*torch.randn(size, dtype=model.dtype, device=model.device), layer)
    return cache


def decoding(model, shape, setting):
    """A prompt with a few tokens generated, and the options that continue from its cache."""
    options = {} if setting.patch is not None else {"past_key_values": random_cache(model, shape, setting is COMPILED)}
    first = generate(
        apply(model, setting), prompt(model, shape), Setting(tokens=4), return_dict_in_generate=True, **options
    )
    return first.sequences, {"past_key_values": first.past_key_values}


def row(model, shape, name, setting, prefilled=None):
    """With what `decoding` gives, there is no prefill to time."""
    (ids, options), eager = prefilled or (prompt(model, shape), {}), None
    if setting.patch is not None:
        keysift.hf.patch(model, **setting.patch | {"cuda_graphs": False})
        eager = generate(model, ids, Setting(tokens=6), **options)[0, -6:]
        if prefilled:
            options["past_key_values"].crop(-6)
    if prefilled:
        apply(model, setting)
        setting = Setting(tokens=16) if setting is COMPILED else setting  # its static cache has `generate` compile
    else:
        warm_up(model, shape, setting)
    tokens, prefill, decode, peak = measure(model, ids, setting, **options)
    if eager is not None and not torch.equal(tokens[:6], eager):
        raise RuntimeError(f"{name} gives other tokens from a graph than without one, at {shape[1]} tokens")
    figures = f"{decode * 1e3:.2f} | {len(ids) / decode:.0f} | {peak / 2**30:.1f}"
    return f"| {shape[1]} | {name} | {'' if prefilled else round(prefill * 1e3)} | {figures} |"


def wait_for(gate):
    torch.cuda.empty_cache()
    print(f"waiting for {gate}", flush=True)
    while not gate.exists():
        time.sleep(0.1)


def table(config, lengths, settings, gate=None, batch=1, decode_only=False):
    model = build(config)
    rows = [((batch, length), *each) for length in lengths for each in settings.items() if length <= each[1].longest]
    for setting in settings.values():
        if setting.patch is not None:
            check_against_stock(model, setting)
    if gate is not None and not decode_only:
        for shape, _, setting in reversed(rows):
            if setting.patch is not None or setting is COMPILED:
                warm_up(model, shape, setting)
        wait_for(gate)
    print("| Tokens | Setting | Prefill, ms | Decode, ms a token | Tokens a second | Peak GiB |")
    print("| ---: | --- | ---: | ---: | ---: | ---: |")
    for shape, name, setting in rows:
        prefilled = decoding(model, shape, setting) if decode_only else None
        if gate is not None and decode_only:
            wait_for(gate)
        print(row(model, shape, name, setting, prefilled), flush=True)
        del prefilled
        if decode_only:
            torch.compiler.reset()  # its graphs hold gigabytes, which the next setting's prefill needs
            gc.collect()
        torch.cuda.empty_cache()
    compile_stock.cache_clear()  # it holds the model


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = sorted({name for model in MODELS.values() for name in model.settings})
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--settings", nargs="+", choices=names, default=names)
    parser.add_argument("--lengths", nargs="+", type=int, help="of the prompt; by default each model's own")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--decode-only", action="store_true", help="for llama: prefill once, and stock not at all")
    parser.add_argument(
        "--wait-for", type=Path, help="compile, and time once this file exists, so that runs can overlap"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in arguments.models:
        print(f"\n{name}\n")
        config, lengths, settings = MODELS[name]
        settings = {name: each for name, each in settings.items() if name in arguments.settings}
        table(
            config, arguments.lengths or lengths, settings, arguments.wait_for, arguments.batch, arguments.decode_only
        )
        gc.collect()  # or the next model's peak would count this one


if __name__ == "__main__":
    main()
