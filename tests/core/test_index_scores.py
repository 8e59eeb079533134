import pytest
import torch
from hypothesis import given, strategies

import keysift
import oracles
from core.cases import INDEXERS, draw_scene, named
from oracles import assert_equal
from poison import Guarded
from scenes import PACKED, SINGLE, Scene, causal, decode, mixed_batch


def assert_exact(scene, case):
    q, store, keys, options = case.inputs(scene)
    out = Guarded(
        (len(q), case.key_heads, scene.max_length), torch.float32, scene.device, gap=-scene.max_length % 4 + 4
    )
    assert keysift.index_scores(q, store, scene.rows, out=out.tensor, **options) is out.tensor
    assert_equal(out.tensor, oracles.index_scores(scene, q, keys, **options))
    out.assert_intact()


@pytest.mark.ragged
@pytest.mark.parametrize("case", named(INDEXERS, simulated=set(INDEXERS) - {"llama"}))
def test_mixed_batch(device, case):
    assert_exact(Scene(device, mixed_batch(device), case.page_size, absent=0.15, wild=True), case)


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["v32", "qwen"])
@pytest.mark.parametrize("rows_each", [1, 2, 4])
def test_decode_and_speculative_decode(device, name, rows_each):
    spans = causal(*[(rows_each, length) for length in (4, 127, 128, 129, 321)])
    assert_exact(Scene(device, spans, INDEXERS[name].page_size, max_query_length=rows_each), INDEXERS[name])


@pytest.mark.ragged
@pytest.mark.parametrize("case", named({name: INDEXERS[name] for name in ("v32", "glm", "llama")}, simulated={"v32"}))
def test_a_few_rows_that_are_each_split_over_absent_pages(device, case):
    spans = [(1, 0, 40_000 if device.type == "cuda" else 1500), (-1, 0, 9), (0, 0, 130), (1000, 0, 9), (0, 0, -5)]
    scene = Scene(device, spans, case.page_size, absent=0.2, wild=True, ints=torch.int64, max_query_length=1)
    assert_exact(scene, case)


@pytest.mark.ragged
@pytest.mark.parametrize("window", [None, 50])
def test_prefill_over_one_packed_sequence(device, window):
    count = 333 if device.type == "cuda" else 11
    assert_exact(Scene(device, causal((count, count + 122), window=window), SINGLE), INDEXERS["v32-packed"])


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["v32", "v32-packed"])
def test_without_fill_every_range_is_still_written(device, name):
    scene = Scene(device, mixed_batch(device), INDEXERS[name].page_size, absent=0.2)
    q, store, keys, options = INDEXERS[name].inputs(scene)
    actual = keysift.index_scores(q, store, scene.rows, fill=False, **options)
    expected = oracles.index_scores(scene, q, keys, **options)
    assert actual.shape == expected.shape
    for t, (_, start, end) in enumerate(scene.spans):
        expected[t, :, :start], expected[t, :, end:] = actual[t, :, :start], actual[t, :, end:]
    assert_equal(actual, expected)


@pytest.mark.ragged
@pytest.mark.parametrize(("name", "max_length"), [("v32", 101), ("v32-packed", 101), ("v32", 1001), ("v32", 0)])
def test_max_length_clamps_ends_and_sets_the_width(device, name, max_length):
    case = INDEXERS[name]
    assert_exact(Scene(device, decode(300, 40, 102), case.page_size, max_length=max_length), case)


@pytest.mark.ragged
def test_int64_rows_and_an_unaligned_output(device):
    scene = Scene(device, mixed_batch(device), 64, ints=torch.int64)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    out = Guarded((len(q), 1, scene.max_length), torch.float32, device, gap=1)
    keysift.index_scores(q, store, scene.rows, out=out.tensor, **options)
    assert_equal(out.tensor, oracles.index_scores(scene, q, keys, **options))
    out.assert_intact()


@pytest.mark.ragged
def test_tokens_outside_a_packed_store_score_minus_infinity(device):
    scene = Scene(device, decode(302), SINGLE)
    q, store, keys, options = INDEXERS["v32-packed"].inputs(scene)
    inside = oracles.index_scores(scene, q, keys, **options)[0, 0]
    for offset in (-30, -32, 70, 48, 1 << 30):
        rows = keysift.Rows(scene.rows.ends, offsets=torch.tensor([offset], dtype=torch.int32, device=device))
        token = torch.arange(302, device=device) + offset
        expected = inside[token.clamp(0, 301)].masked_fill((token < 0) | (token >= 302), -torch.inf)
        assert_equal(keysift.index_scores(q, store, rows, **options)[0, 0], expected)


@pytest.mark.parametrize("case", named(INDEXERS, simulated=["v32", "qwen", "int8"]))
def test_real_numbers(device, case):
    scene = Scene(device, mixed_batch(device), case.page_size)
    q, store, keys, options = case.inputs(scene, exact=False)
    actual = keysift.index_scores(q, store, scene.rows, **options).double()
    expected = oracles.index_scores(scene, q, keys, **options)
    assert_equal(actual.isneginf(), expected.isneginf())
    # Rounding is relative to the terms, not to their sum. Tensor cores add fp8 products with about 14 bits.
    terms = oracles.index_scores(
        scene, q.float().abs(), keys.abs(), options["weights"].abs() if case.weighted else None
    )
    seen = expected.isfinite()
    assert ((actual - expected)[seen].abs() <= 2**-9 * terms[seen]).all()


def test_strided_queries_and_weights(device):
    scene = Scene(device, mixed_batch(device), PACKED)
    q, store, keys, options = INDEXERS["v32-packed"].inputs(scene)
    expected = oracles.index_scores(scene, q, keys, **options)
    head_major, weights = q.transpose(0, 1).contiguous().transpose(0, 1), options["weights"].T.contiguous().T
    assert_equal(keysift.index_scores(head_major, store, scene.rows, weights=weights.bfloat16()), expected)


@given(data=strategies.data())
def test_any_rows(device, data):
    assert_exact(draw_scene(data, device), INDEXERS["fp8-dim-64"])
