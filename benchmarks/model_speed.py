"""Prefill time, decode time and peak memory of patched models against stock transformers, on a GPU.

    python benchmarks/model_speed.py [--models deepseek qwen] [--stock-seconds S]

Each model is one bfloat16 layer with random weights, its real attention geometry and a small MLP. Stock runs at
growing lengths until it is out of memory, or until one prefill takes longer than `--stock-seconds`.
"""

import argparse
import statistics
import time

import torch
import transformers

import keysift

SMALL = {"vocab_size": 1024, "num_hidden_layers": 1, "max_position_embeddings": 1 << 18}
QWEN = {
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
# The config, the lengths to try, and the options of each patched variant.
MODELS = {
    "deepseek": (
        transformers.DeepseekV32Config(**SMALL, intermediate_size=1024),
        [4096, 8192, 11264, 32768, 131072],
        {"exact": {}, "hisa": {"selector": "hisa"}, "exact, fp8": {"kv_dtype": "fp8"}},
    ),
    "qwen": (
        transformers.Qwen4ExpTextConfig(**SMALL, **QWEN),
        [4096, 16384, 65536, 131072],
        {"exact": {}, "exact, int8": {"kv_dtype": "int8"}},
    ),
}
DECODED = 9


def timed(model, ids, cache=None):
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = model(ids, past_key_values=cache, logits_to_keep=1)
    torch.cuda.synchronize()
    return time.perf_counter() - start, output


def measure_once(model, length):
    """Prefill seconds, median seconds for a decoded token, and peak bytes with the weights."""
    torch.cuda.reset_peak_memory_stats()
    prefill, output = timed(model, torch.randint(SMALL["vocab_size"], (1, length), device=model.device))
    steps = []
    for _ in range(DECODED):
        seconds, output = timed(model, output.logits.argmax(-1), output.past_key_values)
        steps.append(seconds)
    if not output.logits.isfinite().all():
        raise RuntimeError(f"the logits at {length} tokens are not finite")
    return prefill, statistics.median(steps), torch.cuda.max_memory_allocated()


def measure(model, length, repeat_under):
    """The first run pays for compiling and for the allocator's growth, so it is repeated unless it is slow."""
    try:
        first = measure_once(model, length)
        return measure_once(model, length) if first[0] < repeat_under else first
    except torch.OutOfMemoryError:
        return None


def print_row(length, name, result, stock):
    cells = "out of memory | | |"
    if result is not None:
        speedup = f"{stock[0] / result[0]:.1f}x" if stock else ""
        cells = f"{result[0] * 1e3:.1f} | {speedup} | {result[1] * 1e3:.2f} | {result[2] / 2**30:.1f}"
    print(f"| {length} | {name} | {cells} |", flush=True)


def build(config, device="cuda"):
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def table(config, lengths, variants, stock_seconds):
    model = build(config)
    print("| Tokens | Attention | Prefill, ms | Against stock | Decode, ms a token | Peak GiB |")
    print("| --- | --- | --- | --- | --- | --- |")
    tries_stock = stock_seconds > 0
    if tries_stock:
        measure_once(model, 256)
    for length in lengths:
        stock = None
        if tries_stock:
            stock = measure(keysift.hf.unpatch(model), length, repeat_under=1)
            print_row(length, "stock", stock, None)
            tries_stock = stock is not None and stock[0] < stock_seconds
            torch.cuda.empty_cache()
        for name, options in variants.items():
            print_row(length, name, measure(keysift.hf.patch(model, **options), length, float("inf")), stock)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stock-seconds", type=float, default=float("inf"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in arguments.models:
        print(f"\n{name}\n")
        table(*MODELS[name], arguments.stock_seconds)


if __name__ == "__main__":
    main()
