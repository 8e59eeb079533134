"""Decode for sequences that share their first pages, as after a fork or with a prefix cache."""

from collections.abc import Callable, Iterator
from functools import partial

from keysift_bench.shapes import LONGEST, Shape
from keysift_bench.suites import shaped
from keysift_bench.workload import Case, Sizes, Work, Workload, short


def _with_no_floor(build: Callable[[Shape], Case], shape: Shape) -> Case:
    """The floor is memory's, and L2 serves most of these reads."""
    return build(shape)._replace(work=Work())


def prefixes(sizes: Sizes) -> Iterator[Workload]:
    gqa = partial(shaped.dense_gqa_case, heads=32, kv_heads=8, page_size=64)
    drafted = partial(shaped.dense_gqa_case, heads=64, kv_heads=4, page_size=64)
    k = sizes.budget(2048)
    for name, build, groups, each, drafts, prefix, own in (
        ("dense GQA h32/8", gqa, 1, 32, 1, 2048, 2048),
        ("dense GQA h32/8", gqa, 1, 32, 1, 4096, 256),
        ("dense GQA h32/8", gqa, 1, 8, 1, 32768, 256),
        ("dense GQA h32/8", gqa, 4, 5, 1, 16384, 1024),
        ("dense GQA h32/8", gqa, 8, 8, 1, 8192, 512),
        ("dense GQA h64/4, 4 draft rows", drafted, 1, 8, 4, 32768, 256),
        ("dense MLA h16", partial(shaped.dense_mla_case, heads=16), 1, 64, 1, 4096, 4096),
        ("dense MLA h16", partial(shaped.dense_mla_case, heads=16), 1, 7, 1, 131072, 256),
        ("select h64", partial(shaped.select_case, heads=64, k=k), 1, 8, 1, 131072, 256),
        ("select h64", partial(shaped.select_case, heads=64, k=k), 1, 100, 1, 16384, 256),
        ("sparse MLA h16", partial(shaped.sparse_decode_case, heads=16, k=k), 1, 128, 1, 16384, 256),
    ):
        group, shared = sizes.rows(each), sizes.tokens(prefix)
        lengths = [shared + sizes.tokens(own)] * (groups * group)
        limit = max(sizes.tokens(LONGEST), *lengths)
        shape = Shape("equal", lengths, [drafts] * len(lengths), limit, prefix=shared, group=group)
        label = f"{name}, {groups} x {group} share {short(shared)} of {short(lengths[0])}"
        yield Workload(label, partial(_with_no_floor, build, shape))
