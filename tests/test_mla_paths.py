"""Each of the Hopper MLA kernels, forced one at a time. core/test_sparse_attention.py holds the contract."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import pytest
import torch

import keysift
import oracles
from core import test_extra_cache as extra_cache
from core.cases import ATTENDERS, Attender, choose, choose_blocks
from keysift.attention.mla import launches, sections, staging_plan
from keysift.attention.mla import tuned as mla
from keysift.attention.mla.plan import MOST_WINDOW, Passes, Plan, Reading, plan_fixed_parts
from keysift.device.shares import Balance
from keysift.runtime import backend
from keysift.runtime.operation import CALLS
from oracles import assert_attention_close
from poison import Guarded, assert_same_bits, bits, poison_allocations
from scenes import BF16, F16, FP8, PACKED, SINGLE, Scene, causal, decode, normal
from tuned import running

pytest_plugins = ["tuned"]


class Path(NamedTuple):
    block: int
    case: Attender


def path(block, heads, form, page_size, layout="joined", dtype=BF16):
    return Path(block, Attender(heads, 1, 512, dtype, form, page_size, layout, rope=64))


WIDE, WIDE_FP8 = path(64, 70, "bf16", 64), path(64, 64, "fp8/128", 3)
NARROW, NARROW_FP8 = path(8, 5, "bf16", PACKED, "nhd"), path(16, 20, "fp8/128", 64)
V4, V4_NARROW = Path(64, ATTENDERS["v4"]), Path(8, ATTENDERS["v4"]._replace(heads=7, dtype=F16, page_size=2))
NO_ROPE, NO_ROPE_FP8 = Path(64, ATTENDERS["no-rope"]), Path(16, ATTENDERS["no-rope-fp8"])
EMULATED = {
    "wide": WIDE,
    "wide-fp8": WIDE_FP8,
    "8": NARROW,
    "16-fp8": NARROW_FP8,
    "v4": V4,
    "8-v4": V4_NARROW,
    "no-rope": NO_ROPE,
    "16-no-rope": NO_ROPE_FP8,
}
CODES = {"8-fp8": path(8, 7, "fp8/128", PACKED, dtype=F16), "32-fp8": path(32, 40, "fp8/128", 5, "nhd")}
ON_GPU = {**EMULATED, "wide-f16": path(64, 128, "f16", 1, "nhd", F16), "32": path(32, 40, "bf16", 48)}
PASSES = ON_GPU | {
    "16-fp8": path(16, 12, "fp8/128", 64),
    "32-fp8": path(64, 20, "fp8/128", 64),
    "32-no-rope": Path(64, NO_ROPE_FP8.case._replace(heads=20)),
    "32": path(32, 30, "f16", 48, dtype=F16),
}
FIXED = {
    "16-fp8": PASSES["16-fp8"],
    "16-no-rope": NO_ROPE_FP8,
    "8-fp8": CODES["8-fp8"],
    "8": NARROW,
    "16-v4": Path(16, V4.case._replace(heads=16)),
}
every_path = pytest.mark.parametrize(
    ("tuned_device", "path"),
    [pytest.param("emulator", path, id=f"emulator-{name}") for name, path in (EMULATED | CODES).items()]
    + [pytest.param("auto", path, id=f"auto-{name}", marks=pytest.mark.gpu) for name, path in (ON_GPU | CODES).items()],
    indirect=["tuned_device"],
)


@pytest.fixture
def force(tuned_device, monkeypatch):
    """Gives the MLA kernels a plan, and asserts that they ran."""
    poison_allocations(monkeypatch)

    def use(block, *forced, stages=1):
        def plan(gpu, rows, heads, width, reading, *others):
            return Plan(block, *forced, stages=2 if (block, reading) == (32, Reading.CODES) else stages)

        monkeypatch.setattr(mla, "plan_mla", plan)
        monkeypatch.setattr(mla, "_attend_invariantly", lambda *arguments: False)
        CALLS.clear()

    with running("mla", "sparse_attention", "paged_attention"):
        yield use


def assert_right(scene, inputs, indices=None, out_dtype=None, **options):
    q, kv, keys, values = inputs
    out = Guarded((*q.shape[:2], values.shape[-1]), out_dtype or q.dtype, scene.device, gap=8)
    attend = keysift.paged_attention if indices is None else keysift.sparse_attention
    arguments = (q, kv, scene.rows) if indices is None else (q, kv, scene.rows, indices)
    actual = attend(*arguments, return_lse=True, out=out.tensor, **options)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, indices, **options), q.dtype)
    out.assert_intact()


@pytest.mark.ragged
@pytest.mark.parametrize("parts", [1, 3, 4])
@every_path
def test_ragged_rows_with_invalid_indices(tuned_device, force, path, parts):
    force(path.block, parts, 2 if (path.block, parts) == (64, 4) else 1, stages=1 + parts % 2)
    spans = [(0, 0, 700), (1, 3, 90), (0, 0, 0), (1000, 0, 9), (0, 650, 651)]
    scene = Scene(tuned_device, spans, path.case.page_size, absent=0.15, wild=True)
    indices, named_tokens = choose(scene, 1, 461)
    indices[1, 0, 130:] = -1
    assert_right(scene, path.case.inputs(scene, named_tokens), indices)


@pytest.mark.ragged
@pytest.mark.parametrize(("parts", "width", "other_width"), [(1, 150, None), (4, 200, 100), (3, None, None)])
@pytest.mark.parametrize(
    "path", [V4, V4_NARROW, NO_ROPE, WIDE, NARROW, NARROW_FP8], ids=["v4", "8-v4", "no-rope", "wide", "8", "16-fp8"]
)
def test_parts_share_the_tiles_of_two_caches(tuned_device, force, path, parts, width, other_width):
    force(path.block, parts, 2 if (path.block, parts) == (64, 4) else 1, stages=1 + parts % 2)
    scenes = extra_cache.ragged_scenes(tuned_device, path.case.page_size, PACKED if parts == 3 else 6)
    inputs = extra_cache.two_caches(path.case, *scenes, width, other_width)
    extra_cache.assert_right(*inputs, sink=torch.randn(path.case.heads, device=tuned_device))


@pytest.fixture
def take_turns(tuned_device, monkeypatch):
    """Gives mla_persistent.cu this many rows at once, and asserts that it ran."""
    poison_allocations(monkeypatch)
    monkeypatch.setattr(mla, "plan_mla", lambda *shape: Plan(64, 1))

    def use(rows):
        monkeypatch.setattr(mla, "rows_at_once", lambda *shape: rows)
        CALLS.clear()

    with running("mla_persistent", "sparse_attention", "paged_attention"):
        yield use


# Rows of one tile or none bring a block's lookups furthest ahead of its sums.
TURN_SPANS = [(0, 0, 700), (1, 3, 90), (0, 0, 0), (1000, 0, 9), (0, 650, 651), (1, 0, 60), (0, 0, 0), (0, 9, 400)]


@pytest.mark.ragged
@pytest.mark.parametrize("rows", [1, 3, len(TURN_SPANS) - 1])
@pytest.mark.parametrize("path", [WIDE, NO_ROPE, ON_GPU["wide-f16"]], ids=["bf16", "no-rope", "f16"])
def test_a_block_takes_rows_in_turn(tuned_device, take_turns, path, rows):
    take_turns(rows)
    scene = Scene(tuned_device, TURN_SPANS, path.case.page_size, absent=0.15, wild=True)
    indices, named_tokens = choose(scene, 1, 461)
    indices[1, 0, 130:], indices[4:6, 0, 50:] = -1, -1
    gate = normal(len(TURN_SPANS), path.case.heads, 512, dtype=path.case.dtype, device=tuned_device)
    options = {"gate": gate, "sink": torch.randn(path.case.heads, device=tuned_device), "softcap": 20.0}
    assert_right(scene, path.case.inputs(scene, named_tokens), indices, **options if rows == 3 else {})


@pytest.mark.ragged
@pytest.mark.parametrize(("width", "other_width"), [(150, None), (200, 100), (None, None)])
def test_turns_go_through_two_caches(tuned_device, take_turns, width, other_width):
    take_turns(2)
    path = NO_ROPE
    scenes = extra_cache.ragged_scenes(tuned_device, path.case.page_size, 6)
    inputs = extra_cache.two_caches(path.case, *scenes, width, other_width)
    extra_cache.assert_right(*inputs, sink=torch.randn(path.case.heads, device=tuned_device))


@pytest.mark.parametrize("path", [WIDE, ON_GPU["wide-f16"]], ids=["bf16", "f16"])
def test_peaks_that_rise_late_in_turns(tuned_device, take_turns, path):
    """By so little that the weights still fit, by more, and by so much that they overflow."""
    take_turns(1)
    scene = Scene(tuned_device, [(0, 0, 300)] * 2, path.case.page_size)
    q, kv, keys, values = path.case.inputs(scene)
    for head, (position, size) in enumerate([(299, 0.3), (130, 0.7), (70, 5), (0, 0.6)]):
        q[:, 16 * head] = size * keys[0, position, 0]
    assert_right(scene, (q, kv, keys, values), torch.arange(300, device=tuned_device).expand(2, 1, -1))


@pytest.mark.parametrize("path", [WIDE, NO_ROPE], ids=["bf16", "no-rope"])
def test_turns_change_no_bits(tuned_device, monkeypatch, path):
    """A batch-invariant row may meet either kernel."""
    scene = Scene(tuned_device, TURN_SPANS[:3], path.case.page_size)
    indices, named_tokens = choose(scene, 1, 200)
    q, kv, _, _ = path.case.inputs(scene, named_tokens)
    options = {"sink": torch.randn(path.case.heads, device=tuned_device), "return_lse": True, "batch_invariant": True}
    results = []
    monkeypatch.setattr(mla, "_attend_invariantly", lambda *arguments: False)
    for kernel, rows in (("mla_wide", 3), ("mla_persistent", 2)):
        monkeypatch.setattr(mla, "rows_at_once", lambda *shape, rows=rows: rows)
        CALLS.clear()
        with running(kernel, "sparse_attention"):
            results.append(keysift.sparse_attention(q, kv, scene.rows, indices, **options))
    assert_same_bits(*results)


def no_extra_tokens(kv, rows):
    """With an extra cache, dense batch-invariant rows go through their tiles in order, and not in sections."""
    table = {name: getattr(rows, name) for name in ("sequences", "page_table", "offsets")}
    return {"extra": (kv, keysift.Rows(torch.zeros_like(rows.ends), **table))}


def invariant_call(device, path, is_sparse, in_sections=False):
    """The operation's name, a call of it, and a check of its result."""
    spans = [(0, 5, 1400), (1, 3, 90), (0, 0, 0), (1000, 0, 9)]
    scene = Scene(device, spans, path.case.page_size, absent=0.15, wild=True)
    indices, named_tokens = choose(scene, 1, 1300) if is_sparse else (None, None)
    q, kv, keys, values = path.case.inputs(scene, named_tokens)
    q[0, 1] = 0.6 * keys[0, 1200, 0].nan_to_num()  # a peak that rises late
    options = {"sink": torch.randn(path.case.heads, device=device)}
    if is_sparse:
        indices[0, 0, 100:600], indices[1, 0, 130:] = -1, -1  # whole tiles, and a whole fixed part
    else:
        options |= {"softcap": 20.0, "gate": normal(*q.shape[:2], 512, dtype=q.dtype, device=device)}
    expected = oracles.attention(scene, q, keys, values, indices, **options)
    options |= {"return_lse": True, "batch_invariant": True}
    options |= {} if is_sparse or in_sections else no_extra_tokens(kv, scene.rows)
    name, arguments = ("sparse_attention", [indices]) if is_sparse else ("paged_attention", [])
    call = partial(getattr(keysift, name), q, kv, scene.rows, *arguments, **options)
    return name, call, partial(assert_attention_close, expected=expected, dtype=q.dtype)


