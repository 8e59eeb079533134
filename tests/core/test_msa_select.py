"""Selection of blocks by their best tokens. Small integers make every score exact, and many of them tie."""

import pytest
import torch

import keysift
import oracles
from core.cases import Indexer, large, named
from keysift.selection.msa import tuned
from oracles import assert_equal
from poison import bits
from scenes import BF16, F16, F32, FP8, PACKED, Scene, causal, decode, mixed_batch

CASES = {
    "minimax": (Indexer(4, 128, BF16, "bf16", 128), 128),
    "minimax-fp8": (Indexer(4, 128, FP8, "fp8/bare", PACKED), 128),
    "scaled": (Indexer(6, 128, FP8, "fp8", 48, key_heads=2), 128),
    "dim-64": (Indexer(1, 64, F16, "f16", 16), 128),
    "small-blocks": (Indexer(6, 80, F32, "int8/8", 7, key_heads=2), 12),
}


def assert_right(scene, case, block_size, block_topk, inputs=None, max_scratch_bytes=1 << 29, **kept):
    q, store, keys, _ = inputs or case.inputs(scene)
    options = {"block_size": block_size, "block_topk": block_topk, **kept}
    actual = keysift.msa_select(q, store, scene.rows, max_scratch_bytes=max_scratch_bytes, **options)
    assert actual.dtype == torch.int32
    assert_equal(actual, oracles.msa_select(scene, q, keys, **options))


@pytest.mark.ragged
@pytest.mark.parametrize("case", named(CASES, simulated=["minimax", "scaled", "small-blocks"]))
def test_mixed_batch(device, case):
    spans = [*mixed_batch(device), *causal((3, 1100))]
    assert_right(Scene(device, spans, case[0].page_size, absent=0.15, wild=True), *case, 4, first_blocks=1)


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["minimax-fp8", large("minimax"), large("scaled")])
@pytest.mark.parametrize("window", [None, large(700)])
def test_a_prefill_whose_sequences_change_inside_a_tile(device, name, window):
    case, size = CASES[name]
    chunks = [(700, 9000), (1, 300), (333, 4000)] if device.type == "cuda" else [(70, 1050), (1, 300), (9, 700)]
    scene = Scene(device, causal(*chunks, window=window), case.page_size, absent=0.02, max_query_length=512)
    assert_right(scene, case, size, 16 if device.type == "cuda" else 4, last_blocks=2)


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["minimax", "minimax-fp8"])
def test_keys_that_outgrow_l2(device, name, monkeypatch):
    monkeypatch.setattr(tuned, "L2_BYTES", 0)
    case, size = CASES[name]
    assert_right(Scene(device, causal((2, 2500), (2, 130), (2, 900)), case.page_size, absent=0.1), case, size, 4)


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["minimax", "minimax-fp8", "scaled", "dim-64"])
@pytest.mark.parametrize("waves", [0, 8], ids=["one part", "many"])
def test_rows_that_share_no_keys(device, name, waves, monkeypatch):
    monkeypatch.setattr(tuned, "_MOST_WAVES", waves)
    case, size = CASES[name]
    spans = [(0, 0, 2500), (1, 300, 1100), (2, 0, 0), (1000, 0, 9), (3, 127, 129)]
    scene = Scene(device, spans, case.page_size, absent=0.1, wild=True, max_query_length=1)
    with keysift.explain() as calls:
        assert_right(scene, case, size, 4, first_blocks=1)
    assert calls[0].backend != "cuda" or calls[0].kernels[0] == "decode_maxima"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["minimax", "minimax-fp8"])
def test_long_decode_rows(device, name):
    case, size = CASES[name]
    assert_right(Scene(device, decode(131072, 9, 70001), case.page_size), case, size, 16)


@pytest.mark.parametrize("name", ["minimax", "small-blocks"])
def test_nan_is_passed_over_and_nothing_need_be_kept(device, name):
    case, size = CASES[name]
    scene = Scene(device, decode(900, 650), case.page_size)
    q, store, keys, _ = case.inputs(scene)
    for broken in (torch.arange(128, 256), torch.arange(3, 900, 7)):
        spoilt = store.data if store.scale is None else store.scale
        bits(spoilt)[scene.address(scene.slots[0, broken])], keys[0, broken] = -1, torch.nan
    assert_right(scene, case, size, 3, (q, store, keys, {}), last_blocks=0)


def test_rows_are_cut_to_fit_the_scratch():
    scene = Scene(torch.device("cpu"), causal((400, 700)), 7)
    assert_right(scene, *CASES["small-blocks"], 5, max_scratch_bytes=1 << 20)
