"""Each operation on batches as servers send them, against the best peer for each, if there is one."""

from collections.abc import Callable, Iterator
from functools import partial

from keysift_bench.inputs import INDEX_TOKEN_BYTES, MLA_TOKEN_BYTES
from keysift_bench.shapes import Draw, Shape
from keysift_bench.suites import drawn
from keysift_bench.suites.drawn import Group
from keysift_bench.suites.shaped import MLA_DIM
from keysift_bench.workload import Sizes, Workload

_CACHE_BYTES = 8 << 30
_DECODES, _PREFILLS = 16, 12

Shapes = Callable[..., Iterator[Shape]]

index_prefills = partial(Draw.prefills, most_tokens=_CACHE_BYTES // INDEX_TOKEN_BYTES)


def decodes(token_bytes: int) -> Shapes:
    return partial(Draw.decodes, most_tokens=_CACHE_BYTES // token_bytes)


def mla_prefills(sizes: Sizes, least_past: int = 2048) -> Shapes:
    """Servers attend densely to a context that is shorter than `k`, so a sparse prefill's rows all see more."""
    return partial(Draw.prefills, most_tokens=1 << 20, least_past=sizes.budget(least_past))


def sweep(sizes: Sizes) -> Iterator[Workload]:
    groups = [
        Group("select decode", _DECODES, Draw.decodes, drawn.select),
        Group("select prefill", _PREFILLS, index_prefills, drawn.select),
        Group("topk", _DECODES, Draw.decodes, drawn.topk),
        Group("topk", 4, index_prefills, drawn.topk),
        Group("dense GQA decode", _DECODES, decodes(4096), drawn.dense_gqa),
        Group("sparse GQA decode", _PREFILLS, decodes(8192), drawn.sparse_gqa),
        Group("mass_select", _PREFILLS, decodes(8192), drawn.mass),
        Group("dense MLA decode", _DECODES, decodes(2 * MLA_DIM), drawn.dense_mla),
        Group("sparse MLA decode", _DECODES, decodes(MLA_TOKEN_BYTES), drawn.sparse_decode),
        Group("bf16 MLA prefill", _PREFILLS, mla_prefills(sizes), drawn.sparse_prefill),
        Group("fp8 MLA prefill", _PREFILLS, mla_prefills(sizes), drawn.fp8_prefill),
    ]
    return drawn.workloads(sizes, groups)
