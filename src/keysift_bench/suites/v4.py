"""DeepSeek V4's attention: a window of tokens and compressed entries in one softmax, with sinks."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Rows, Store
from keysift_bench import checks, inputs
from keysift_bench.inputs import FP8, LATENT_DIM, Batch
from keysift_bench.suites.selection import decode, label, prefill
from keysift_bench.workload import Call, Case, Ours, Peer, Sizes, Work, Workload

_WINDOW = 128
_CODES, _VECTOR_BYTES, _TOKEN_BYTES = 448, 576, 584
_PAGE = 256  # tokens, and so fewer entries


class _Cache(NamedTuple):
    kv: KVCache
    rows: Rows
    memory: Tensor  # as FlashMLA takes it

    def slots(self, positions: Tensor) -> Tensor:
        """FlashMLA's indices, in whole tiles."""
        slots, (table, owners), size = positions, (self.rows.page_table, self.rows.sequences), self.memory.shape[1]
        if table is not None:
            slots = table[owners].gather(1, positions.long().clamp(min=0) // size) * size + positions % size
        seen = (positions >= 0) & (positions < self.rows.ends[:, None])
        return torch.nn.functional.pad(slots.where(seen, -1), (0, -positions.shape[1] % _WINDOW), value=-1)


def _cache(rows: Rows, length: int, page_size: int) -> _Cache:
    """Packed bf16, or pages that hold their tokens' codes and RoPE values, and then their scales."""
    if rows.page_table is None:
        memory = inputs.normal(length, 1, LATENT_DIM)
        return _Cache(KVCache(memory), rows, memory)
    size, split = page_size * _TOKEN_BYTES, page_size * _VECTOR_BYTES
    pages = torch.empty(int(rows.page_table.max()) + 1, size + -size % _VECTOR_BYTES, dtype=torch.uint8)[:, :size]
    vectors, scales = (x.unflatten(1, (page_size, 1, -1)) for x in (pages[:, :split], pages[:, split:]))
    latents = Store(
        inputs.fill(vectors[..., :_CODES].view(FP8)), scales.random_(126, 128)[..., :7].view(torch.float8_e8m0fnu)
    )
    kv = KVCache(latents, rope=inputs.fill(vectors[..., _CODES:].view(torch.bfloat16)), rope_in_values=True)
    return _Cache(kv, rows, pages.unflatten(1, (page_size, 1, _TOKEN_BYTES)))


def _flash_mla(q: Tensor, sink: Tensor, steps: int, window: _Cache, entries: _Cache, chosen: Tensor) -> Call:
    """Its prefill takes both caches as one, and joining them is not timed."""
    flash_mla, scale = import_module("flash_mla"), LATENT_DIM**-0.5
    recent = window.slots(window.rows.ends[:, None] + torch.arange(-_WINDOW, 0, dtype=torch.int32))
    older = entries.slots(chosen)
    if window.rows.page_table is None:
        joined = torch.cat([window.memory, entries.memory])
        slots = torch.cat([recent, (older + len(window.memory)).where(older >= 0, -1)], 1)[:, None]
        return partial(flash_mla.flash_mla_sparse_fwd, q, joined, slots, scale, attn_sink=sink, use_legacy=True)
    q, recent, older = (x.unflatten(0, (-1, steps)) for x in (q, recent, older))
    arguments = (q, window.memory, None, None, LATENT_DIM, flash_mla.get_mla_metadata()[0])
    extra = {"extra_k_cache": entries.memory, "extra_indices_in_kvcache": older}
    return partial(
        flash_mla.flash_mla_with_kvcache, *arguments, indices=recent, attn_sink=sink, use_legacy=True, **extra
    )


def two_caches_case(batch: Batch, heads: int, rate: int, k: int | None) -> Case:
    """An entry stands for `rate` tokens. With no `k`, a row attends to all that it sees."""
    tokens, count = batch.make_rows(min(_PAGE, batch.context)), batch.context // rate
    size, table = min(_PAGE, batch.context), tokens.page_table
    rows = Rows(tokens.ends // rate, sequences=tokens.sequences, page_table=table)
    # Pages that the window has left are free.
    last = None if table is None else inputs.page_table(batch.sequences, 2)[:, torch.arange(table.shape[1]) % 2]
    recent = Rows(tokens.ends, starts=tokens.ends - _WINDOW, sequences=tokens.sequences, page_table=last)
    window, entries = _cache(recent, batch.context, size), _cache(rows, count, size // rate)
    q, sink = inputs.normal(len(rows.ends), heads, LATENT_DIM), torch.randn(heads)
    options: dict[str, Any] = {"extra": (window.kv, recent), "sink": sink}
    if k is None:
        chosen = torch.arange(count, dtype=torch.int32).expand(len(q), -1)
        call = partial(keysift.paged_attention, q, entries.kv, rows, **options)
    else:
        chosen = inputs.random_selection(len(q), seen := int(rows.ends.min()), min(k, seen))
        call = partial(keysift.sparse_attention, q, entries.kv, rows, chosen[:, None], **options)
    check = partial(checks.joint_attention, q, sink, [(entries.kv, rows, chosen), (window.kv, recent, None)])
    peer = Peer("FlashMLA", partial(_flash_mla, q, sink, batch.rows, window, entries, chosen), checks.same_attention)
    return Case(Ours(call, check), [peer], Work(bf16_flops=4 * q.numel() * (_WINDOW + chosen.shape[1])))


def attention(sizes: Sizes) -> Iterator[Workload]:
    batches = [prefill(sizes, 32768), *(decode(sizes, sequences, 32768, 2) for sequences in (2, 32, 128))]
    for model, heads, k in (("Flash", 64, 512), ("Pro", 128, 1024)):
        for batch in batches:
            yield Workload(f"{model} {label(batch, heads)}", partial(two_caches_case, batch, heads, 4, sizes.budget(k)))
    for batch in batches[::2]:
        yield Workload(f"Flash {label(batch, 64)}, all entries", partial(two_caches_case, batch, 64, 128, None))
