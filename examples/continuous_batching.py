"""Continuous batching: requests join and leave, and one CUDA graph decodes whichever are running.

A CPU calls the step instead of replaying it. The "model" is a table of queries, keys and values for each token.
"""

from collections import deque
from dataclasses import dataclass, field

import torch

import keysift

device = "cuda" if torch.cuda.is_available() else "cpu"
heads, kv_heads, dim, page_size, k = 8, 2, 128, 64, 64
max_batch, max_length = 4, 512

table = torch.randn(heads * dim, heads + 2 * kv_heads, dim, dtype=torch.bfloat16, device=device)
cache = keysift.PagedCache(16, page_size, device=device)
kv = keysift.KVCache(*[cache.add_store(name, kv_heads, dim, torch.int8) for name in ("k", "v")])


def model(tokens, rows):
    """Stores `tokens`, and gives the token that follows each. A row's result does not depend on the others."""
    q, key, value = table[tokens].split([heads, kv_heads, kv_heads], dim=1)
    keysift.append(kv.k, key, rows)
    keysift.append(kv.v, value, rows)
    indices = keysift.select(q, kv.k, rows, k, relu=False, keep_first=4, keep_last=16, batch_invariant=True)
    return keysift.sparse_attention(q, kv, rows, indices, batch_invariant=True).flatten(1).argmax(1)


@dataclass
class Request:
    prompt: torch.Tensor
    wanted: int
    answer: list[int] = field(default_factory=list)

    @property
    def pages(self):
        return -(-(len(self.prompt) + self.wanted) // page_size)


# A graph reads and writes fixed addresses. The rows start empty, so the first calls store nothing.
rows = cache.static_rows(max_batch, max_length)
tokens, next_tokens = torch.zeros(2, max_batch, dtype=torch.int64, device=device)


def step():
    next_tokens.copy_(model(tokens, rows))


decode = step
if device == "cuda":
    step()  # compiles the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    decode = graph.replay

sizes = [(300, 12), (20, 50), (120, 9), (400, 5), (1, 20), (60, 30), (250, 1), (90, 16)]
requests = [Request(torch.randint(len(table), (length,), device=device), wanted) for length, wanted in sizes]
waiting, running, steps = deque(requests), {}, 0
while waiting or running:
    # A request joins once there are pages for its whole answer, so that no step can run out.
    while waiting and len(running) < max_batch:
        if sum(request.pages for request in (waiting[0], *running.values())) > cache.num_pages:
            break
        request, sequence = waiting.popleft(), cache.add()
        request.answer.append(int(model(request.prompt, cache.extend([sequence], len(request.prompt)))[-1]))
        running[sequence] = request

    if batch := [sequence for sequence, request in running.items() if len(request.answer) < request.wanted]:
        cache.extend(batch, out=rows)  # the rows past the batch become empty
        tokens[: len(batch)] = torch.tensor([running[sequence].answer[-1] for sequence in batch])
        decode()
        steps += 1
        for sequence, token in zip(batch, next_tokens.tolist(), strict=False):
            running[sequence].answer.append(token)

    for sequence in [sequence for sequence, request in running.items() if len(request.answer) == request.wanted]:
        cache.free(sequence)
        del running[sequence]

# Each request again, alone and without the graph.
for request in requests:
    sequence, new = cache.add(), request.prompt
    for token in request.answer:
        new = model(new, cache.extend([sequence], len(new)))[-1:]
        assert new.item() == token
    cache.free(sequence)
print(f"answered {len(requests)} requests with {sum(r.wanted for r in requests)} tokens in {steps} steps on {device}")
