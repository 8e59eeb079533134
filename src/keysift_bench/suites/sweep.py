"""Each operation on batches that are drawn from a seed, against the best peer for each, if there is one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Rows, Store
from keysift_bench import checks, inputs, peers, sglang
from keysift_bench.inputs import FP8, INDEX_DIM, LATENT_DIM, MLA_TOKEN_BYTES, PAGE, ROPE_DIM, Indexer
from keysift_bench.shapes import Draw, Shape
from keysift_bench.suites import attention, ranking, selection
from keysift_bench.workload import Call, Case, Ours, Peer, Sizes, Work, Workload

Drawn = tuple[Shape, str, Callable[[], Case]]  # with what else was drawn, in words

_DECODES, _PREFILLS = 16, 12
_CACHE_BYTES = 8 << 30
_PREFILL_TOKENS = 1 << 20
_MLA_DIM = LATENT_DIM + ROPE_DIM
_MLA_HEADS = (8, 16, 32, 64, 128)
_GQA_HEADS = ((32, 8), (64, 8), (96, 8), (40, 8), (24, 8), (28, 4), (64, 4), (16, 2), (8, 1))  # of queries, and of keys
_GQA_DTYPES = {"bf16": torch.bfloat16, "int8": torch.int8, "fp8": FP8}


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


def select_case(shape: Shape, heads: int, k: int) -> Case:
    x = inputs.fp8_indexer(_pool(shape), heads, shape.make_rows(PAGE))
    others = selection.pairs(x, k)
    if shape.chunks:
        others = [
            Peer(name, partial(_pair_for_each_phase, pair, x, shape, k), checks.same_selection)
            for name, pair in selection.PAIRS.items()
        ]
    work = Work(sum(shape.lengths) * (INDEX_DIM + 4), fp8_flops=2 * heads * INDEX_DIM * int(x.rows.ends.sum()))
    return Case(selection.exact(x, k), others, work)


def _select(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads in zip(shapes, draw.deal(64, 64, 32), strict=True):
        yield shape, f"h{heads}", partial(select_case, shape, heads, sizes.budget(2048))


def _topk_case(shape: Shape, k: int) -> Case:
    lengths = shape.make_rows(PAGE).ends
    scores = torch.randn(len(lengths), max(shape.limit, k))
    work = Work(4 * (int(lengths.sum()) + len(lengths) * k))
    return Case(ranking.best_columns(scores, lengths, k), ranking.topk_peers(scores, lengths, k), work)


def _topk(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    """The shortest shapes take their `k` first, so that a large one goes to rows that are longer than it."""
    budgets = [*map(sizes.budget, draw.deal(512, 1024, 2048, 2048, 4096, 8192))]
    for shape in sorted(shapes, key=lambda shape: max(shape.lengths)):
        budgets.remove(k := next((k for k in budgets if k < max(shape.lengths)), min(budgets)))
        yield shape, f"k={k}", partial(_topk_case, shape, k)


def dense_gqa_case(shape: Shape, heads: int, kv_heads: int, page_size: int) -> Case:
    rows = shape.make_rows(page_size)
    cache = inputs.normal(sum(shape.pages(page_size)), 2, page_size, kv_heads, 128, dtype=torch.float16)
    q = inputs.normal(len(rows.ends), heads, 128, dtype=torch.float16)
    peer = Peer("FlashInfer", partial(peers.flashinfer_decode, q, cache, rows), checks.same_attention)
    work = Work(sum(shape.lengths) * kv_heads * 512, bf16_flops=4 * heads * 128 * int(rows.ends.sum()))
    return Case(attention.attend(q, KVCache(cache[:, 0], cache[:, 1]), rows), [peer], work)


def _dense_gqa(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads, page in zip(shapes, draw.deal(*_GQA_HEADS), draw.deal(16, 64, 128), strict=True):
        yield shape, f"h{heads[0]}/{heads[1]} page {page}", partial(dense_gqa_case, shape, *heads, page)


def _latents(shape: Shape, dtype: str) -> tuple[KVCache, Tensor]:
    if dtype == "fp8":
        return inputs.latents(_pool(shape))
    cache = inputs.normal(sum(shape.pages(PAGE)), PAGE, 1, _MLA_DIM)
    return KVCache(cache[..., :LATENT_DIM], rope=cache[..., LATENT_DIM:]), cache


def _mla_flops(heads: int, tokens: int) -> int:
    return 2 * heads * tokens * (_MLA_DIM + LATENT_DIM)


def dense_mla_case(shape: Shape, heads: int) -> Case:
    rows, (kv, cache) = shape.make_rows(PAGE), _latents(shape, "bf16")
    q = inputs.normal(len(rows.ends), heads, _MLA_DIM)
    peer = Peer("FlashMLA", partial(peers.flash_mla_dense, q, cache, rows), checks.same_attention)
    work = Work(sum(shape.lengths) * _MLA_DIM * 2, bf16_flops=_mla_flops(heads, int(rows.ends.sum())))
    return Case(attention.attend(q, kv, rows), [peer], work)


def _dense_mla(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads in zip(shapes, draw.deal(*_MLA_HEADS), strict=True):
        yield shape, f"h{heads}", partial(dense_mla_case, shape, heads)


def _random_selection(rows: Rows, k: int) -> tuple[Tensor, Tensor]:
    """`[T, 1, k]` ascending positions and then -1, and the same as slots."""
    assert rows.page_table is not None
    ends, width = rows.ends[:, None], max(int(rows.ends.max()), k)
    chances = torch.rand(len(ends), width).masked_fill_(torch.arange(width) >= ends, -1)
    picks = chances.topk(k, sorted=False).indices.sort().values
    owners = torch.arange(len(ends)) if rows.sequences is None else rows.sequences
    slots = rows.page_table[owners[:, None], picks.where(picks < ends, 0) // PAGE] * PAGE + picks % PAGE
    return picks.where(picks < ends, -1).int()[:, None], slots.where(picks < ends, -1).int()[:, None]


def _sparse_gqa_case(shape: Shape, heads: int, kv_heads: int, dtype: str, k: int) -> Case:
    rows = shape.make_rows(PAGE)
    plain = inputs.normal(2, sum(shape.pages(PAGE)), PAGE, kv_heads, 128)
    kv = KVCache(*[keysift.quantize(x, _GQA_DTYPES[dtype]) for x in plain])
    q, (indices, slots) = inputs.normal(len(rows.ends), heads, 128), _random_selection(rows, k)
    work = Work(len(slots[slots >= 0].unique()) * kv_heads * 2 * kv.k.data.element_size() * 128)
    return Case(attention.attend(q, kv, rows, indices), [], work)


def _sparse_gqa(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads, dtype in zip(shapes, draw.deal(*_GQA_HEADS), draw.deal(*_GQA_DTYPES), strict=True):
        yield (
            shape,
            f"h{heads[0]}/{heads[1]} {dtype}",
            partial(_sparse_gqa_case, shape, *heads, dtype, sizes.budget(2048)),
        )


def _mass_case(shape: Shape, heads: int, kv_heads: int, bits: int, k: int) -> Case:
    rows, keys = shape.make_rows(PAGE), inputs.normal(sum(shape.pages(PAGE)), PAGE, kv_heads, 128)
    q, source = inputs.normal(len(rows.ends), heads, 128), keysift.sketch(keys) if bits == 2 else Store(keys)

    def check(indices: Tensor) -> None:
        checks.mass_select(q, Store(source.dequantize()) if source.bits else source, rows, (1, 1), indices)

    work = Work(sum(shape.lengths) * kv_heads * 16 * bits)
    return Case(Ours(partial(keysift.mass_select, q, source, rows, k, keep_first=1, keep_last=1), check), [], work)


def _mass(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads, bits in zip(shapes, draw.deal(*_GQA_HEADS), draw.deal(2, 2, 16), strict=True):
        yield shape, f"h{heads[0]}/{heads[1]} {bits} bits", partial(_mass_case, shape, *heads, bits, sizes.budget(3072))


def sparse_decode_case(shape: Shape, heads: int, k: int) -> Case:
    rows, (kv, cache) = shape.make_rows(PAGE), _latents(shape, "fp8")
    q, (indices, slots) = inputs.normal(len(rows.ends), heads, _MLA_DIM), _random_selection(rows, k)
    read = len(slots[slots >= 0].unique()) * MLA_TOKEN_BYTES
    work = Work(read, bf16_flops=_mla_flops(heads, int((slots >= 0).sum())))
    return Case(attention.attend(q, kv, rows, indices), attention.sparse_mla_peers(q, cache, slots), work)


def _sparse_decode(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads in zip(shapes, draw.deal(*_MLA_HEADS), strict=True):
        yield shape, f"h{heads}", partial(sparse_decode_case, shape, heads, sizes.budget(2048))


def _packed_bf16(kv: KVCache) -> Tensor:
    """What the peers' prefills read. Their servers convert an fp8 cache first, which is not timed."""
    assert kv.rope is not None
    return torch.cat([kv.k.dequantize().bfloat16(), kv.rope.data], -1).flatten(0, 1)


