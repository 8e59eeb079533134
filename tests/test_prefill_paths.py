"""The Hopper prefill kernel, forced. core/test_paged_attention.py holds the contract."""

import pytest
import torch

import keysift
import oracles
from core.cases import Attender
from keysift.attention.prefill import tuned as prefill
from keysift.device.shares import Balance
from oracles import assert_attention_close
from poison import Guarded, poison_allocations
from scenes import BF16, F16, PACKED, SINGLE, Scene, causal, normal
from tuned import running

pytest_plugins = ["tuned"]

LLAMA = Attender(8, 2, 128, F16, "f16", 128)
CASES = {
    "128": LLAMA,
    "128-alone": Attender(1, 1, 128, F16, "f16", PACKED),
    "64": Attender(7, 1, 64, BF16, "bf16", 1),
    "256": Attender(12, 1, 256, BF16, "bf16", 24, "hnd"),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def _only_prefill(tuned_device, monkeypatch):
    poison_allocations(monkeypatch)
    monkeypatch.setattr(prefill, "_FEW_BLOCKS", 0)  # or these small calls would all be split
    with running("prefill", "paged_attention"):
        yield


def assert_right(scene, case, out_dtype=None, **options):
    q, kv, keys, values = case.inputs(scene)
    q *= 3  # peaks then rise in later tiles too
    out = Guarded(q.shape, out_dtype or q.dtype, scene.device, gap=8)
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True, out=out.tensor, **options)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, **options), q.dtype)
    out.assert_intact()


@pytest.mark.ragged
@every_case
def test_sequences_that_change_inside_a_block(tuned_device, case):
    spans = causal((45, 600), (1, 30), (1, 257), (37, 37), (3, 128))
    spans += [(0, 0, 0), (1000, 0, 9), (1, 5, 9), (0, 500, 501), (0, 3, 4), (0, 7, 7), (0, 127, 385)]
    assert_right(Scene(tuned_device, spans, case.page_size, absent=0.1, wild=True, max_query_length=64), case)


@pytest.mark.ragged
@pytest.mark.parametrize("window", [None, 300])
def test_few_rows_split_a_long_sequence(tuned_device, window):
    scene = Scene(tuned_device, causal((20, 2200), window=window), SINGLE)
    assert_right(scene, LLAMA)


@pytest.mark.ragged
@pytest.mark.parametrize(("capacity", "merge"), [(640, "merge"), (9000, "merge_shares")])
@pytest.mark.parametrize("length", [5, 600])
def test_a_lone_sequence_with_draft_rows_is_divided(tuned_device, monkeypatch, capacity, merge, length):
    monkeypatch.setattr(prefill, "_FEW_BLOCKS", 1)
    scene = Scene(tuned_device, causal((4, length)), 16, capacity=capacity)
    q, kv, keys, values = Attender(16, 1, 128, F16, "f16", 16).inputs(scene)
    with keysift.explain() as calls:
        actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert list(calls[0].kernels) == ["prefill", merge]
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), q.dtype)


DRAFTS = {
    "128": (3, Attender(24, 2, 128, F16, "f16", 16)),
    "64": (8, Attender(16, 1, 64, BF16, "bf16", PACKED)),
    "256": (1, Attender(40, 1, 256, BF16, "bf16", 24, "hnd")),
}


@pytest.mark.ragged
@pytest.mark.parametrize("shares", [2, 7, 40])
@pytest.mark.parametrize(("drafts", "case"), DRAFTS.values(), ids=DRAFTS)
def test_shares_of_draft_rows(tuned_device, monkeypatch, drafts, case, shares):
    monkeypatch.setattr(prefill, "plan_drafts", lambda *shape: Balance(shares, 1))
    spans = [*causal((drafts, 1025), (drafts, 9), (1, 130), (drafts, 700)), (0, 100, 300), (0, 0, 0), (0, 333, 900)]
    spans += [(1000, 0, 9), (2, 5, 5)]
    scene = Scene(tuned_device, spans, case.page_size, absent=0.1, wild=True, max_query_length=drafts)
    gate = normal(len(spans), case.heads, case.dim, dtype=torch.float32, device=tuned_device)
    assert_right(scene, case, gate=gate, sink=torch.randn(case.heads, device=tuned_device))


def test_draft_rows_are_shared_out_by_their_lengths(tuned_device):
    scene = Scene(tuned_device, causal((4, 900), (4, 20)), 16)
    q, kv, keys, values = Attender(16, 1, 128, F16, "f16", 16).inputs(scene)
    with keysift.explain() as calls:
        actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert list(calls[0].kernels) == ["prefill", "merge_shares"]
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), q.dtype)


@every_case
def test_values_that_are_not_finite_reach_only_the_rows_that_see_them(tuned_device, case):
    scene = Scene(tuned_device, causal((60, 290), window=200), SINGLE)
    q, kv, keys, values = case.inputs(scene)
    kv.v.data[35, :, -1], kv.v.data[283, :, 0], kv.v.data[286] = torch.nan, torch.inf, torch.nan
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    reached = torch.tensor([start <= 35 or end > 283 for _, start, end in scene.spans], device=tuned_device)
    expected = oracles.attention(scene, q, keys, values)
    assert_attention_close([x[~reached] for x in actual], [x[~reached] for x in expected], q.dtype)
    assert actual[0][reached].isnan().all()


@pytest.mark.ragged
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_softcap_sink_and_gate(tuned_device, out_dtype):
    scene = Scene(tuned_device, [*causal((70, 200)), (0, 0, 0)], 16)
    gate = normal(71, 8, 128, dtype=torch.float32, device=tuned_device)
    assert_right(scene, LLAMA, out_dtype, softcap=4.0, gate=gate, sink=5 + torch.randn(8, device=tuned_device))
