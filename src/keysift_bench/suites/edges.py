"""Batches that the sweep draws seldom or never. A plan is most likely to be wrong there."""

from collections.abc import Iterator
from functools import partial

from keysift_bench.inputs import MLA_TOKEN_BYTES
from keysift_bench.shapes import LONGEST, Draw
from keysift_bench.suites import drawn
from keysift_bench.suites.drawn import Group
from keysift_bench.suites.sweep import decodes, index_prefills, mla_prefills
from keysift_bench.workload import Sizes, Workload

_SIZE = 24
_OTHER_GQA_HEADS = ((32, 32), (16, 8), (128, 8), (32, 4), (12, 2), (32, 2), (4, 1), (16, 1))

_topk = partial(drawn.topk, ks=(512, 1024, 2048))  # which SGLang takes


def _small_batches() -> list[Group]:
    small = partial(Draw.decodes, most_tokens=LONGEST, sequences=(1, 32))
    return [
        Group("select, small batch", _SIZE, small, drawn.select),
        Group("dense GQA, small batch", _SIZE, small, drawn.dense_gqa),
        Group("dense MLA, small batch", _SIZE, small, drawn.dense_mla),
        Group("sparse MLA, small batch", _SIZE, small, drawn.sparse_decode),
    ]


def _short_chunks(sizes: Sizes) -> list[Group]:
    index, mla = (partial(x, sequences=(1, 8), chunk_rows=(16, 512)) for x in (index_prefills, mla_prefills(sizes)))
    return [
        Group("select, short chunks", _SIZE, index, drawn.select),
        Group("topk, short chunks", _SIZE, index, _topk),
        Group("bf16 MLA, short chunks", _SIZE, mla, drawn.sparse_prefill),
        Group("fp8 MLA, short chunks", _SIZE, mla, drawn.fp8_prefill),
    ]


def _other_models(sizes: Sizes) -> list[Group]:
    mla_decodes = decodes(4 * MLA_TOKEN_BYTES)
    small_k = partial(drawn.sparse_decode, k=512, counts=(16, 32, 64, 128))  # the peer for 8 heads takes no such k
    return [
        Group("select decode, k=512", _SIZE, Draw.decodes, partial(drawn.select, k=512)),
        Group("select prefill, k=512", _SIZE, index_prefills, partial(drawn.select, k=512)),
        Group("sparse MLA decode, k=512", _SIZE, mla_decodes, small_k),
        Group("bf16 MLA prefill, k=512", _SIZE, mla_prefills(sizes), partial(drawn.sparse_prefill, k=512)),
        Group("fp8 MLA prefill, k=512", _SIZE, mla_prefills(sizes), partial(drawn.fp8_prefill, k=512)),
        Group("sparse MLA decode, bf16 cache", _SIZE, mla_decodes, partial(drawn.sparse_decode, dtype="bf16")),
        Group("dense GQA, other heads", _SIZE, decodes(16384), partial(drawn.dense_gqa, counts=_OTHER_GQA_HEADS)),
    ]


def _known_losses(sizes: Sizes) -> list[Group]:
    one_row = partial(Draw.decodes, draft_rows=(1,))
    short_drafts = partial(Draw.decodes, sequences=(1, 18), draft_rows=(3, 4), longest=8192)
    few_reads = partial(mla_prefills(sizes, 32768), sequences=(4, 16), chunk_rows=(512, 1024))
    from_codes = partial(drawn.sparse_prefill, counts=(128, 64), dtypes=("fp8",))
    return [
        Group("topk, no row over k", _SIZE, partial(Draw.decodes, longest=512), _topk, ["short"]),
        Group("topk, many short rows", _SIZE, partial(Draw.decodes, sequences=(15, 256)), _topk, ["short"]),
        Group("topk, one long of many", _SIZE, partial(one_row, sequences=(113, 256)), _topk, ["one long"]),
        Group("topk, full clusters", _SIZE, partial(one_row, sequences=(64, 112)), _topk, ["log-uniform"]),
        Group("select, short drafts", _SIZE, short_drafts, drawn.select, ["equal", "short"]),
        Group("bf16 MLA, few reads", _SIZE, few_reads, from_codes, ["equal", "log-uniform"]),
    ]


def edges(sizes: Sizes) -> Iterator[Workload]:
    groups = [*_small_batches(), *_short_chunks(sizes), *_other_models(sizes), *_known_losses(sizes)]
    return drawn.workloads(sizes, groups)
