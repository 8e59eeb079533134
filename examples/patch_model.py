"""Patch a transformers model: the same tokens, from a paged cache that holds only latents.

The model is a tiny random DeepSeek V3.2, so nothing is downloaded. One from `from_pretrained` is patched the same way.
"""

import torch
from transformers import DeepseekV32Config, DeepseekV32ForCausalLM

import keysift

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = DeepseekV32Config(
    vocab_size=1000,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=8,
    q_lora_rank=64,
    kv_lora_rank=128,
    index_topk=64,
    initializer_range=0.1,
)
model = DeepseekV32ForCausalLM(config).to(device).eval()
prompt = torch.randint(2, 1000, (1, 250), device=device)


def generate():
    result = model.generate(prompt, max_new_tokens=6, do_sample=False, return_dict_in_generate=True)
    return result.sequences[0, prompt.shape[1] :].tolist(), result.past_key_values


print("stock:        ", generate()[0])

keysift.hf.patch(model)  # on a GPU, its decode steps now replay from a CUDA graph
tokens, cache = generate()
print("patched:      ", tokens, f"cache of {keysift.hf.cache_bytes(cache) >> 10} KiB")

keysift.hf.patch(model, kv_dtype="int8")
tokens, cache = generate()
print("patched, int8:", tokens, f"cache of {keysift.hf.cache_bytes(cache) >> 10} KiB")

keysift.hf.unpatch(model)
