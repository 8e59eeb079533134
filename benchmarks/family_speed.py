"""One layer of each sparse model family, patched and stock, on a GPU.

    python benchmarks/family_speed.py [--families NAME ...] [--length N] [--stock-length N]

Each layer has random bfloat16 weights, its config's own attention geometry and a small MLP. It is checked and timed as
in model_speed.py. Stock builds tensors of queries x context, so it runs only the short prompt.
"""

import argparse
import gc

import torch
import transformers
from model_speed import QWEN, SMALL, Setting, check_against_stock, generate, measure, prompt

import keysift

ONE_LAYER = {**SMALL, "pad_token_id": 0, "bos_token_id": 1, "num_hidden_layers": 1, "max_position_embeddings": 1 << 18}
DENSE_MLP = {"mlp_layer_types": ["dense"], "intermediate_size": 1024}
V4 = {"mlp_layer_types": ["moe"], "n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 256}
V4_PRO = {"num_attention_heads": 128, "index_topk": 1024, "o_groups": 16}
SELECTING, COMPRESSING = (
    {"layer_types": [f"{kind}_attention"]} for kind in ("compressed_sparse", "heavily_compressed")
)
# Releases of transformers name a layer with an indexer differently.
IS_RENAMED = "indexed_attention" in transformers.configuration_utils.ALLOWED_LAYER_TYPES
MINIMAX_LAYER = "indexed_attention" if IS_RENAMED else "minimax_m3_sparse"

STOCK, PATCHED = Setting(tokens=8), Setting({})

FAMILIES = {
    "deepseek_v32": ("DeepseekV32Config", {"first_k_dense_replace": 1, "intermediate_size": 1024}),
    "glm_moe_dsa": ("GlmMoeDsaConfig", DENSE_MLP),
    "hy_v4": ("HYV4Config", DENSE_MLP),
    "axk2": ("AXK2Config", DENSE_MLP),
    "glm5_next": ("Glm5NextTextConfig", {**DENSE_MLP, "layer_types": ["full_attention"]}),
    "qwen4_exp": ("Qwen4ExpTextConfig", QWEN),
    "minimax_m3_vl": (
        "MiniMaxM3VLTextConfig",
        {"mlp_layer_types": ["dense"], "dense_intermediate_size": 1024, "layer_types": [MINIMAX_LAYER]},
    ),
    "deepseek_v4-flash": ("DeepseekV4Config", V4 | SELECTING),
    "deepseek_v4-flash-hca": ("DeepseekV4Config", V4 | COMPRESSING),
    "deepseek_v4-pro": ("DeepseekV4Config", V4 | SELECTING | V4_PRO),
}


def build(name, device="cuda"):
    kind, settings = FAMILIES[name]
    config, auto = getattr(transformers, kind)(**ONE_LAYER | settings), transformers.AutoModelForCausalLM
    if name == "glm5_next":  # it comes only inside a model that also takes images
        config = transformers.Glm5NextConfig(text_config=config.to_dict(), vision_config={"depth": 1})
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device(device):
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    model.lm_head.weight.data[SMALL["eos_token_id"]] = 0  # so that no answer ends early
    return model


def prepare(model, lengths):
    """Checks the patched model and builds its kernels. It gives the operations that left a tuned kernel."""
    check_against_stock(model, PATCHED)
    with keysift.explain() as calls:
        for length in lengths:
            ids, few = prompt(model, (1, length)), Setting(tokens=6)
            eager, replayed = (generate(keysift.hf.patch(model, cuda_graphs=each), ids, few) for each in (False, True))
            if not torch.equal(eager, replayed):
                raise RuntimeError(f"a graph gives other tokens than eager decoding, at {length} tokens")
    return sorted({call.name for call in calls if call.reason})


def row(name, model, lengths, untuned):
    def figures(length, setting):
        _, prefill, decode, peak = measure(model, prompt(model, (1, length)), setting)
        return f"{prefill * 1e3:.0f} / {decode * 1e3:.2f} / {peak / 2**30:.1f}"

    generate(keysift.hf.unpatch(model), prompt(model, (1, lengths[0])), Setting(tokens=2))
    stock = figures(lengths[0], STOCK)
    generate(keysift.hf.patch(model), prompt(model, (1, lengths[0])), Setting(tokens=4))
    cells = [stock, *(figures(length, PATCHED) for length in lengths), ", ".join(f"`{each}`" for each in untuned)]
    return f"| `{name}` | {' | '.join(cells)} |"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--length", type=int, default=131072, help="of the long prompt")
    parser.add_argument("--stock-length", type=int, default=4096, help="of the short prompt, which stock runs too")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    short, long = lengths = arguments.stock_length, arguments.length
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("Each cell is prefill ms / decode ms a token / peak GiB.\n")
    print(f"| Model | Stock, {short} tokens | Patched, {short} | Patched, {long} | Not tuned |")
    print("| --- | ---: | ---: | ---: | --- |")
    for name in arguments.families:
        model = build(name)
        print(row(name, model, lengths, prepare(model, lengths)), flush=True)
        del model
        gc.collect()  # or the next layer's peak would count this one
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
