"""What `batch_invariant=True` costs, and what a first call does."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

import keysift
from keysift import Rows, Store
from keysift.cli import reference
from keysift.runtime.loader import loader
from keysift_bench import inputs
from keysift_bench.inputs import LATENT_DIM, ROPE_DIM, Batch
from keysift_bench.shapes import Shape
from keysift_bench.suites import attention, ranking, selection, shaped, sweep, v4
from keysift_bench.suites.selection import decode, label, prefill
from keysift_bench.workload import Case, Ours, Peer, Sizes, Workload


def _invariant_case(build: Callable[[], Case]) -> Case:
    case = build()
    ours = case.ours._replace(call=partial(case.ours.call, batch_invariant=True))
    return Case(ours, [Peer("keysift by default", lambda: case.ours.call)], case.work)


def invariant(sizes: Sizes) -> Iterator[Workload]:
    k, builds = sizes.budget(2048), {}
    for batch in (prefill(sizes, 32768), decode(sizes, 1, 32768), decode(sizes, 32, 32768)):
        builds[f"select {label(batch, 64)}"] = partial(selection.select_case, batch, 64, k)
        builds[f"mla {label(batch, 64)}"] = partial(attention.mla_case, batch, 64, k)
    for count, heads in ((64, 64), (32, 128), (8, 32), (34, 32), (1, 16), (32, 16), (64, 16), (128, 16)):
        batch = decode(sizes, count, 32768)
        builds[f"mla {label(batch, heads)}"] = partial(attention.mla_case, batch, heads, k)
    for model, budget, shapes in (("Flash", 512, ((2, 64), (32, 64), (2, 8))), ("Pro", 1024, ((4, 128), (32, 16)))):
        for count, heads in shapes:
            batch = decode(sizes, count, 32768, 2)
            builds[f"V4 {model} {label(batch, heads)}"] = partial(
                v4.two_caches_case, batch, heads, 4, sizes.budget(budget)
            )
    decodes = [(decode(sizes, *shape), 64) for shape in ((1, 2048), (1, 32768), (64, 8192))]
    for batch, heads in (*decodes, (prefill(sizes, 8192, 1024), 128), (prefill(sizes, 8192, 1024), 16)):
        shape = Shape("equal", [batch.context] * batch.sequences, [batch.rows] * batch.sequences, batch.context)
        builds[f"dense mla {label(batch, heads)}"] = partial(shaped.dense_mla_case, shape, heads)
    for count in (1, 32, 256):
        builds[f"gqa decode bf16, {sizes.rows(count)} rows"] = partial(attention.gqa_case, sizes, count, "bf16")
    for batch in (decode(sizes, 1, 16384), decode(sizes, 32, 16384)):
        builds[f"dense {label(batch, 32)}"] = partial(attention.dense_case, batch)
    for name, build in builds.items():
        yield Workload(name, partial(_invariant_case, build))
    for drawn in sweep.sweep(sizes):
        if drawn.group == "dense MLA decode":
            yield Workload(drawn.name, partial(_invariant_case, drawn.build), "the sweep's dense MLA")


def appending(store: Store, rows: Rows) -> Ours:
    x = inputs.normal(len(rows.ends), *store.data.shape[2:])

    def check(_: None) -> None:
        written = reference.read(store, rows, 0, rows.ends[:1].long() - 1)
        if reference.relative_error(written, x[:1].double()) > 1 / 127:
            raise ValueError("wrong result in row 0: the stored token is not the appended one")

    return Ours(partial(keysift.append, store, x, rows), check)


def _append_case(batch: Batch) -> Case:
    store = inputs.qwen_cache(batch.sequences * batch.context, inputs.PAGE, "int8").k
    return Case(appending(store, batch.make_rows()))


def _warm_up_case(sizes: Sizes) -> Case:
    """A V3.2 layer, at every batch size. Its rows are as `PagedCache` gives them, but share one sequence's pages."""
    batch, most = decode(sizes, 1, 163840), sizes.rows(256)
    x, (kv, _) = inputs.fp8_indexer(batch._replace(rows=most), 64), inputs.latents(batch)
    q, new = inputs.normal(most, 128, LATENT_DIM + ROPE_DIM), inputs.normal(most, 1, LATENT_DIM)
    assert x.weights is not None and x.rows.page_table is not None and kv.rope is not None  # noqa: PT018
    weights, pages, stores = x.weights, x.rows.page_table, (x.keys, kv.k, kv.rope)

    def step(count: int, length: int) -> None:
        sequences = torch.arange(count, dtype=torch.int32, device=q.device)
        table = pages[:, : length // inputs.PAGE + 1].repeat(count, 1)
        rows = Rows(length - sequences, sequences=sequences, page_table=table, max_length=length, max_query_length=1)
        for store in stores:
            keysift.append(store, new[:count, :, : store.data.shape[-1]], rows)
        indices = keysift.select(x.q[:count], x.keys, rows, sizes.budget(2048), weights=weights[:count])
        keysift.sparse_attention(q[:count], kv, rows, indices)

    def warm_up() -> None:
        with keysift.warm_up():
            for count in range(1, most + 1):
                step(count, 1)

    def check(_: None) -> None:
        built, lengths = len(loader(q.device).functions), {round(batch.context ** (n / 70)) for n in range(71)}
        for count, length in itertools.product(range(1, most + 1), lengths if not sizes.small else [batch.context]):
            step(count, length)
        if more := len(loader(q.device).functions) - built:
            raise ValueError(f"wrong result: decoding built {more} more kernels")

    return Case(Ours(warm_up, check))


def first_calls(sizes: Sizes) -> Iterator[Workload]:
    """One call of each operation. The command runs each in processes of its own, with empty kernel caches."""
    k, one, many = sizes.budget(2048), decode(sizes, 32, 32768), prefill(sizes, 32768)
    builds = {
        "cumsum": partial(ranking.scan_case, sizes.tokens(1 << 24)),
        "topk": partial(ranking.topk_case, one.sequences, one.context, k),
        "append": partial(_append_case, decode(sizes, 32, 4096)),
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
        "warm_up, V3.2 layer, batches 1 to 256": partial(_warm_up_case, sizes),
    }
    for name, build in builds.items():
        yield Workload(name, build)
