"""Each operation's case for a batch of any shape, with the peers that can run it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Rows, Store
from keysift_bench import checks, inputs, peers, sglang
from keysift_bench.inputs import FP8, INDEX_TOKEN_BYTES, LATENT_DIM, PAGE, ROPE_DIM, Indexer
from keysift_bench.shapes import Shape
from keysift_bench.suites import attention, ranking, selection
from keysift_bench.workload import Call, Case, Ours, Peer, Work

MLA_DIM = LATENT_DIM + ROPE_DIM
GQA_DTYPES = {"bf16": torch.bfloat16, "int8": torch.int8, "fp8": FP8}


def _pool(shape: Shape) -> inputs.Batch:
    """A batch whose cache has as many pages as the shape needs."""
    return inputs.decode(1, sum(shape.pages(PAGE)) * PAGE)


def _pair_for_each_phase(pair: Callable[[Indexer, int], Call], x: Indexer, shape: Shape, k: int) -> Call:
    """As servers run DeepGEMM: decode rows on the pages, and chunks on a packed copy of their keys, made beforehand."""
    table, owners, scale, first = x.rows.page_table, x.rows.sequences, x.keys.scale, shape.decoding
    assert table is not None and owners is not None and scale is not None and x.weights is not None  # noqa: PT018
    counts = torch.tensor(shape.pages(PAGE)[first:])
    pages = table[first:][torch.arange(table.shape[1]) < counts[:, None]]
    keys = Store(x.keys.data.view(torch.uint8)[pages].view(FP8).flatten(0, 1), scale[pages].flatten(0, 1))
    starts = ((counts.cumsum(0) - counts) * PAGE).int()[owners[first:] - first]
    parts = [Indexer(x.q[first:], keys, Rows(starts + x.rows.ends[first:], starts=starts), x.weights[first:])]
    if first:
        rows = Rows(x.rows.ends[:first], page_table=table[:first])
        parts.insert(0, x._replace(q=x.q[:first], rows=rows, weights=x.weights[:first]))
    calls = [pair(part, k) for part in parts]
    return lambda: [call() for call in calls]


def _ranked(lengths: Tensor, k: int) -> int:
    """The tokens of rows that have over `k`. Any other keeps them all, and need read none."""
    return int(lengths[lengths > k].sum())


def select_case(shape: Shape, heads: int, k: int) -> Case:
    x = inputs.fp8_indexer(_pool(shape), heads, shape.make_rows(PAGE))
    others = selection.pairs(x, k)
    if shape.chunks:
        others = [
            Peer(name, partial(_pair_for_each_phase, pair, x, shape, k), checks.same_selection)
            for name, pair in selection.PAIRS.items()
        ]
    keys, scores = _ranked(torch.tensor(shape.lengths), k), _ranked(x.rows.ends, k)
    work = Work(keys * INDEX_TOKEN_BYTES + 4 * len(x.q) * k, fp8_flops=selection.scoring_flops(x, scores))
    return Case(selection.exact(x, k), others, work)


def topk_case(shape: Shape, k: int) -> Case:
    lengths = shape.make_rows(PAGE).ends
    scores = torch.randn(len(lengths), max(shape.limit, k))
    work = Work(4 * (_ranked(lengths, k) + len(lengths) * k))
    return Case(ranking.best_columns(scores, lengths, k), ranking.topk_peers(scores, lengths, k), work)


def dense_gqa_case(shape: Shape, heads: int, kv_heads: int, page_size: int) -> Case:
    rows = shape.make_rows(page_size)
    cache = inputs.normal(sum(shape.pages(page_size)), 2, page_size, kv_heads, 128, dtype=torch.float16)
    q = inputs.normal(len(rows.ends), heads, 128, dtype=torch.float16)
    peer = Peer("FlashInfer", partial(peers.flashinfer_decode, q, cache, rows), checks.same_attention)
    work = Work(sum(shape.lengths) * kv_heads * 512, bf16_flops=4 * heads * 128 * int(rows.ends.sum()))
    return Case(attention.attend(q, KVCache(cache[:, 0], cache[:, 1]), rows), [peer], work)


def _latents(shape: Shape, dtype: str) -> tuple[KVCache, Tensor]:
    if dtype == "fp8":
        return inputs.latents(_pool(shape))
    cache = inputs.normal(sum(shape.pages(PAGE)), PAGE, 1, MLA_DIM)
    return KVCache(cache[..., :LATENT_DIM], rope=cache[..., LATENT_DIM:]), cache


def dense_mla_case(shape: Shape, heads: int) -> Case:
    rows, (kv, cache) = shape.make_rows(PAGE), _latents(shape, "bf16")
    q = inputs.normal(len(rows.ends), heads, MLA_DIM)
    peer = Peer("FlashMLA", partial(peers.flash_mla_dense, q, cache, rows), checks.same_attention)
    work = Work(sum(shape.lengths) * MLA_DIM * 2, bf16_flops=attention.mla_flops(heads, int(rows.ends.sum())))
    return Case(attention.attend(q, kv, rows), [peer], work)


def _random_selection(rows: Rows, k: int) -> tuple[Tensor, Tensor]:
    """`[T, 1, k]` ascending positions and then -1, and the same as slots."""
    assert rows.page_table is not None
    ends, width = rows.ends[:, None], max(int(rows.ends.max()), k)
    chances = torch.rand(len(ends), width).masked_fill_(torch.arange(width) >= ends, -1)
    picks = chances.topk(k, sorted=False).indices.sort().values
    owners = torch.arange(len(ends)) if rows.sequences is None else rows.sequences
    slots = rows.page_table[owners[:, None], picks.where(picks < ends, 0) // PAGE] * PAGE + picks % PAGE
    return picks.where(picks < ends, -1).int()[:, None], slots.where(picks < ends, -1).int()[:, None]


def sparse_gqa_case(shape: Shape, heads: int, kv_heads: int, dtype: str, k: int) -> Case:
    rows = shape.make_rows(PAGE)
    plain = inputs.normal(2, sum(shape.pages(PAGE)), PAGE, kv_heads, 128)
    kv = KVCache(*[keysift.quantize(x, GQA_DTYPES[dtype]) for x in plain])
    q, (indices, slots) = inputs.normal(len(rows.ends), heads, 128), _random_selection(rows, k)
    work = Work(len(slots[slots >= 0].unique()) * kv_heads * 2 * kv.k.data.element_size() * 128)
    return Case(attention.attend(q, kv, rows, indices), [], work)


def mass_case(shape: Shape, heads: int, kv_heads: int, bits: int, k: int) -> Case:
    rows, keys = shape.make_rows(PAGE), inputs.normal(sum(shape.pages(PAGE)), PAGE, kv_heads, 128)
    q, source = inputs.normal(len(rows.ends), heads, 128), keysift.sketch(keys) if bits == 2 else Store(keys)

    def check(indices: Tensor) -> None:
        checks.mass_select(q, Store(source.dequantize()) if source.bits else source, rows, (1, 1), indices)

    work = Work(sum(shape.lengths) * kv_heads * 16 * bits)
    return Case(Ours(partial(keysift.mass_select, q, source, rows, k, keep_first=1, keep_last=1), check), [], work)


def sparse_decode_case(shape: Shape, heads: int, k: int, dtype: str = "fp8") -> Case:
    rows, (kv, cache) = shape.make_rows(PAGE), _latents(shape, dtype)
    q, (indices, slots) = inputs.normal(len(rows.ends), heads, MLA_DIM), _random_selection(rows, k)
    read = len(slots[slots >= 0].unique()) * cache[0, 0].nbytes
    work = Work(read, bf16_flops=attention.mla_flops(heads, int((slots >= 0).sum())))
    others = attention.sparse_mla_peers(q, cache if dtype == "fp8" else cache.flatten(0, 1), slots)
    return Case(attention.attend(q, kv, rows, indices), others, work)


def _packed_bf16(kv: KVCache) -> Tensor:
    """What the peers' prefills read. Their servers convert an fp8 cache first, which is not timed."""
    assert kv.rope is not None
    return torch.cat([kv.k.dequantize().bfloat16(), kv.rope.data], -1).flatten(0, 1)


def sparse_prefill_case(shape: Shape, heads: int, dtype: str, k: int, fp8_products: bool) -> Case:
    rows, (kv, _) = shape.make_rows(PAGE), _latents(shape, dtype)
    q, (indices, slots) = inputs.normal(len(rows.ends), heads, MLA_DIM), _random_selection(rows, k)
    ours, flops = attention.attend(q, kv, rows, indices), attention.mla_flops(heads, indices.numel())
    if not fp8_products:
        return Case(ours, attention.sparse_mla_peers(q, _packed_bf16(kv), slots), Work(bf16_flops=flops))
    check = partial(checks.attention, q, kv, rows, indices, None, tolerance=checks.FP8_TOLERANCE)
    ours = Ours(partial(ours.call, precision="fp8"), check)
    agrees = partial(checks.same_attention, tolerance=checks.FP8_TOLERANCE)
    peer = Peer("SGLang fp8", lambda: partial(sglang.fp8_mla_prefill(q, _packed_bf16(kv)), slots), agrees)
    return Case(ours, [peer], Work(fp8_flops=flops))
