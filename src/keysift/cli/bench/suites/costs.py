"""What `batch_invariant=True` costs, and what a first call does."""

from collections.abc import Callable, Iterator
from functools import partial

import keysift
from keysift.cli import reference
from keysift.cli.bench import inputs
from keysift.cli.bench.suites import attention, ranking, selection
from keysift.cli.bench.suites.selection import decode, label, prefill
from keysift.cli.bench.workload import Case, Ours, Peer, Sizes, Workload


def _invariant_case(build: Callable[[], Case]) -> Case:
    case = build()
    ours = case.ours._replace(call=partial(case.ours.call, batch_invariant=True))
    return Case(ours, [Peer("keysift by default", lambda: case.ours.call)], case.work)


def invariant(sizes: Sizes) -> Iterator[Workload]:
    k, builds = sizes.budget(2048), {}
    for batch in (prefill(sizes, 32768), decode(sizes, 1, 32768), decode(sizes, 32, 32768)):
        builds[f"select {label(batch, 64)}"] = partial(selection.select_case, batch, 64, k)
        builds[f"mla {label(batch, 64)}"] = partial(attention.mla_case, batch, 64, k)
    for count in (1, 32, 256):
        builds[f"gqa decode bf16, {sizes.rows(count)} rows"] = partial(attention.gqa_case, sizes, count, "bf16")
    for batch in (decode(sizes, 1, 16384), decode(sizes, 32, 16384)):
        builds[f"dense {label(batch, 32)}"] = partial(attention.dense_case, batch)
    for name, build in builds.items():
        yield Workload(name, partial(_invariant_case, build))


def _append_case(sizes: Sizes) -> Case:
    batch = decode(sizes, 32, 4096)
    rows, x = batch.make_rows(), inputs.normal(batch.sequences, 2, 256)
    store = inputs.qwen_cache(batch.sequences * batch.context, inputs.PAGE, "int8").k

    def check(_: None) -> None:
        written = reference.read(store, rows, 0, rows.ends[:1].long() - 1)
        if reference.relative_error(written, x[:1].double()) > 1 / 127:
            raise ValueError("wrong result in row 0: the stored token is not the appended one")

    return Case(Ours(partial(keysift.append, store, x, rows), check))


def first_calls(sizes: Sizes) -> Iterator[Workload]:
    """One call of each operation. The command runs each in processes of its own, with empty kernel caches."""
    k, one, many = sizes.budget(2048), decode(sizes, 32, 32768), prefill(sizes, 32768)
    builds = {
        "cumsum": partial(ranking.scan_case, sizes.tokens(1 << 24)),
        "topk": partial(ranking.topk_case, one.sequences, one.context, k),
        "append": partial(_append_case, sizes),
        "index_scores, decode": partial(selection.scores_case, one, 64),
        "select, prefill": partial(selection.select_case, many, 64, k),
        "select, decode": partial(selection.select_case, one, 64, k),
        "hisa_select, prefill": partial(selection.hisa_case, many, k, sizes.budget(64)),
        "qsa_select, decode": partial(selection.qsa_case, one, sizes.budget(512)),
        "sparse_attention, GQA decode": partial(attention.gqa_case, sizes, 32, "int8"),
        "sparse_attention, MLA prefill": partial(attention.mla_case, many, 128, k),
        "sparse_attention, MLA decode": partial(attention.mla_case, one, 128, k),
        "paged_attention, decode": partial(attention.dense_case, decode(sizes, 1, 16384)),
        "paged_attention, prefill": partial(attention.causal_case, sizes.tokens(8192)),
    }
    for name, build in builds.items():
        yield Workload(name, build)
