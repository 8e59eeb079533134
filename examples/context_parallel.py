"""One sequence whose pages are dealt across ranks: torchrun --nproc-per-node 2 examples/context_parallel.py"""

import os

import torch
import torch.distributed as dist

import keysift
from keysift import parallel

if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", device_id=device)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")

length, page_size, k = 8192, 64, 256
torch.manual_seed(0)  # every rank has the same activations
keys, values = torch.randn(2, length, 2, 128, dtype=torch.bfloat16).to(device)
q = torch.randn(1, 8, 128, dtype=torch.bfloat16).to(device)
ends = torch.arange(1, length + 1, dtype=torch.int32, device=device)

# A rank allocates only its own pages. Column c of its table is page c * world_size + rank of the sequence.
pages = -(-length // (page_size * dist.get_world_size()))
table = torch.arange(pages, dtype=torch.int32, device=device)[None]
cache = keysift.KVCache(*keys.new_zeros(2, pages, page_size, 2, 128))
prompt = keysift.Rows(ends, sequences=torch.zeros_like(ends), page_table=table)
parallel.append(cache.k, keys, prompt)
parallel.append(cache.v, values, prompt)

last = keysift.Rows(ends[-1:], page_table=table)
indices = parallel.select(q, cache.k, last, k, relu=False, keep_last=16, batch_invariant=True)
out = parallel.sparse_attention(q, cache, last, indices)

# The same on one rank that holds everything.
whole = keysift.Rows(ends[-1:])
assert torch.equal(indices, keysift.select(q, keys, whole, k, relu=False, keep_last=16, batch_invariant=True))
expected = keysift.sparse_attention(q, keysift.KVCache(keys, values), whole, indices)
torch.testing.assert_close(out, expected, rtol=2**-6, atol=2**-8)
print(f"rank {dist.get_rank()} holds {pages} of {length // page_size} pages and agrees with a single rank")
dist.destroy_process_group()
