"""`paged_attention` and `merge_attention`."""

import pytest
import torch
from hypothesis import given, strategies

import keysift
import oracles
from core.cases import ATTENDERS, Attender, draw_scene, large, named
from oracles import assert_attention_close, assert_equal
from poison import Guarded
from scenes import BF16, F16, F32, SINGLE, Scene, causal, decode, mixed_batch, normal


def assert_right(scene, case, **options):
    q, kv, keys, values = case.inputs(scene)
    out = Guarded((*q.shape[:2], values.shape[-1]), q.dtype, scene.device, gap=8)
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True, out=out.tensor, **options)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, **options), q.dtype)
    out.assert_intact()


@pytest.mark.ragged
@pytest.mark.parametrize("case", named(ATTENDERS, simulated=["llama-fp8", "smollm", "7-per-head", "96-to-16", "mla-1"]))
def test_mixed_batch(device, case):
    assert_right(Scene(device, mixed_batch(device), case.page_size, absent=0.15, wild=True), case)


@pytest.mark.ragged
@pytest.mark.parametrize(
    "name", [large("llama"), large("qwen-int8"), large("qwen-fp8"), large("smollm"), large("mla-128"), "6-per-head"]
)
def test_ragged_decode(device, name):
    case = ATTENDERS[name]
    assert_right(
        Scene(device, decode(1, 63, 0, 129, 3001 if device.type == "cuda" else 300), case.page_size, absent=0.1), case
    )