def _sparse_prefill_case(shape: Shape, heads: int, dtype: str, k: int, fp8_products: bool) -> Case:
    rows, (kv, _) = shape.make_rows(PAGE), _latents(shape, dtype)
    q, (indices, slots) = inputs.normal(len(rows.ends), heads, _MLA_DIM), _random_selection(rows, k)
    ours, flops = attention.attend(q, kv, rows, indices), _mla_flops(heads, indices.numel())
    if not fp8_products:
        return Case(ours, attention.sparse_mla_peers(q, _packed_bf16(kv), slots), Work(bf16_flops=flops))
    check = partial(checks.attention, q, kv, rows, indices, None, tolerance=checks.FP8_TOLERANCE)
    ours = Ours(partial(ours.call, precision="fp8"), check)
    agrees = partial(checks.same_attention, tolerance=checks.FP8_TOLERANCE)
    peer = Peer("SGLang fp8", lambda: partial(sglang.fp8_mla_prefill(q, _packed_bf16(kv)), slots), agrees)
    return Case(ours, [peer], Work(fp8_flops=flops))


def _sparse_prefill(draw: Draw, sizes: Sizes, shapes: Iterator[Shape], *, fp8_products: bool) -> Iterator[Drawn]:
    counts = (128, 64) if fp8_products else (128, 128, 64, 64, 32, 16)  # SGLang's takes multiples of 64
    for shape, (heads, dtype) in zip(shapes, draw.deal(*product(counts, ("bf16", "fp8"))), strict=True):
        case = partial(_sparse_prefill_case, shape, heads, dtype, sizes.budget(2048), fp8_products)
        yield shape, f"h{heads} {dtype}", case


