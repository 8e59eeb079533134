"""Sparse GQA, dense attention and sparse MLA."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Rows
from keysift.cli.generator import drifting_selection
from keysift_bench import checks, inputs, peers
from keysift_bench.inputs import LATENT_DIM, MLA_TOKEN_BYTES, PAGE, ROPE_DIM, Batch
from keysift_bench.suites.selection import QSA_BLOCK, decode, label, prefill
from keysift_bench.workload import Call, Case, Ours, Peer, Sizes, Work, Workload, short

LLAMA_PAGE = 128


def attend(q: Tensor, kv: KVCache, rows: Rows, indices: Tensor | None = None, gate: Tensor | None = None) -> Ours:
    """Dense attention when there are no `indices`."""
    if indices is None:
        call = partial(keysift.paged_attention, q, kv, rows, gate=gate)
    else:
        call = partial(keysift.sparse_attention, q, kv, rows, indices, gate=gate)
    return Ours(call, partial(checks.attention, q, kv, rows, indices, gate))


def qwen_selection(count: int, context: int, k: int, overlapping: bool = False) -> Tensor:
    width = k + QSA_BLOCK - 1
    if overlapping:
        return drifting_selection(torch.arange(context - count, context) + 1, k // 4, width - k // 4)[:, None]
    blocks = inputs.random_selection(count, context // QSA_BLOCK, k // QSA_BLOCK)
    tokens = (blocks[:, :, None] * QSA_BLOCK + torch.arange(QSA_BLOCK, dtype=torch.int32)).flatten(1)
    return torch.nn.functional.pad(tokens, (0, width - k), value=-1)[:, None]


def gqa_case(
    sizes: Sizes,
    count: int,
    kind: str,
    page_size: int = PAGE,
    *,
    overlapping: bool = False,
    q_dtype: torch.dtype = torch.bfloat16,
) -> Case:
    """Qwen's 24 heads on 2 of 256. Decode rows are dealt to 32 sequences at most; prefill rows are all in one."""
    is_prefill = count == 4096
    count, context, k = sizes.rows(count), sizes.tokens(65536), sizes.budget(2048)
    sequences = 1 if is_prefill else min(count, 32)
    q, gate = inputs.normal(2, count, 24, 256)
    indices = qwen_selection(count, context, k, overlapping)

    def cache(page_size: int, kind: str) -> tuple[KVCache, Rows]:
        ends = torch.full((count,), context, dtype=torch.int32)
        owners = torch.arange(count, dtype=torch.int32) % sequences
        rows = Rows(ends, sequences=owners, page_table=inputs.page_table(sequences, context // page_size))
        return inputs.qwen_cache(sequences * context, page_size, kind), rows

    kv, rows = cache(page_size, kind)
    # FlashInfer has no 8-bit format but fp8 with one scale. It always gets pages of 64.
    peer_kind = "bf16" if kind == "bf16" else "fp8"

    def flashinfer() -> Call:
        same = (page_size, kind) == (PAGE, peer_kind)
        return peers.flashinfer_qsa(q, *((kv, rows) if same else cache(PAGE, peer_kind)), indices, gate, is_prefill)

    token_bytes = 4 * {"bf16": 512, "fp8": 256, "fp8/token": 260, "int8": 264}[kind]
    assert rows.sequences is not None
    distinct = len((rows.sequences[:, None, None] * context + indices)[indices >= 0].unique())
    work = Work(distinct * token_bytes, bf16_flops=4 * q.numel() * k)
    ours = attend(q.to(q_dtype), kv, rows, indices, gate.to(q_dtype))
    return Case(ours, [Peer(f"FlashInfer {peer_kind}", flashinfer)], work)


def gqa(sizes: Sizes) -> Iterator[Workload]:
    for page_size in (PAGE, 4):
        for kind in ("bf16", "fp8", "int8"):
            group = f"{kind} page {page_size}"
            for count in (1, 32, 256, 4096):
                name = f"{'prefill' if count == 4096 else 'decode'} {group}, {sizes.rows(count)} rows"
                yield Workload(name, partial(gqa_case, sizes, count, kind, page_size), group)
    for kind, page_size in (("bf16", PAGE), ("int8", 4)):
        name = f"prefill {kind} page {page_size}, overlapping"
        yield Workload(name, partial(gqa_case, sizes, 4096, kind, page_size, overlapping=True))
    rows = f"{sizes.rows(32)} rows"
    yield Workload(f"decode fp8 page 64, {rows}, token scales", partial(gqa_case, sizes, 32, "fp8/token"))
    yield Workload(f"decode int8 page 4, {rows}, f32 q", partial(gqa_case, sizes, 32, "int8", 4, q_dtype=torch.float32))


def llama_inputs(batch: Batch) -> tuple[Tensor, KVCache, Rows, Tensor]:
    """32 heads on 8 of 128, in fp16: queries, the cache, its rows, and the tensor that it views."""
    rows = batch.make_rows(LLAMA_PAGE)
    cache = inputs.normal(batch.sequences * batch.context // LLAMA_PAGE, 2, LLAMA_PAGE, 8, 128, dtype=torch.float16)
    return inputs.normal(len(rows.ends), 32, 128, dtype=torch.float16), KVCache(cache[:, 0], cache[:, 1]), rows, cache


def dense_peer(q: Tensor, rows: Rows, cache: Tensor) -> Peer:
    return Peer("FlashInfer dense", partial(peers.flashinfer_decode, q, cache, rows))


def dense_case(batch: Batch) -> Case:
    q, kv, rows, cache = llama_inputs(batch)
    return Case(attend(q, kv, rows), [dense_peer(q, rows, cache)], Work(cache.nbytes))


def causal_case(context: int) -> Case:
    """keysift reads shuffled pages, and torch reads the same keys made contiguous."""
    q, kv, rows, cache = llama_inputs(inputs.decode(1, context, rows=context))
    assert rows.page_table is not None
    k, v = cache[rows.page_table[0]].transpose(0, 1).flatten(1, 2)
    backends = {"SDPA flash": "FLASH_ATTENTION", "SDPA cuDNN": "CUDNN_ATTENTION"}
    others = [Peer(name, partial(peers.sdpa_causal, q, k, v, backend)) for name, backend in backends.items()]
    return Case(attend(q, kv, rows), others, Work(bf16_flops=2 * q.numel() * context))


def dense(sizes: Sizes) -> Iterator[Workload]:
    for shape in ((1, 4096), (1, 16384), (2, 8192), (1, 131072), (32, 16384)):
        batch = decode(sizes, *shape)
        yield Workload(label(batch, 32), partial(dense_case, batch))
    yield Workload(f"causal prefill h32 {short(sizes.tokens(8192))}", partial(causal_case, sizes.tokens(8192)))


def mla_inputs(batch: Batch, heads: int, k: int) -> tuple[Tensor, KVCache, Rows, Tensor, Tensor, Tensor]:
    """Queries, the cache, rows that see all of it, positions, those as slots, and the tensor that the cache views."""
    rows, (kv, cache) = batch.make_rows(), inputs.latents(batch)
    rows.ends.fill_(batch.context)
    slots = indices = inputs.random_selection(len(rows.ends), batch.context, k)
    if rows.page_table is not None:
        slots = rows.page_table.gather(1, indices.long() // PAGE) * PAGE + indices % PAGE
    q = inputs.normal(len(rows.ends), heads, LATENT_DIM + ROPE_DIM)
    return q, kv, rows, indices[:, None], slots[:, None], cache


def mla_flops(heads: int, tokens: int) -> int:
    return 2 * heads * tokens * (2 * LATENT_DIM + ROPE_DIM)


def sparse_mla_peers(q: Tensor, cache: Tensor, slots: Tensor) -> list[Peer]:
    """`cache` is packed bf16, or pages of fp8 tokens."""
    name = "FlashMLA" if q.shape[1] >= 64 else "FlashMLA, 64 heads"
    found = [Peer(name, lambda: partial(peers.flash_mla(q, cache), slots), checks.same_attention)]
    if cache.dtype == torch.uint8 and q.shape[1] == 8 and len(q) <= 64:
        found.append(Peer("FlashInfer", partial(peers.flashinfer_mla, q, cache, slots), checks.same_attention))
    return found


def mla_case(batch: Batch, heads: int, k: int) -> Case:
    q, kv, rows, indices, slots, cache = mla_inputs(batch, heads, k)
    read = len(q) * k * MLA_TOKEN_BYTES if batch.paged else cache.nbytes
    work = Work(read, bf16_flops=mla_flops(heads, len(q) * k))
    return Case(attend(q, kv, rows, indices), sparse_mla_peers(q, cache, slots), work)


def mla(sizes: Sizes) -> Iterator[Workload]:
    shapes = [(prefill(sizes, 32768), heads) for heads in (128, 64, 16, 8)]
    for sequences, heads in ((1, 64), (32, 64), (32, 128), (128, 128), (1, 16), (32, 16), (32, 8), (128, 16)):
        shapes.append((decode(sizes, sequences, 32768), heads))
    for batch, heads in shapes:
        name = f"{label(batch, heads)}, {'fp8' if batch.paged else 'bf16'}"
        yield Workload(name, partial(mla_case, batch, heads, sizes.budget(2048)))