@pytest.mark.large
@pytest.mark.parametrize("length", [128, 4096, 6144, 8192, 16384])
def test_decode_where_splits_merge(device, length):
    case = ATTENDERS["llama"] if device.type == "cuda" else Attender(4, 1, 128, F16, "f16", 128)
    for lengths in ([length], [length - 1], [length + 1], [length, length // 3], [length + 1, 1, length - 1, length]):
        assert_right(Scene(device, decode(*lengths), 128, capacity=max(lengths)), case)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("name", "window", "absent"),
    [
        large("llama", None, 0),
        large("llama", 100, 0),
        large("qwen", None, 0.2),
        ("smollm", 20, 0),
        large("mla-8", None, 0),
    ],
)
def test_chunked_prefill(device, name, window, absent):
    chunks = [(300, 300), (129, 1000), (1, 77), (200, 513)] if device.type == "cuda" else [(20, 20), (18, 140)]
    assert_right(
        Scene(device, causal(*chunks, window=window), ATTENDERS[name].page_size, absent=absent), ATTENDERS[name]
    )


@pytest.mark.large
@pytest.mark.parametrize("rows_each", [2, 4])
def test_speculative_decode(device, rows_each):
    spans = causal(*[(rows_each, length) for length in (4, 129, 2049)])
    assert_right(Scene(device, spans, 128, max_query_length=rows_each), ATTENDERS["llama"])


@pytest.mark.parametrize("name", [large("llama"), "smollm"])
def test_a_later_nan_does_not_reach_earlier_rows(device, name):
    count = 200 if device.type == "cuda" else 12
    scene = Scene(device, causal((count, count + 30)), SINGLE)
    q, kv, keys, values = ATTENDERS[name].inputs(scene)
    kv.k.data[-5:] = kv.v.data[-5:] = torch.nan
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    expected = oracles.attention(scene, q, keys, values)
    assert_attention_close([x[:-5] for x in actual], [x[:-5] for x in expected], q.dtype)


@pytest.mark.ragged
@pytest.mark.parametrize(("axes", "dtype"), [("THN", F32), ("T1N", F16), large("N", F32), large("TH1", F32)])
def test_masks_broadcast(device, axes, dtype):
    case = ATTENDERS["7-per-head"]
    scene = Scene(device, mixed_batch(device), 16)
    sizes = {"T": len(scene.spans), "H": case.heads, "N": scene.max_length, "1": 1}
    mask = normal(*[sizes[axis] for axis in axes], dtype=dtype, device=device)
    assert_right(scene, case, mask=mask.masked_fill(mask < -0.5, -torch.inf), softcap=3.0)


@pytest.mark.parametrize(("name", "length"), [("7-per-head", 700), large("llama", 8192)])
def test_wholly_masked_splits_and_rows(device, name, length):
    scene = Scene(device, decode(length, length, length, length - 1), 128)
    mask = torch.full((4, 1, scene.max_length), -torch.inf, device=device)
    mask[1, :, length - 1] = mask[2, :, :3] = mask[3, :, length // 2 : length // 2 + 70] = 0
    mask[..., length:] = torch.nan
    assert_right(scene, ATTENDERS[name], mask=mask)


@pytest.mark.large
def test_windows_and_absent_pages_that_empty_whole_splits(device):
    spans = [(0, 8000, 8192), (1, 4095, 4097), (2, 0, 8192)]
    assert_right(Scene(device, spans, 128, absent=0.8), ATTENDERS["llama"])


@pytest.mark.parametrize("name", [large("llama"), "mla-1"])
@pytest.mark.parametrize("rows_each", [1, large(140)])
def test_scale_softcap_sink_and_gate(device, name, rows_each):
    case = ATTENDERS[name]
    scene = Scene(device, [*causal((rows_each, 600), (rows_each, 140)), (2, 0, 0)], case.page_size)
    gate = normal(len(scene.spans), case.heads, case.dim, dtype=case.dtype, device=device)
    assert_right(scene, case, scale=0.1, softcap=2.0, sink=4 + torch.randn(case.heads, device=device), gate=gate)


@pytest.mark.ragged
def test_max_length_clamps_ends(device):
    assert_right(Scene(device, decode(300, 40, 2**31 - 1), 24, max_length=101), ATTENDERS["6-per-head"])


@pytest.mark.gpu
def test_causal_prefill_of_8k(device):
    scene = Scene(device, causal((8192, 8192)), 128)
    q, kv, keys, values = ATTENDERS["llama"].inputs(scene)
    picked = [*range(0, 8192, 61), 8191]
    actual = [x[picked] for x in keysift.paged_attention(q, kv, scene.rows, return_lse=True)]
    expected = oracles.attention(scene.with_spans([scene.spans[t] for t in picked]), q[picked], keys, values)
    assert_attention_close(actual, expected, q.dtype)


@given(data=strategies.data())
def test_any_rows(device, data):
    assert_right(draw_scene(data, device, (5,)), ATTENDERS["7-per-head"])


@pytest.mark.ragged
@pytest.mark.parametrize(("parts", "dim", "dtype"), [(1, 80, F32), (3, 512, BF16), (37, 128, F16)])
def test_merge_ignores_parts_with_infinite_lse(device, parts, dim, dtype):
    outs, lses = normal(parts, 5, 3, dim, dtype=dtype, device=device), 3 * torch.randn(parts, 5, 3, device=device)
    lses[:, 1] += 500
    lses[:, 2] -= 500
    ignored = torch.rand(lses.shape, device=device) < 0.3
    ignored[:, 0] = True
    weights = lses.double().masked_fill(ignored, -torch.inf)
    expected = (weights.softmax(0).nan_to_num(0)[..., None] * outs).sum(0), weights.logsumexp(0)
    outs[ignored], lses[ignored] = torch.nan, (torch.randn_like(lses) * torch.inf)[ignored]
    actual = keysift.merge_attention(outs, lses)
    assert actual[0].dtype == dtype
    assert_attention_close(actual, expected, dtype)


def test_merging_the_halves_of_a_range_gives_the_whole(device):
    scene, sink = Scene(device, decode(150, 40), 16), torch.randn(3, device=device) + 3
    q, kv, keys, values = ATTENDERS["96-to-16"].inputs(scene)
    halves = scene.with_spans([(0, 0, 70), (1, 0, 40)]), scene.with_spans([(0, 70, 150), (1, 40, 40)])
    outs, lses = zip(*[keysift.paged_attention(q, kv, half.rows, return_lse=True) for half in halves], strict=True)
    actual = keysift.merge_attention(torch.stack(outs), torch.stack(lses), sink=sink)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, sink=sink), q.dtype)


def test_merging_no_parts_gives_empty_rows(device):
    out, lse = keysift.merge_attention(torch.zeros(0, 2, 3, 16, device=device), torch.zeros(0, 2, 3, device=device))
    assert_equal((out, lse), (torch.zeros(2, 3, 16), torch.full((2, 3), -torch.inf)))
