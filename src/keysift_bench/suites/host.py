"""Python's time in a decode call whose `max_length` is new every time, eagerly and under `torch.compile`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

import keysift
from keysift import Rows
from keysift_bench import checks, inputs
from keysift_bench.inputs import PAGE, Batch
from keysift_bench.suites import attention, costs, selection
from keysift_bench.workload import Case, Ours, Sizes, Workload

_STEP = 7  # tokens from one call to the next


def _lengths(batch: Batch) -> Iterator[int]:
    return itertools.cycle(range(batch.context * 3 // 4, batch.context, _STEP))


def _traced(ours: Ours, compiled: bool) -> Ours:
    if not compiled:
        return ours
    torch.compiler.reset()
    return ours._replace(call=torch.compile(lambda *given: ours.call(*given), fullgraph=True))


def _settled(call: Callable[[], object], ours: Ours) -> Case:
    for _ in range(3):  # torch.compile traces again when it sees a length change
        call()
    return Case(ours._replace(call=call))


def _topk_case(batch: Batch, k: int, compiled: bool) -> Case:
    scores, widths = torch.randn(batch.sequences, batch.context), _lengths(batch)
    lengths = torch.full((batch.sequences,), next(widths), dtype=torch.int32)
    views = itertools.cycle([scores[:, : next(widths)] for _ in range(500)])
    ours = _traced(Ours(partial(keysift.topk, k=k, lengths=lengths), partial(checks.topk, scores, lengths)), compiled)
    return _settled(lambda: ours.call(next(views)), ours)


def _growing_case(batch: Batch, build: Callable[[Rows], Ours], compiled: bool) -> Case:
    rows, lengths = batch.make_rows(), _lengths(batch)
    rows.sequences = torch.arange(batch.sequences, dtype=torch.int32)
    rows.ends.fill_(next(lengths))
    ours = _traced(build(rows), compiled)

    def call() -> object:
        rows.max_length = next(lengths)
        return ours.call()

    return _settled(call, ours)


def _operations(sizes: Sizes, batch: Batch) -> dict[str, Callable[[Rows], Ours]]:
    count, k = batch.sequences, sizes.budget(2048)
    qwen_cache = partial(inputs.qwen_cache, count * batch.context, PAGE, "int8")
    chosen = partial(attention.qwen_selection, count, batch.context // 2, k)

    def gqa(rows: Rows, *, sparse: bool) -> Ours:
        q, gate = inputs.normal(2, count, 24, 256)
        return attention.attend(q, qwen_cache(), rows, chosen() if sparse else None, gate)

    def mla(rows: Rows) -> Ours:
        return attention.attend(inputs.normal(count, 128, 576), inputs.latents(batch)[0], rows, chosen())

    return {
        "append": lambda rows: costs.appending(qwen_cache().k, rows),
        "sparse_attention, GQA": partial(gqa, sparse=True),
        "sparse_attention, MLA": mla,
        "paged_attention": partial(gqa, sparse=False),
        "select": lambda rows: selection.exact(inputs.fp8_indexer(batch, 64, rows), k),
        "hisa_select": lambda rows: selection.hierarchical(inputs.fp8_indexer(batch, 64, rows), k, sizes.budget(64)),
        "qsa_select": lambda rows: selection.whole_blocks(inputs.qsa_indexer(batch, 4, rows), sizes.budget(512)),
    }


def host(sizes: Sizes) -> Iterator[Workload]:
    """Two rows take the most launches in attention, and many long ones in `select`. `--small` compiles nothing."""
    few, many = selection.decode(sizes, 2, 131072), selection.decode(sizes, 128, 131072)
    for compiled in (False,) if sizes.small else (False, True):
        suffix = ", compiled" * compiled
        yield Workload(f"topk, 2 rows{suffix}", partial(_topk_case, few, sizes.budget(2048), compiled))
        for name, build in _operations(sizes, few).items():
            yield Workload(f"{name}, 2 rows{suffix}", partial(_growing_case, few, build, compiled))
        select = _operations(sizes, many)["select"]
        yield Workload(f"select, 128 rows{suffix}", partial(_growing_case, many, select, compiled))
