"""A decode step through a sketch, at Llama-3-8B's geometry, against dense attention."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Store
from keysift_bench import checks, inputs
from keysift_bench.inputs import PAGE
from keysift_bench.shapes import Shape
from keysift_bench.suites.attention import dense_peer
from keysift_bench.suites.layers import then_attend
from keysift_bench.workload import Case, Ours, Sizes, Work, Workload, short

_HEADS, _KV_HEADS, _DIM = 32, 8, 128


def _case(shape: Shape, k: int) -> Case:
    rows, keep = shape.make_rows(PAGE), (4, k // 48)
    cache = inputs.normal(sum(shape.pages(PAGE)), 2, PAGE, _KV_HEADS, _DIM, dtype=torch.float16)
    keys, values = Store(cache[:, 0]), Store(cache[:, 1])
    q = inputs.normal(len(rows.ends), _HEADS, _DIM, dtype=torch.float16)
    new_keys, new_values = inputs.normal(2, len(q), _KV_HEADS, _DIM, dtype=torch.float16)

    def step(name: str, source: Store) -> Ours:
        def select() -> Tensor:
            for store in dict.fromkeys([keys, source]):
                keysift.append(store, new_keys, rows)
            keysift.append(values, new_values, rows)
            return keysift.mass_select(q, source, rows, k, keep_first=keep[0], keep_last=keep[1])

        def check(indices: Tensor) -> None:
            checks.mass_select(q, Store(source.dequantize()) if source.bits else source, rows, keep, indices)

        return then_attend(Ours(select, check, name), q, KVCache(keys, values), rows)

    attended = sum(min(length, k) * count for length, count in zip(shape.lengths, shape.queries, strict=True))
    work = Work(_KV_HEADS * (sum(shape.lengths) * (_DIM // 4 + 2) + attended * 4 * _DIM))
    ours = step("keysift", keysift.sketch(keys.data))
    return Case(ours, [dense_peer(q, rows, cache)], work, [step("keysift on the keys", keys)])


def steps(sizes: Sizes) -> Iterator[Workload]:
    k, long, medium, brief = sizes.budget(3072), sizes.tokens(131072), sizes.tokens(32768), sizes.tokens(3072)
    batches = [([medium], 1), ([long], 1), ([long] * sizes.rows(8), 1), ([long] * sizes.rows(8), 4)]
    for lengths, drafts in batches:
        name = f"step {len(lengths)}x{short(lengths[0])}, k={k}{f', {drafts} draft rows' * (drafts > 1)}"
        yield Workload(name, partial(_case, Shape("equal", lengths, [drafts] * len(lengths), lengths[0]), k))
    lengths = [long] + [brief] * sizes.rows(31)
    name = f"step {short(long)} among {len(lengths) - 1}x{short(brief)}, k={k}"
    yield Workload(name, partial(_case, Shape("one long", lengths, [1] * len(lengths), long), k))