def _decodes(token_bytes: int) -> Callable[[Draw], Iterator[Shape]]:
    return partial(Draw.decodes, most_tokens=_CACHE_BYTES // token_bytes)


def sweep(sizes: Sizes) -> Iterator[Workload]:
    # Servers attend densely to a context that is shorter than k, so a sparse prefill's rows all see more.
    long_prefills = partial(Draw.prefills, most_tokens=_PREFILL_TOKENS, least_past=sizes.budget(2048))
    prefills = partial(Draw.prefills, most_tokens=_CACHE_BYTES // (INDEX_DIM + 4))
    operations: list[tuple[str, int, Callable[[Draw], Iterator[Shape]], Callable[..., Iterator[Drawn]]]] = [
        ("select decode", _DECODES, Draw.decodes, _select),
        ("select prefill", _PREFILLS, prefills, _select),
        ("topk", _DECODES, Draw.decodes, _topk),
        ("topk", 4, prefills, _topk),
        ("dense GQA decode", _DECODES, _decodes(4096), _dense_gqa),
        ("sparse GQA decode", _PREFILLS, _decodes(8192), _sparse_gqa),
        ("mass_select", _PREFILLS, _decodes(8192), _mass),
        ("dense MLA decode", _DECODES, _decodes(2 * _MLA_DIM), _dense_mla),
        ("sparse MLA decode", _DECODES, _decodes(MLA_TOKEN_BYTES), _sparse_decode),
        ("bf16 MLA prefill", _PREFILLS, long_prefills, partial(_sparse_prefill, fp8_products=False)),
        ("fp8 MLA prefill", _PREFILLS, long_prefills, partial(_sparse_prefill, fp8_products=True)),
    ]
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    for operation, how_many, shapes, cases in operations:
        draw = Draw(sizes, operation, how_many)
        for shape, words, build in cases(draw, sizes, shapes(draw)):
            name = f"{operation} {sizes.seed}.{next(numbers[operation]):02} {words}, {shape}"
            yield Workload(name, build, operation, kind=shape.kind)
