"""Index scores and the three selectors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import keysift
from keysift_bench import checks, inputs, peers, sglang
from keysift_bench.inputs import INDEX_DIM, INDEX_TOKEN_BYTES, Batch, Indexer
from keysift_bench.workload import Case, Ours, Peer, Sizes, Work, Workload, short

HISA_BLOCK, QSA_BLOCK = 128, 4
PAIRS = {"DeepGEMM + FlashInfer": peers.exact_pair, "DeepGEMM + SGLang": sglang.exact_pair}


def prefill(sizes: Sizes, context: int, rows: int = 4096) -> Batch:
    return inputs.prefill(sizes.rows(rows), sizes.tokens(context))


def decode(sizes: Sizes, sequences: int, context: int, rows: int = 1) -> Batch:
    return inputs.decode(sizes.rows(sequences), sizes.tokens(context), rows)


def label(batch: Batch, heads: int) -> str:
    if batch.paged:
        return f"decode h{heads} {batch.sequences}x{short(batch.context)}"
    return f"prefill h{heads} {batch.rows}x{short(batch.context)}"


def _standard(sizes: Sizes) -> list[tuple[Batch, int]]:
    prefills = [(prefill(sizes, context), heads) for context, heads in ((32768, 64), (131072, 64), (131072, 32))]
    return prefills + [(decode(sizes, *shape), 64) for shape in ((1, 131072), (32, 65536), (32, 131072))]


def scoring_flops(x: Indexer, keys_scored: float) -> float:
    return 2 * x.q.shape[1] * INDEX_DIM * keys_scored


def _flat_work(x: Indexer, batch: Batch) -> Work:
    return Work(batch.sequences * batch.context * INDEX_TOKEN_BYTES, fp8_flops=scoring_flops(x, int(x.rows.ends.sum())))


def pairs(x: Indexer, k: int, *, compared: bool = True) -> list[Peer]:
    agrees = checks.same_selection if compared else None
    return [Peer(name, partial(pair, x, k), agrees) for name, pair in PAIRS.items()]


def all_scores(x: Indexer) -> Ours:
    call = partial(keysift.index_scores, x.q, x.keys, x.rows, weights=x.weights, fill=False)
    return Ours(call, partial(checks.index_scores, x))


def scores_case(batch: Batch, heads: int) -> Case:
    x = inputs.fp8_indexer(batch, heads)
    return Case(all_scores(x), [Peer("DeepGEMM", partial(peers.deep_gemm_scores, x))], _flat_work(x, batch))


def scores(sizes: Sizes) -> Iterator[Workload]:
    for batch, heads in _standard(sizes):
        yield Workload(label(batch, heads), partial(scores_case, batch, heads), "scores")


def exact(x: Indexer, k: int) -> Ours:
    return Ours(partial(keysift.select, x.q, x.keys, x.rows, k, weights=x.weights), partial(checks.select, x))


def select_case(batch: Batch, heads: int, k: int, *, rising: bool = False, alone: bool = False) -> Case:
    x = inputs.fp8_indexer(batch, heads)
    if rising:
        inputs.make_rising(x, batch.context)
    others = [] if alone else pairs(x, k, compared=not rising)  # a plateau's ties may go any way
    return Case(exact(x, k), others, _flat_work(x, batch))


def _speculative_case(batch: Batch, k: int) -> Case:
    one_row = Peer("keysift with one row", lambda: select_case(batch._replace(rows=1), 64, k).ours.call)
    return select_case(batch, 64, k)._replace(peers=[one_row])


def _mostly_empty_case(batch: Batch, length: int, k: int) -> Case:
    """As in a graph that was captured for the longest context."""
    x = inputs.fp8_indexer(batch, 64)
    x.rows.ends.fill_(length)
    return Case(exact(x, k), pairs(x, k), _flat_work(x, batch._replace(context=length)))


def select(sizes: Sizes) -> Iterator[Workload]:
    k = sizes.budget(2048)
    for batch, heads in _standard(sizes):
        group = "decode" if batch.paged else "prefill"
        yield Workload(label(batch, heads), partial(select_case, batch, heads, k), group)
    for batch in (prefill(sizes, 32768), prefill(sizes, 131072), decode(sizes, 32, 131072)):
        yield Workload(f"{label(batch, 64)}, rising", partial(select_case, batch, 64, k, rising=True))
    for batch in (prefill(sizes, 8192), decode(sizes, 128, 131072)):
        yield Workload(label(batch, 64), partial(select_case, batch, 64, k))
    batch, length = decode(sizes, 64, 163840), sizes.tokens(4096)
    yield Workload(f"{label(batch, 64)}, lengths of {short(length)}", partial(_mostly_empty_case, batch, length, k))
    for rows in (2, 4):
        batch = decode(sizes, 32, 131072, rows)
        yield Workload(f"{label(batch, 64)}, {rows} speculative rows", partial(_speculative_case, batch, k))
    batch = prefill(sizes, 1 << 20, 16384)  # the pair's scores would take 64 GiB
    yield Workload(f"scratch, {label(batch, 64)}", partial(select_case, batch, 64, k, alone=True))


def hierarchical(x: Indexer, k: int, block_topk: int) -> Ours:
    """A prefill pools its keys in the call. A decode step reads pooled keys that it has maintained."""
    pooled = None if x.rows.page_table is None else keysift.pool_keys(x.keys, x.rows, block_size=HISA_BLOCK)
    options: dict[str, Any] = {
        "block_size": HISA_BLOCK,
        "block_topk": block_topk,
        "pooled": pooled,
        "weights": x.weights,
    }
    call = partial(keysift.hisa_select, x.q, x.keys, x.rows, k, **options)
    return Ours(call, partial(checks.hisa_select, x, HISA_BLOCK, block_topk))


def hisa_case(batch: Batch, k: int, block_topk: int) -> Case:
    x = inputs.fp8_indexer(batch, 64)
    scored = batch.context // HISA_BLOCK + min(block_topk * HISA_BLOCK, batch.context)
    read = batch.sequences * scored if batch.paged else batch.context
    work = Work(read * INDEX_TOKEN_BYTES, fp8_flops=scoring_flops(x, len(x.q) * scored))
    return Case(hierarchical(x, k, block_topk), pairs(x, k, compared=False), work)


def hisa(sizes: Sizes) -> Iterator[Workload]:
    prefills = [prefill(sizes, context) for context in (32768, 131072, 1 << 20)]
    for batch in (*prefills, decode(sizes, 1, 131072), decode(sizes, 32, 131072)):
        yield Workload(label(batch, 64), partial(hisa_case, batch, sizes.budget(2048), sizes.budget(64)))


def whole_blocks(x: Indexer, block_topk: int) -> Ours:
    call = partial(keysift.qsa_select, x.q, x.keys, x.rows, block_size=QSA_BLOCK, block_topk=block_topk)
    return Ours(call, partial(checks.qsa_select, x, QSA_BLOCK))


def qsa_case(batch: Batch, block_topk: int) -> Case:
    x = inputs.qsa_indexer(batch, QSA_BLOCK)
    work = Work(x.keys.data.nbytes, bf16_flops=scoring_flops(x, int(x.rows.ends.sum()) / QSA_BLOCK))
    return Case(whole_blocks(x, block_topk), work=work)


def qsa(sizes: Sizes) -> Iterator[Workload]:
    for batch in (prefill(sizes, 131072), decode(sizes, 1, 131072), decode(sizes, 32, 131072)):
        yield Workload(label(batch, 4), partial(qsa_case, batch, sizes.budget(512)))
