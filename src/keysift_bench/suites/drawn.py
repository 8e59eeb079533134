"""Workloads whose shapes and other arguments are drawn from a seed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, product
from typing import NamedTuple

from keysift_bench.shapes import KINDS, Draw, Shape
from keysift_bench.suites import shaped
from keysift_bench.workload import Case, Sizes, Workload

Drawn = tuple[Shape, str, Callable[[], Case]]  # with what else was drawn, in words

_MLA_HEADS = (8, 16, 32, 64, 128)
_GQA_HEADS = ((32, 8), (64, 8), (96, 8), (40, 8), (24, 8), (28, 4), (64, 4), (16, 2), (8, 1))  # of queries, and of keys


class Group(NamedTuple):
    """`size` shapes of these `kinds`, each of which `cases` makes into a call."""

    name: str
    size: int
    shapes: Callable[[Draw], Iterator[Shape]]
    cases: Callable[[Draw, Sizes, Iterator[Shape]], Iterator[Drawn]]
    kinds: Sequence[str] = KINDS


def workloads(sizes: Sizes, groups: Iterable[Group]) -> Iterator[Workload]:
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    for name, size, shapes, cases, kinds in groups:
        draw = Draw(sizes, name, size, kinds)
        for shape, words, build in cases(draw, sizes, shapes(draw)):
            yield Workload(
                f"{name} {sizes.seed}.{next(numbers[name]):02} {words}, {shape}", build, name, kind=shape.kind
            )


def select(draw: Draw, sizes: Sizes, shapes: Iterator[Shape], k: int = 2048) -> Iterator[Drawn]:
    for shape, heads in zip(shapes, draw.deal(64, 64, 32), strict=True):
        yield shape, f"h{heads}", partial(shaped.select_case, shape, heads, sizes.budget(k))


def topk(
    draw: Draw, sizes: Sizes, shapes: Iterator[Shape], ks: Sequence[int] = (512, 1024, 2048, 2048, 4096, 8192)
) -> Iterator[Drawn]:
    """The shortest shapes take their `k` first, so that a large one goes to rows that are longer than it."""
    budgets = [*map(sizes.budget, draw.deal(*ks))]
    for shape in sorted(shapes, key=lambda shape: max(shape.lengths)):
        budgets.remove(k := next((k for k in budgets if k < max(shape.lengths)), min(budgets)))
        yield shape, f"k={k}", partial(shaped.topk_case, shape, k)


def dense_gqa(
    draw: Draw, sizes: Sizes, shapes: Iterator[Shape], counts: Sequence[tuple[int, int]] = _GQA_HEADS
) -> Iterator[Drawn]:
    for shape, heads, page in zip(shapes, draw.deal(*counts), draw.deal(16, 64, 128), strict=True):
        yield shape, f"h{heads[0]}/{heads[1]} page {page}", partial(shaped.dense_gqa_case, shape, *heads, page)


def dense_mla(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads in zip(shapes, draw.deal(*_MLA_HEADS), strict=True):
        yield shape, f"h{heads}", partial(shaped.dense_mla_case, shape, heads)


def sparse_gqa(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads, dtype in zip(shapes, draw.deal(*_GQA_HEADS), draw.deal(*shaped.GQA_DTYPES), strict=True):
        case = partial(shaped.sparse_gqa_case, shape, *heads, dtype, sizes.budget(2048))
        yield shape, f"h{heads[0]}/{heads[1]} {dtype}", case


def mass(draw: Draw, sizes: Sizes, shapes: Iterator[Shape]) -> Iterator[Drawn]:
    for shape, heads, bits in zip(shapes, draw.deal(*_GQA_HEADS), draw.deal(2, 2, 16), strict=True):
        case = partial(shaped.mass_case, shape, *heads, bits, sizes.budget(3072))
        yield shape, f"h{heads[0]}/{heads[1]} {bits} bits", case


def sparse_decode(
    draw: Draw,
    sizes: Sizes,
    shapes: Iterator[Shape],
    k: int = 2048,
    counts: Sequence[int] = _MLA_HEADS,
    dtype: str = "fp8",
) -> Iterator[Drawn]:
    for shape, heads in zip(shapes, draw.deal(*counts), strict=True):
        yield shape, f"h{heads}", partial(shaped.sparse_decode_case, shape, heads, sizes.budget(k), dtype)


def sparse_prefill(
    draw: Draw,
    sizes: Sizes,
    shapes: Iterator[Shape],
    k: int = 2048,
    counts: Sequence[int] = (128, 128, 64, 64, 32, 16),
    dtypes: Sequence[str] = ("bf16", "fp8"),
    fp8_products: bool = False,
) -> Iterator[Drawn]:
    for shape, (heads, dtype) in zip(shapes, draw.deal(*product(counts, dtypes)), strict=True):
        case = partial(shaped.sparse_prefill_case, shape, heads, dtype, sizes.budget(k), fp8_products)
        yield shape, f"h{heads} {dtype}", case


fp8_prefill = partial(sparse_prefill, counts=(128, 64), fp8_products=True)  # SGLang's takes multiples of 64 heads