def invariant_call_on_two_caches(device, path, width, other_width):
    """As `invariant_call`. One window just fits two passes, and one does not."""
    scene = Scene(device, [(0, 0, 600), (1, 3, 90), (0, 0, 0), (1, 0, 64)], path.case.page_size, absent=0.15)
    windows = Scene(device, [(0, 7, 7 + MOST_WINDOW), (0, 0, 0), (1, 0, 70), (0, 0, MOST_WINDOW + 1)], 6)
    q, source, extra, parts = extra_cache.two_caches(path.case, scene, windows, width, other_width)
    name, sink = "sparse_attention" if width else "paged_attention", torch.randn(path.case.heads, device=device)
    call = partial(getattr(keysift, name), q, *source, extra=extra, sink=sink, return_lse=True, batch_invariant=True)
    expected = oracles.joint_attention(parts, q, sink=sink)
    return name, call, partial(assert_attention_close, expected=expected, dtype=q.dtype)


def result_however_shared(monkeypatch, path, name, call, tiles):
    """It asserts that one block, a chain and two passes give the same bits."""
    results, whole = [], "mla_wide" if path.block == 64 else "mla_narrow"
    in_passes = [("mla_weights", plan) for plan in (Passes(1, 4, tiles), Passes(5, 8, tiles + 2), Passes(1, 16, tiles))]
    for kernel, passes in [(whole, None), ("mla_chain", None), *in_passes]:
        monkeypatch.setattr(mla, "suits_chains", lambda *shape, kernel=kernel: kernel == "mla_chain")
        monkeypatch.setattr(mla, "plan_passes", lambda *shape, passes=passes: passes)
        monkeypatch.setattr(mla, "rows_at_once", lambda gpu, rows, *others: rows)
        monkeypatch.setattr(mla, "rows_in_last_wave", lambda *shape: 0)
        CALLS.clear()
        with running(kernel, name):
            results.append(call())
        assert_same_bits(results[0], results[-1])
    return results[0]


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("path", "is_sparse"),
    [
        pytest.param(path, is_sparse, id=f"{name}-{'sparse' if is_sparse else 'dense'}")
        for name, path in PASSES.items()
        for is_sparse in (True, False)
        if not (is_sparse and path.case.heads <= 16)
    ],
)
def test_sharing_a_row_changes_no_bits(tuned_device, monkeypatch, path, is_sparse):
    poison_allocations(monkeypatch)
    name, call, assert_close = invariant_call(tuned_device, path, is_sparse)
    assert_close(result_however_shared(monkeypatch, path, name, call, 22 if is_sparse else 22 + MOST_WINDOW // 64))


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("path", "width", "other_width"),
    [
        pytest.param(V4, 300, None, id="v4-window"),
        pytest.param(V4, 200, 100, id="v4-lists"),
        pytest.param(V4_NARROW, None, None, id="8-v4-dense"),
        pytest.param(NO_ROPE, 300, None, id="no-rope-window"),
        pytest.param(PASSES["32-fp8"], 200, 100, id="32-fp8-lists"),
        pytest.param(PASSES["16-fp8"], None, None, id="16-fp8-dense"),
    ],
)
def test_sharing_a_row_of_two_caches_changes_no_bits(tuned_device, monkeypatch, path, width, other_width):
    poison_allocations(monkeypatch)
    name, call, assert_close = invariant_call_on_two_caches(tuned_device, path, width, other_width)
    assert_close(result_however_shared(monkeypatch, path, name, call, (width or 600) // 64 + 1 + MOST_WINDOW // 64))


def use_sections(monkeypatch, shares, run_rows):
    """With parts of 2 tiles up to 4,096 tokens, and of 3 up to twice that. Even shares are merged by teams."""
    plan = Plan(64, 1, 1, Balance(shares, 1), run_rows, part_tiles=2, sections=8)
    monkeypatch.setattr(launches, "BAND_TOKENS", 4096)
    monkeypatch.setattr(sections, "_FEW_BLOCKS", 0 if shares % 2 else 999)
    monkeypatch.setattr(mla, "plan_sections", lambda *shape: plan)
    CALLS.clear()


@pytest.mark.ragged
@every_path
def test_sections_give_the_same_bits_in_any_shares(tuned_device, monkeypatch, path):
    poison_allocations(monkeypatch)
    name, call, assert_close = invariant_call(tuned_device, path, is_sparse=False, in_sections=True)
    results = []
    for shares in (1, 4, 17):
        use_sections(monkeypatch, shares, 1)
        with running("mla_wide", name):
            results.append(call())
        assert_same_bits(results[0], results[-1])
    assert_close(results[0])


@pytest.mark.ragged
@pytest.mark.parametrize(
    "spans",
    [
        pytest.param(causal((4, 130), (4, 1026), (2, 0)), id="another part, another section"),
        pytest.param(causal((4, 4098)), id="longer parts"),
        pytest.param([(0, start, 300) for start in (0, 0, 7, 7)], id="other starts"),
    ],
)
def test_rows_that_share_their_tiles_keep_their_own_parts(tuned_device, monkeypatch, spans):
    poison_allocations(monkeypatch)
    scene = Scene(tuned_device, spans, 64, absent=0.15)
    q, kv, keys, values = NARROW.case._replace(heads=11, page_size=64).inputs(scene)
    q[:4, 1] = 2 * keys[0, 129, 0].nan_to_num()  # a part that outweighs those before it
    results = []
    for shares, run_rows in ((2, 1), (5, 4)):
        use_sections(monkeypatch, shares, run_rows)
        with running("mla_wide", "paged_attention"):
            results.append(keysift.paged_attention(q, kv, scene.rows, return_lse=True, batch_invariant=True))
    assert_same_bits(*results)
    assert_attention_close(results[0], oracles.attention(scene, q, keys, values, None), q.dtype)


def test_sections_take_many_rows_in_pieces(tuned_device, monkeypatch):
    scene = Scene(tuned_device, causal((5, 514), (3, 70)), 64)
    q, kv, keys, values = NARROW.case._replace(page_size=64).inputs(scene)
    together = keysift.paged_attention(q, kv, scene.rows, return_lse=True, batch_invariant=True)
    assert_attention_close(together, oracles.attention(scene, q, keys, values, None), q.dtype)
    monkeypatch.setattr(mla, "sectioned_rows", lambda *shape: 3)
    CALLS.clear()
    with keysift.explain() as calls:
        assert_same_bits(keysift.paged_attention(q, kv, scene.rows, return_lse=True, batch_invariant=True), together)
    assert list(calls[0].kernels) == ["mla_wide", "merge_sections"] * 3


def result_in_fixed_parts(monkeypatch, path, name, call, counts, part_tiles=4):
    """It asserts that one block for each row gives the same bits as a block for each of so many parts."""
    results, reads_codes = [], path.case.form == "fp8/128"
    monkeypatch.setattr(mla, "rows_in_last_wave", lambda *shape: 0)
    for block, stages, parts in ((16, 2, 1), (8, 1, 1), (16, 1, counts[0]), *((8, 2, count) for count in counts)):
        plan = Plan(block, parts, stages=1 if reads_codes else stages, part_tiles=part_tiles)
        monkeypatch.setattr(mla, "plan_fixed_parts", lambda *shape, plan=plan: plan)
        CALLS.clear()
        with running("mla_codes" if reads_codes else "mla_narrow", name):
            results.append(call())
        assert_same_bits(results[0], results[-1])
    return results[0]


@pytest.mark.ragged
@pytest.mark.parametrize("path", FIXED.values(), ids=FIXED)
def test_fixed_parts_give_the_same_bits_in_one_block_and_in_many(tuned_device, monkeypatch, path):
    poison_allocations(monkeypatch)
    name, call, assert_close = invariant_call(tuned_device, path, is_sparse=True)
    assert_close(result_in_fixed_parts(monkeypatch, path, name, call, (6, 11)))  # the last merges in two rounds


@pytest.mark.ragged
@pytest.mark.parametrize(("width", "other_width"), [(400, None), (330, None), (100, 500)])
@pytest.mark.parametrize("name", ["16-fp8", "8", "16-v4"])
def test_fixed_parts_of_two_caches(tuned_device, monkeypatch, name, width, other_width):
    poison_allocations(monkeypatch)
    path = FIXED[name]
    _, call, assert_close = invariant_call_on_two_caches(tuned_device, path, width, other_width)
    reading = Reading.WIDENED if name == "16-v4" else Reading.VALUES
    plan = plan_fixed_parts(backend.gpu(tuned_device), 1, 8, width, reading, other_width or 0)
    assert plan.parts > 1
    assert_close(result_in_fixed_parts(monkeypatch, path, "sparse_attention", call, [plan.parts], plan.part_tiles))


@pytest.mark.ragged
@every_path
def test_dense_rows_are_split_by_their_own_lengths(tuned_device, force, path):
    force(path.block, 2)
    scene = Scene(tuned_device, [(0, 5, 330), (1, 0, 1), (0, 9, 9)], path.case.page_size, ints=torch.int64)
    assert_right(scene, path.case.inputs(scene))


@pytest.mark.ragged
@pytest.mark.parametrize("plan", [(64, 2, 2), (64, 1, 1, Balance(3, 1), 2)], ids=["pairs", "shares"])
@pytest.mark.parametrize(
    "path",
    [path(64, 70, "bf16", 64), path(64, 70, "f16", 128, "nhd", F16), NO_ROPE],
    ids=["joined", "apart", "no-rope"],
)
def test_whole_dense_tiles_come_as_boxes(tuned_device, force, monkeypatch, path, plan):
    force(*plan)
    maps, tensor_maps = [], launches._tensor_maps
    monkeypatch.setattr(launches, "_tensor_maps", lambda job: maps.append(tensor_maps(job)) or maps[-1])
    case = path.case._replace(heads=70, page_size=max(path.case.page_size, 64))
    scene = Scene(tuned_device, causal((2, 900), (2, 129), (2, 30), (2, 256)), case.page_size, absent=0.15)
    assert_right(scene, case.inputs(scene))
    assert [len(each) for each in maps] == [1 + bool(case.rope)]


@pytest.mark.ragged
@pytest.mark.parametrize("balance", [Balance(2, 3, 2), Balance(7, 0)], ids=["few", "many"])
@pytest.mark.parametrize("path", [WIDE, WIDE_FP8, NARROW, V4], ids=["wide", "fp8", "few heads", "v4"])
def test_shares_of_ragged_rows(tuned_device, force, path, balance):
    force(64, 1, 1, balance)
    spans = [(1, 3, 90), (0, 0, 700), (0, 0, 0), (1000, 0, 9), (0, 650, 651), (1, 0, 130)]
    scene = Scene(tuned_device, spans, path.case.page_size, absent=0.15, wild=True)
    gate = normal(len(spans), path.case.heads, 512, dtype=path.case.dtype, device=tuned_device)
    assert_right(scene, path.case.inputs(scene), gate=gate, sink=torch.randn(path.case.heads, device=tuned_device))


@pytest.mark.ragged
@pytest.mark.parametrize(
    "path",
    [
        path(64, 24, "bf16", 64),
        path(64, 8, "fp8/128", 16),
        Path(64, NO_ROPE.case._replace(heads=24)),
        path(64, 128, "bf16", 64),
    ],
    ids=["bf16", "fp8", "no-rope", "128 heads"],
)
def test_draft_rows_read_their_latents_together(tuned_device, force, path):
    force(64, 1, 1, Balance(3, 1), 3)
    spans = [*causal((3, 385), (2, 2), (4, 130)), (0, 100, 300), (0, 0, 0), (0, 7, 64), (1000, 0, 9)]
    scene = Scene(tuned_device, spans, path.case.page_size, absent=0.1, wild=True)
    assert_right(scene, path.case.inputs(scene), softcap=20.0)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_draft_token_that_is_not_finite_reaches_only_rows_that_see_it(tuned_device, force, fault):
    force(64, 1, 1, Balance(2, 1), 3)
    scene = Scene(tuned_device, causal((3, 200)), 64)
    q, kv, _, _ = path(64, 24, "bf16", 64).case.inputs(scene)
    before = keysift.paged_attention(q, kv, scene.rows)
    kv.k.data[scene.address(scene.slots[0, 199:])] = fault
    after = keysift.paged_attention(q, kv, scene.rows)
    assert_same_bits(after[:2], before[:2])
    assert after[2].isnan().all()


@every_path
def test_peaks_that_rise_late_and_in_some_heads_only(tuned_device, force, path):
    force(path.block, 1)
    scene = Scene(tuned_device, decode(300), path.case.page_size)
    q, kv, keys, values = path.case.inputs(scene)
    for head, (position, size) in enumerate([(299, 0.6), (130, 0.15), (70, 0.3), (0, 0.6)]):
        q[0, head] = size * keys[0, position, 0]
    assert_right(scene, (q, kv, keys, values), torch.arange(300, device=tuned_device)[None, None])


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
@pytest.mark.parametrize("plan", [(64, 4, 2), (64, 1, 1, Balance(3, 1))], ids=["pairs", "shares"])
def test_parts_in_float16_keep_latents_of_any_size(tuned_device, force, plan, size):
    force(*plan)
    scene = Scene(tuned_device, decode(500, 70), 64)
    q, kv, keys, values = NO_ROPE.case._replace(page_size=64).inputs(scene)
    kv.k.data.mul_(size)
    assert_right(scene, (q / size, kv, keys * size, values * size))


@pytest.mark.ragged
@pytest.mark.parametrize("path", [WIDE, NARROW_FP8], ids=["wide", "narrow"])
def test_softcap_sink_and_gate(tuned_device, force, path):
    scene = Scene(tuned_device, decode(100, 0), path.case.page_size)
    indices, named_tokens = choose(scene, 1, 90)
    gate = normal(2, path.case.heads, 512, dtype=F16, device=tuned_device)
    gate[1] = torch.nan
    options = {"softcap": 1.5, "sink": 3 + torch.randn(path.case.heads, device=tuned_device)}
    q, kv, keys, values = path.case.inputs(scene, named_tokens)
    expected = oracles.attention(scene, q, keys, values, indices, gate=gate.nan_to_num(), **options)
    for parts, dtype in itertools.product((1, 2), (q.dtype, torch.float32)):
        force(path.block, parts, stages=parts)
        out = torch.empty(gate.shape, dtype=dtype, device=tuned_device)
        actual = keysift.sparse_attention(q, kv, scene.rows, indices, gate=gate, out=out, return_lse=True, **options)
        assert_attention_close(actual, expected, q.dtype)


every_codes_block = pytest.mark.parametrize(("block", "stages"), [(8, 1), (16, 2), (32, 2)])


def rescaled_codes(device, heads, factors):
    """Two rows' inputs, with each group of each token's scales multiplied by one of `[300, 4]` factors."""
    scene = Scene(device, [(0, 0, 300), (0, 200, 290)], SINGLE)
    q, kv, keys, _ = path(0, heads, "fp8/128", SINGLE).case.inputs(scene)
    kv.k.scale[:300, 0] *= factors.to(device)
    keys[0, :300, 0, :512] *= factors.to(device).repeat_interleave(128, 1)
    return scene, q, kv, keys


@pytest.mark.ragged
@pytest.mark.parametrize("size", [2.0**-60, 1, 2.0**60])
@every_codes_block
def test_codes_with_scales_of_any_size_or_sign(tuned_device, force, block, stages, size):
    force(block, 1, stages=stages)
    factors = torch.exp2(torch.randint(-8, 2, (300, 4)).float())
    factors[::7, 1] *= -1
    factors[100:170], factors[250] = 0, 2.0**12
    scene, q, kv, keys = rescaled_codes(tuned_device, block - 1, factors * size)
    q[..., :512] /= size * 2**10  # token 250 then has the largest values, and not all of the weight
    q[:, 1, :512] = 0
    assert_right(scene, (q, kv, keys, keys[..., :512]), sink=torch.randn(block - 1, device=tuned_device))


@every_codes_block
def test_a_peak_that_rises_late_on_codes(tuned_device, force, block, stages):
    force(block, 1, stages=stages)
    scene, q, kv, keys = rescaled_codes(tuned_device, block, torch.ones(300, 4))
    for head, (position, size) in enumerate([(299, 0.6), (200, 0.6), (130, 0.15), (0, 1), (70, -1)]):
        q[0, head] = size * keys[0, position, 0]
    assert_right(scene, (q, kv, keys, keys[..., :512]))


@every_codes_block
def test_logits_so_large_that_a_scale_is_lost_in_their_rounding(tuned_device, force, block, stages):
    force(block, 1, stages=stages)
    scene, q, kv, keys = rescaled_codes(tuned_device, block, torch.ones(300, 4))
    for head in range(block):
        q[:, head] = 2.0 ** (20 + head % 8) * keys[0, 205 + head, 0]
    assert_right(scene, (q, kv, keys, keys[..., :512]))


@every_codes_block
def test_a_nan_in_a_query_or_in_a_code_spreads_no_further(tuned_device, force, block, stages):
    force(block, 1, stages=stages)
    scene, q, kv, _ = rescaled_codes(tuned_device, block, torch.ones(300, 4))
    before = keysift.paged_attention(q, kv, scene.rows)
    q[1, 0, 5] = torch.nan
    bits(kv.k.data)[70, 0, 300] = 0x7F
    after = keysift.paged_attention(q, kv, scene.rows)
    assert after[0].isnan().all()
    assert after[1, 0].isnan().all()
    assert_same_bits(after[1, 1:], before[1, 1:])


SMALL = {
    "128 + 32": Attender(40, 1, 128, BF16, "bf16", 16, "joined", rope=32),
    "256 + 64": Attender(12, 1, 256, F16, "f16", PACKED, rope=64),
    "256": Attender(5, 1, 256, BF16, "bf16", 3, values="k"),
}


@pytest.mark.ragged
@pytest.mark.parametrize("case", SMALL.values(), ids=SMALL)
@pytest.mark.usefixtures("force")
def test_latents_of_under_512_values(tuned_device, case):
    spans = [(0, 0, 700), (1, 3, 90), (0, 0, 0)]
    scene = Scene(tuned_device, spans, case.page_size, absent=0.15, wild=True)
    indices, named_tokens = choose(scene, 1, 461)
    q, kv, keys, values = case.inputs(scene, named_tokens)
    q[0, 1] = keys[0, indices[0, 0].clamp(0, 699).max(), 0].nan_to_num()
    options = {"sink": torch.randn(case.heads, device=tuned_device), "gate": q[..., : case.dim].clone()}
    assert_right(scene, (q, kv, keys, values), indices, **options)
    actual = keysift.sparse_attention(q, kv, scene.rows, indices, return_lse=True, batch_invariant=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, indices), q.dtype)


@pytest.mark.ragged
@pytest.mark.usefixtures("force")
def test_small_latents_in_two_caches_and_in_blocks(tuned_device):
    case = SMALL["128 + 32"]
    scene, other = extra_cache.ragged_scenes(tuned_device, case.page_size, 6)
    extra_cache.assert_right(*extra_cache.two_caches(case, scene, other, 150, None), softcap=3.0)
    blocks, named_tokens = choose_blocks(scene, 1, 9, 7)
    q, kv, keys, values = case.inputs(scene, named_tokens)
    actual = keysift.sparse_attention(q, kv, scene.rows, blocks, block_size=7, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, oracles.positions_of(blocks, 7)), q.dtype)


@pytest.mark.parametrize(("heads", "kernel", "resident"), [(64, "mla_wide", 1), (8, "mla_narrow", 2)])
def test_rows_past_the_last_full_wave_are_split(tuned_device, heads, kernel, resident):
    count = resident * backend.gpu(tuned_device).multiprocessors + 1
    scene = Scene(tuned_device, [(0, 0, 1100)] * count, 64)
    indices, named_tokens = choose(scene, 1, 1024)
    with keysift.explain() as calls:
        assert_right(scene, path(64, heads, "bf16", 64).case.inputs(scene, named_tokens), indices)
    assert calls[0].kernels[0] == kernel
    assert calls[0].kernels[2:] == ["merge"]


@pytest.mark.gpu
def test_rows_past_half_a_wave_let_the_others_be_split(hopper_gpu):
    scene = Scene(hopper_gpu, [(0, 0, 2100)] * (backend.gpu(hopper_gpu).multiprocessors // 2 + 1), 64)
    scene.rows.max_query_length = 1  # a chunk would attend to a copy
    indices, named_tokens = choose(scene, 1, 2048)
    with keysift.explain() as calls:
        assert_right(scene, WIDE_FP8.case._replace(page_size=64).inputs(scene, named_tokens), indices)
    assert calls[0].kernels == ["mla_wide", "mla_codes", "merge"]


def copy_eagerly(monkeypatch):
    monkeypatch.setattr(staging_plan.StagingPlan, "least_reads", lambda self, allotted: 1.0)
    monkeypatch.setattr(staging_plan, "_LEAST_DENSE_ROWS", 4)
    monkeypatch.setattr(mla, "_LEAST_NARROW_READS", 1)


def test_a_prefill_converts_only_its_own_pages_of_a_large_store(tuned_device, monkeypatch):
    poison_allocations(monkeypatch)
    copy_eagerly(monkeypatch)
    scene = prefill_scene(tuned_device, 64)
    indices, named_tokens = choose(scene, 1, 150)
    q, kv, *values = path(64, 20, "fp8/128", 64, "nhd").case.inputs(scene, named_tokens)
    data, scale, rope = (torch.cat([bits(x)] * 400).view(x.dtype) for x in (kv.k.data, kv.k.scale, kv.rope.data))
    scene.rows.page_table.masked_fill_(scene.rows.page_table >= len(kv.k.data), -1)
    with running("stage_latents", "sparse_attention"):
        assert_right(scene, (q, keysift.KVCache(keysift.Store(data, scale), rope=rope), *values), indices)


def allot(monkeypatch, pages, wave):
    poison_allocations(monkeypatch)
    monkeypatch.setattr(staging_plan, "_FEW_TOKENS", 0)
    monkeypatch.setattr(staging_plan.StagingPlan, "repays_allotting", lambda self: True)
    monkeypatch.setattr(staging_plan.StagingPlan, "least_reads", lambda self, allotted: 2.0)
    monkeypatch.setattr(staging_plan.StagingPlan, "most_pages", lambda self, source, allotted: pages)
    monkeypatch.setattr(mla, "rows_at_once", lambda *shape: wave)


def rows_in_fp8(*arguments):
    """Those that `precision="fp8"` rounds."""
    exact, rounded = (keysift.sparse_attention(*arguments, precision=x).float() for x in (None, "fp8"))
    assert rounded.isfinite().all()
    errors = ((rounded - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).nan_to_num()
    assert errors.max() < 0.07
    return (errors > 0.01).nonzero().flatten().tolist()


def mixed_scene(device, page_size):
    """Chunks of sequences 1, 2 and 4, among decode rows and rows that see nothing."""
    count = 50 if device.type == "cuda" else 10
    chunks = [[(sequence, 0, end - row) for row in range(count)] for sequence, end in ((1, 200), (2, 330), (4, 100))]
    spans = [(0, 3, 700), *chunks[0], (0, 0, 0), *chunks[1], (3, 0, 520), (1000, 0, 9), *chunks[2], (1, 5, 60)]
    scene = Scene(device, spans, page_size, absent=0.15, wild=True)
    scene.rows.max_query_length = count
    return scene


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("room", "copied"), [(2000, [1, 2, 4]), (400, [1]), (150, [4]), (90, [])], ids=["all", "first", "last", "none"]
)
@pytest.mark.parametrize("path", [WIDE_FP8, path(64, 70, "fp8/128", 16)], ids=["page 3", "70 heads"])
def test_only_sequences_that_repay_it_are_copied(tuned_device, monkeypatch, path, room, copied):
    """Sequences that are not copied are shared out. Products in fp8 tell the two kinds apart."""
    allot(monkeypatch, room // path.case.page_size, wave=3)
    scene = mixed_scene(tuned_device, path.case.page_size)
    indices, named_tokens = choose(scene, 1, 300)
    q, kv, *_ = inputs = path.case.inputs(scene, named_tokens)
    with running("allot_pages", "sparse_attention", "paged_attention"):
        assert_right(scene, inputs, indices, sink=torch.randn(path.case.heads, device=tuned_device))
        assert_right(scene, path.case.inputs(scene))
        assert scene.rows.sequences[rows_in_fp8(q, kv, scene.rows, indices)].unique().tolist() == copied


@pytest.mark.ragged
@pytest.mark.parametrize(("short_of_all", "left_over"), [(5, True), (0, False), (-4, False), (10, False)])
def test_a_short_last_wave_of_copied_rows_is_left_over(tuned_device, monkeypatch, short_of_all, left_over):
    """Otherwise the leftovers get a head start in its gaps."""
    scene = mixed_scene(tuned_device, WIDE_FP8.case.page_size)
    sequences = scene.rows.sequences.tolist()
    chunks = [row for row, sequence in enumerate(sequences) if sequence in (1, 2, 4)]
    short_of_all *= len(chunks) // 30
    allot(monkeypatch, 700, wave=len(chunks) + 2 - short_of_all)  # two rows see nothing
    indices, named_tokens = choose(scene, 1, 300)
    q, kv, *_ = inputs = WIDE_FP8.case.inputs(scene, named_tokens)
    with running("allot_pages", "sparse_attention"):
        assert_right(scene, inputs, indices)
        assert rows_in_fp8(q, kv, scene.rows, indices) == chunks[: len(chunks) - short_of_all * left_over]


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("copied", "full", "others"),
    [
        pytest.param(0, 2, [], id="nothing to share"),
        pytest.param(0, 1, [(3, 0, 70)], id="one round"),
        pytest.param(0, 2.5, [(3, 9, 200), (0, 0, 0), (3, 0, 1)], id="full rows to share"),
        pytest.param(1.25, 2.5, [(3, 0, 70)], id="beside a last wave"),
        pytest.param(0, 1.75, [], id="a round that is not full"),
        pytest.param(0, 0.75, [(3, 0, 290)] * 40, id="shares in its gaps"),
        pytest.param(1, 1.75, [(3, 0, 70)], id="after a full wave"),
    ],
)
def test_full_leftovers_are_taken_in_rounds(tuned_device, monkeypatch, copied, full, others):
    """`copied` and `full` count rounds. Only sequence 2 has room in the copy."""
    wave = backend.gpu(tuned_device).multiprocessors
    allot(monkeypatch, 250 // WIDE_FP8.case.page_size, wave)
    leftovers = [(row % 2, row, 700 + row) for row in range(int(full * wave))]
    spans = [*leftovers[:3], *others, *[(2, 0, 230)] * int(copied * wave), *leftovers[3:]]
    scene = Scene(tuned_device, spans, WIDE_FP8.case.page_size, absent=0.15, wild=True)
    scene.rows.max_query_length = len(spans) + 8
    indices, named_tokens = choose(scene, 1, 300)
    with running("allot_pages", "sparse_attention"):
        assert_right(scene, WIDE_FP8.case.inputs(scene, named_tokens), indices)


def test_a_short_last_wave_of_one_sequence_gets_products_in_16_bits(tuned_device, monkeypatch):
    poison_allocations(monkeypatch)
    copy_eagerly(monkeypatch)
    wave = backend.gpu(tuned_device).multiprocessors
    scene = Scene(tuned_device, causal((wave + 2, 500)), 64)
    indices, named_tokens = choose(scene, 1, 1024)
    q, kv, *_ = path(64, 64, "bf16", 64).case.inputs(scene, named_tokens)
    assert rows_in_fp8(q, kv, scene.rows, indices) == list(range(wave))


def rounded_to_e4m3(x):
    """The latent part of each vector, with a power of two as its scale."""
    latent, rope = x.float().split([512, 64], -1)
    scale = 2 ** (latent.abs().amax(-1, keepdim=True).clamp_min(2**-33).log2().floor() - 7)
    return torch.cat([(latent / scale).to(FP8).float() * scale, rope.bfloat16().float()], -1)


def prefill_scene(device, page_size):
    count = 140 if device.type == "cuda" else 12
    spans = [*causal((count, 300)), (1, 3, 90), (0, 0, 0), (1000, 0, 9), (0, 250, 251)]
    return Scene(device, spans, page_size, absent=0.15, wild=True)


@pytest.mark.ragged
@pytest.mark.parametrize("path", [WIDE_FP8, path(32, 20, "fp8/128", PACKED, "nhd", F16)], ids=["paged", "packed"])
def test_a_prefill_widens_each_latent_once(tuned_device, monkeypatch, path):
    poison_allocations(monkeypatch)
    copy_eagerly(monkeypatch)
    scene = prefill_scene(tuned_device, path.case.page_size)
    indices, named_tokens = choose(scene, 1, 150)
    with running("stage_latents", "sparse_attention", "paged_attention"):
        assert_right(scene, path.case.inputs(scene, named_tokens), indices)
        assert_right(scene, path.case.inputs(scene))


@pytest.mark.ragged
@pytest.mark.parametrize("case", [V4.case, NO_ROPE_FP8.case], ids=["v4", "no-rope"])
def test_a_prefill_widens_both_of_its_caches(tuned_device, monkeypatch, case):
    poison_allocations(monkeypatch)
    copy_eagerly(monkeypatch)
    scenes = prefill_scene(tuned_device, 64), prefill_scene(tuned_device, 6)
    inputs = extra_cache.two_caches(case._replace(heads=20), *scenes, 150, None)
    with keysift.explain() as calls:
        extra_cache.assert_right(*inputs)
    assert calls[0].kernels[:2] == ["stage_latents"] * 2


@pytest.mark.ragged
@pytest.mark.parametrize("path", [WIDE, path(64, 40, "fp8/128", PACKED, "nhd", F16)], ids=["bf16", "fp8"])
def test_products_in_fp8(tuned_device, monkeypatch, path):
    poison_allocations(monkeypatch)
    copy_eagerly(monkeypatch)
    scene = prefill_scene(tuned_device, path.case.page_size)
    indices, named_tokens = choose(scene, 1, 461)
    q, kv, keys, values = path.case.inputs(scene, named_tokens)
    q[0, 0], q[0, 1], q[0, 2] = 0, keys[0, 200, 0].nan_to_num() / 2, q[0, 2] / 1000
    sink, out = (
        torch.randn(path.case.heads, device=tuned_device),
        Guarded((*q.shape[:2], 512), q.dtype, tuned_device, 8),
    )
    with keysift.explain() as calls:
        options = {"sink": sink, "return_lse": True, "out": out.tensor}
        actual, lse = keysift.sparse_attention(q, kv, scene.rows, indices, precision="fp8", **options)
    assert calls[0].kernels == ["stage_latents", "mla_fp8"]
    exact = oracles.attention(scene, q, keys, values, indices, sink=sink)[0]
    assert (actual - exact).norm() < 0.055 * exact.norm()  # each of four roundings to e4m3 adds 2.7%
    # Given the rounded queries and latents, only the weights' rounding is left: at most 2^-4 of each.
    q, keys = rounded_to_e4m3(q), rounded_to_e4m3(keys)
    expected, expected_lse = oracles.attention(scene, q, keys, keys[..., :512], indices, sink=sink)
    assert ((actual - expected).norm(dim=-1) <= 0.07 * expected.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.03, rtol=0.003)
    out.assert_intact()


@pytest.mark.parametrize("spread", [0, 1, 6])
def test_products_in_fp8_on_tokens_that_share_their_scale_or_not(tuned_device, monkeypatch, spread):
    """The last 100 tokens' sizes differ by up to `spread` powers of two either way, and peaks rise among the others."""
    copy_eagerly(monkeypatch)
    count = backend.gpu(tuned_device).multiprocessors
    scene = Scene(tuned_device, [(0, 0, 448)] * count, SINGLE)
    q, latents = normal(count, 64, 576, dtype=BF16, device=tuned_device), torch.randn(448, 1, 576, device=tuned_device)
    latents[-100:] *= 2 ** (spread * (2 * torch.rand(100, 1, 1, device=tuned_device) - 1))
    q /= 2**spread  # or logits reach hundreds, where the tensor cores' sums of fp8 products are too coarse
    q[..., -1], latents[:, 0, -1] = 8, torch.arange(448, device=tuned_device) // 150 * 12.0
    latents = latents.to(BF16)
    kv, indices = keysift.KVCache(latents[..., :512], rope=latents[..., 512:]), torch.arange(448, device=tuned_device)
    with keysift.explain() as calls:
        arguments = q, kv, scene.rows, indices.expand(count, 1, -1)
        actual, lse = keysift.sparse_attention(*arguments, precision="fp8", return_lse=True)
    assert calls[0].kernels == ["stage_latents", "mla_fp8"]
    q, keys = rounded_to_e4m3(q), rounded_to_e4m3(latents.double()[None])
    expected, expected_lse = oracles.attention(scene, q, keys, keys[..., :512], arguments[3])
    assert ((actual - expected).norm(dim=-1) <= 0.07 * expected.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.03, rtol=0.003)


@pytest.mark.parametrize("position", [0, 300])
def test_products_in_fp8_keep_small_weights_beside_a_token_that_dominates(tuned_device, monkeypatch, position):
    copy_eagerly(monkeypatch)
    count = backend.gpu(tuned_device).multiprocessors
    latents, q = (torch.zeros(*shape, 576, dtype=BF16, device=tuned_device) for shape in ((400, 1), (count, 64)))
    latents[:, 0, 1], latents[position, 0, :2], q[..., 0] = 1, torch.tensor([1.0, 0.0]), 1
    kv = keysift.KVCache(latents[..., :512], rope=latents[..., 512:])
    rows = keysift.Rows(torch.full((count,), 400, device=tuned_device))
    indices = torch.arange(400, device=tuned_device).expand(count, 1, -1)
    with keysift.explain() as calls:
        out = keysift.sparse_attention(q, kv, rows, indices, scale=15 * math.log(2), precision="fp8")
    assert calls[0].kernels == ["stage_latents", "mla_fp8"]
    expected = torch.tensor([2**15, 399], device=tuned_device) / (2**15 + 399)
    torch.testing.assert_close(out[..., :2].float(), expected.expand(count, 64, 2), atol=0, rtol=0.01)


@pytest.mark.ragged
@pytest.mark.parametrize("path", [WIDE_FP8, NARROW, V4, V4_NARROW], ids=["wide", "narrow", "v4", "8-v4"])
def test_tiles_that_are_weighed_alone(tuned_device, force, path):
    """As with `batch_invariant`. Peaks rise late, or fall far."""
    force(path.block, 1)
    scene = Scene(tuned_device, decode(300, 0, 70), path.case.page_size, absent=0.1)
    q, kv, keys, values = path.case.inputs(scene)
    for head, (position, size) in enumerate([(299, 0.6), (130, 0.15), (0, 1), (70, -1)]):
        q[0, head] = size * keys[0, position, 0].nan_to_num()
    options = no_extra_tokens(kv, scene.rows)
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True, batch_invariant=True, **options)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, None), q.dtype)


@pytest.mark.parametrize("path", [NARROW, NARROW_FP8], ids=["8", "16-fp8"])
def test_a_second_stage_changes_no_bits(tuned_device, force, path):
    scene, results = Scene(tuned_device, decode(300, 0, 70), path.case.page_size, absent=0.1), []
    q, kv, _, _ = path.case.inputs(scene)
    for stages in (1, 2):
        force(path.block, 1, stages=stages)
        results.append(
            keysift.paged_attention(q, kv, scene.rows, batch_invariant=True, **no_extra_tokens(kv, scene.rows))
        )
    assert_same_bits(*results)


@pytest.mark.usefixtures("force")
@pytest.mark.parametrize("case", [WIDE_FP8.case, NARROW.case, NO_ROPE_FP8.case], ids=["wide", "narrow", "codes"])
def test_a_batch_invariant_row_ignores_its_neighbours_and_its_padding(tuned_device, case):
    scene = Scene(tuned_device, [(0, 0, 400)] * 3, case.page_size)
    indices, named_tokens = choose(scene, 1, 200)
    q, kv, _, _ = case.inputs(scene, named_tokens)
    together = keysift.sparse_attention(q, kv, scene.rows, indices, batch_invariant=True)
    rows = keysift.Rows(scene.rows.ends[:1], page_table=scene.rows.page_table, offsets=scene.rows.offsets)
    padded = torch.nn.functional.pad(indices[2:], (0, 999), value=-1)
    assert_same_bits(keysift.sparse_attention(q[2:], kv, rows, padded, batch_invariant=True), together[2:])
