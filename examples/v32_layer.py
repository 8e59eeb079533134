"""The attention of a DeepSeek V3.2 layer: an fp8 indexer picks 2048 tokens, and MLA reads only those.

Random tensors stand for the layer's projections. One function serves prefill, decode and a mix of the two.
"""

import torch

import keysift

device = "cuda" if torch.cuda.is_available() else "cpu"
heads, context = (128, 32_768) if device == "cuda" else (16, 4096)
fp8 = torch.float8_e4m3fn

cache = keysift.PagedCache(num_pages=context // 64 + 8, page_size=64, device=device)
index_keys = cache.add_store("index", heads=1, dim=128, dtype=fp8)
latents = cache.add_store("latent", heads=1, dim=512, dtype=fp8, group=128)
rope = cache.add_store("rope", heads=1, dim=64, dtype=torch.bfloat16)
kv = keysift.KVCache(latents, rope=rope)  # with no v, the latents are the values too


def project(rows, *shape):
    return torch.randn(len(rows.ends), *shape, dtype=torch.bfloat16, device=device)


def write(rows):
    keysift.append(index_keys, project(rows, 1, 128), rows, pow2_scale=True)
    keysift.append(latents, project(rows, 1, 512), rows)
    keysift.append(rope, project(rows, 1, 64), rows)


def layer(rows):
    write(rows)
    # ReLU lets a positive factor through, so each query head's scale folds into its weight.
    index_q = keysift.quantize(project(rows, 64, 128), fp8)
    weights = project(rows, 64).float() * index_q.scale[..., 0]
    indices = keysift.select(index_q.data, index_keys, rows, 2048, weights=weights)
    # The key up-projection is absorbed into q, so the scale is that of the original 128 + 64 dimensions.
    return keysift.sparse_attention(project(rows, heads, 512 + 64), kv, rows, indices, scale=192**-0.5)


document, chat = cache.add(), cache.add()
write(cache.extend([document], context))
for name, counts in [("prefill", [16, 8]), ("mixed", [1, 16]), ("decode", [1, 1])]:
    out = layer(cache.extend([document, chat], counts))
    assert out.isfinite().all()
    print(f"{name}: {list(out.shape)} at lengths {cache.length(document)} and {cache.length(chat)}")
