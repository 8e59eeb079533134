"""A decode loop in which one CUDA graph, captured on an empty cache, serves every length. A CPU calls the step.

The page table is the caller's own, and never changes. In continuous_batching.py a graph follows a `PagedCache`.
"""

import torch

import keysift

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, heads, kv_heads, dim, page_size, k = 2, 8, 2, 128, 64, 64
pages_each, steps = 4, 200

pages = torch.zeros(batch * pages_each, page_size, kv_heads, dim, dtype=torch.bfloat16, device=device)
cache = keysift.KVCache(pages, pages.clone())
table = torch.randperm(len(pages), dtype=torch.int32, device=device).view(batch, pages_each)

# A graph reads fixed tensors. Rows aliases `lengths`, so adding to it in place moves the rows on. With no
# `max_length`, they may grow to the table's capacity.
lengths = torch.zeros(batch, dtype=torch.int32, device=device)
rows = keysift.Rows(lengths, page_table=table)
projections = torch.zeros(batch, heads + 2 * kv_heads, dim, dtype=torch.bfloat16, device=device)
q, new_key, new_value = projections.split([heads, kv_heads, kv_heads], dim=1)
out = torch.empty_like(q)


def step():
    keysift.append(cache.k, new_key, rows)
    keysift.append(cache.v, new_value, rows)
    indices = keysift.select(q, cache.k, rows, k, relu=False, keep_first=4, keep_last=16)
    keysift.sparse_attention(q, cache, rows, indices, out=out)


run = step
if device == "cuda":
    step()  # compiles the kernels; empty rows write nothing
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay

for _ in range(steps):
    projections.normal_()  # a model's projections go here
    lengths += 1
    run()

# The last step again, without the graph. It writes the same token to the same slot.
replayed = out.clone()
step()
assert torch.equal(out, replayed)
print(f"decoded to lengths {lengths.tolist()} on {device}, attending to {k} tokens a step")
