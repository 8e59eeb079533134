import pytest
import torch
from hypothesis import given, strategies

import keysift
import oracles
from core.cases import INDEXERS, Indexer, draw_scene, large, named
from oracles import assert_equal
from poison import assert_same_bits
from scenes import BF16, SINGLE, Scene, causal, decode, mixed_batch

LEAST_SCRATCH = 1 << 20


def assert_exact(scene, case, k, max_scratch_bytes=512 << 20, **keep):
    q, store, keys, options = case.inputs(scene)
    options |= keep
    actual = keysift.select(q, store, scene.rows, k, return_scores=True, max_scratch_bytes=max_scratch_bytes, **options)
    assert [x.dtype for x in actual] == [torch.int32, torch.float32]
    assert_equal(actual, oracles.select(scene, q, keys, k, **options))


@pytest.mark.ragged
@pytest.mark.parametrize("case", named(INDEXERS, simulated=["v32", "smollm", "int8"]))
def test_mixed_batch(device, case):
    assert_exact(Scene(device, mixed_batch(device), case.page_size, absent=0.15, wild=True), case, 50)


@pytest.mark.ragged
@pytest.mark.parametrize(("first", "last"), [(4, 17), large(50, 0), large(0, 50)])
def test_kept_positions_win_unless_absent(device, first, last):
    scene = Scene(device, mixed_batch(device), 16, absent=0.3)
    assert_exact(scene, INDEXERS["glm"], 50, keep_first=first, keep_last=last)


@pytest.mark.ragged
@pytest.mark.parametrize("absent", [0, 0.15])
@pytest.mark.parametrize("case", named(INDEXERS, simulated=["v32", "v32-packed", "smollm"]))
def test_rows_whose_tokens_are_all_chosen(device, case, absent):
    """Without `return_scores`, a kernel need not score them."""
    spans = [*mixed_batch(device), *causal((9, 204)), (0, 63, 129), (0, 70, 270), (0, 70, 271)]
    scene = Scene(device, spans, case.page_size, absent=absent, wild=True)
    q, store, keys, options = case.inputs(scene)
    assert_equal(
        keysift.select(q, store, scene.rows, 200, **options), oracles.select(scene, q, keys, 200, **options)[0]
    )


@pytest.mark.large
@pytest.mark.parametrize("k", [1, 2048, 8192])
def test_lengths_around_k(device, k):
    assert_exact(Scene(device, decode(k - 1, k, k + 1, 3 * k + 5), 64), INDEXERS["v32"], k)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "spans"),
    [
        ("v32", decode(131_072)),
        ("v32", causal((2, 131_072), (2, 5), (2, 70_001), (2, 2049))),
        ("v32-packed", causal((700, 32_768))),
        ("glm", causal((300, 20_000), (1, 65_537), (300, 2200))),
        ("llama", decode(65_536, 9000)),
    ],
    ids=["decode", "speculative", "prefill", "mixed", "per-head"],
)
def test_real_sizes(device, name, spans):
    assert_exact(Scene(device, spans, INDEXERS[name].page_size), INDEXERS[name], 2048)


@pytest.mark.large
@pytest.mark.parametrize("shape", ["rising", "falling", "flat", "zero"])
def test_scores_that_trend_or_plateau(device, shape):
    length, count, k = (40_000, 200, 2048) if device.type == "cuda" else (3000, 5, 256)
    scene = Scene(device, causal((count, length)), SINGLE)
    q, store, _, _ = INDEXERS["v32-packed"].inputs(scene)
    steps = torch.arange(length, device=device) // 3 + 1.0
    store.scale[:, 0, 0] = {"rising": steps, "falling": steps.flip(0), "flat": 1.0, "zero": 0.0}[shape]
    store.data.fill_(1)
    q.fill_(1)
    expected = oracles.select(scene, q, store.dequantize()[None], k)
    assert_equal(keysift.select(q, store, scene.rows, k, return_scores=True), expected)


def test_a_visible_nan_key_ranks_last(device):
    scene = Scene(device, decode(40), SINGLE)
    case = Indexer(4, 128, BF16, "bf16", SINGLE, weighted=False, relu=False)
    q, store, keys, options = case.inputs(scene)
    store.data[:6] = keys[0, :6] = torch.nan
    assert keysift.select(q, store, scene.rows, 36, **options)[0, 0].tolist() == [0, 1, *range(6, 40)]


@pytest.mark.parametrize("case", named({name: INDEXERS[name] for name in ("v32", "qwen")}, simulated=["v32"]))
def test_selection_is_exact_on_the_bits_of_index_scores(device, case):
    scene = Scene(device, mixed_batch(device), case.page_size)
    q, store, _, options = case.inputs(scene, exact=False)
    scores = keysift.index_scores(q, store, scene.rows, batch_invariant=True, **options)
    actual = keysift.select(q, store, scene.rows, 50, return_scores=True, batch_invariant=True, **options)
    assert_equal(actual, oracles.best(scores, 50, oracles.visible(scene, scene.max_length)))


@pytest.mark.parametrize("count", [large(70), 5])
def test_least_scratch_cuts_rows(device, count):
    scene = Scene(device, [*causal((count, 150), (1, 99)), (0, 20, 80)], 64, capacity=100_000)
    assert_exact(scene, INDEXERS["v32"], 50, LEAST_SCRATCH, keep_first=1, keep_last=2)


def test_least_scratch_cuts_rows_that_are_each_a_sequence(device):
    assert_exact(Scene(device, decode(70, 3, 130, 0, 99), 64, capacity=100_000), INDEXERS["v32"], 50, LEAST_SCRATCH)


@pytest.mark.large
@pytest.mark.parametrize("k", [50, 2048])
def test_least_scratch_cuts_columns(device, k):
    case = Indexer(8, 64, BF16, "bf16", 64, key_heads=4)
    scene = Scene(device, [(0, 0, 140_001), (0, 70_000, 70_020), (1, 0, 30), (0, 0, 0)], 64, absent=0.1)
    assert_exact(scene, case, k, LEAST_SCRATCH, keep_first=3, keep_last=5)


@pytest.mark.large
def test_scratch_size_does_not_change_the_bits(device):
    scene = Scene(device, causal((70, 9000), (1, 300)), 64)
    q, store, _, options = INDEXERS["v32"].inputs(scene, exact=False)
    roomy, tight = (
        keysift.select(q, store, scene.rows, 256, return_scores=True, max_scratch_bytes=size, **options)
        for size in (1 << 28, LEAST_SCRATCH)
    )
    assert_same_bits(tight, roomy)


@given(
    data=strategies.data(),
    k=strategies.integers(4, 64),
    first=strategies.integers(0, 2),
    last=strategies.integers(0, 2),
)
def test_any_rows(device, data, k, first, last):
    assert_exact(draw_scene(data, device), INDEXERS["fp8-dim-64"], k, keep_first=first, keep_last=last)
