"""A call that repeats an earlier one's launches gives what planning it afresh gives."""

import functools
import gc
import weakref
from unittest import mock

import pytest
import torch

import keysift
import oracles
from core.cases import ATTENDERS, INDEXERS, choose
from keysift.device import backend, nvrtc, replay
from keysift.selection import sifting
from poison import assert_same_bits, placed, poison_allocations
from scenes import Scene, causal, decode, normal

pytest_plugins = ["tuned"]


@pytest.fixture
def planned(monkeypatch):
    """Counts the launches that were not replayed."""
    poison_allocations(monkeypatch)
    with mock.patch.object(nvrtc.Kernel, "launch", autospec=True, side_effect=nvrtc.Kernel.launch) as launch:
        yield launch


def cumsum(device):
    x = torch.randn(150_000, device=device)
    return lambda: keysift.cumsum(x)


def topk(device):
    scores, lengths = torch.randn(3, 1001, device=device), torch.randint(1001, (3,), device=device)
    return lambda: keysift.topk(scores, 50, lengths=lengths, return_scores=True)


def indexing(operation, *arguments, **keywords):
    def build(device):
        scene = Scene(device, decode(700, 700), 64)
        q, store, _, options = INDEXERS["v32"].inputs(scene, exact=False)
        if operation is keysift.hisa_select:
            options["pooled"] = keysift.pool_keys(store, scene.rows, block_size=keywords["block_size"])
        return lambda: operation(q, store, scene.rows, *arguments, **keywords, **options)

    return build


def scores(device):
    run = indexing(keysift.index_scores, fill=False)(device)
    return lambda: run()[..., :700]


def qsa(device):
    scene = Scene(device, decode(701, 702), 64)
    q, (store, _) = normal(2, 4, 128, dtype=torch.bfloat16, device=device), scene.block_store(1, 128, "bf16", 4)
    return lambda: keysift.qsa_select(q, store, scene.rows, block_topk=9)


def attending(name, spans, width=None):
    def build(device):
        scene = Scene(device, spans, ATTENDERS[name].page_size)
        q, kv, _, _ = ATTENDERS[name].inputs(scene)
        options = {"sink": torch.randn(q.shape[1], device=device), "return_lse": True}
        options["gate"] = normal(*q.shape[:2], (kv.v or kv.k).data.shape[-1], dtype=q.dtype, device=device)
        if width is None:
            return lambda: keysift.paged_attention(q, kv, scene.rows, **options)
        indices, _ = choose(scene, 1, width)
        return lambda: keysift.sparse_attention(q, kv, scene.rows, indices, **options)

    return build


CALLS = {
    "cumsum": cumsum,
    "topk": topk,
    "index_scores": scores,
    "select": indexing(keysift.select, 50, return_scores=True),
    "hisa_select": indexing(keysift.hisa_select, 50, block_size=32, block_topk=4, return_scores=True),
    "qsa_select": qsa,
    "gqa": attending("qwen-int8", decode(300), 200),
    "mla": attending("mla-64-fp8", decode(300), 200),
    "prefill": attending("llama", causal((20, 100))),
}


@pytest.mark.ragged
@pytest.mark.parametrize("name", CALLS)
def test_other_tensors_of_the_same_shapes_are_not_planned_again(tuned_device, planned, name):
    first, second = CALLS[name](tuned_device), CALLS[name](tuned_device)
    expected = second()
    replay.REPLAYS.clear()
    earlier = first()
    planned.reset_mock()
    assert_same_bits(second(), expected)
    assert_same_bits(first(), earlier)
    assert not planned.called


@pytest.mark.ragged
def test_a_sifted_selection_is_replayed_with_its_retries(tuned_device, planned, monkeypatch):
    monkeypatch.setattr(sifting, "_L2_SCORES", 0)
    monkeypatch.setattr(sifting, "_depth", lambda k: 1)
    for _ in range(2):
        scene = Scene(tuned_device, decode(2000, 30), 64, capacity=32768)
        q, store, keys, options = INDEXERS["v32"].inputs(scene)
        actual = keysift.select(q, store, scene.rows, 500, return_scores=True, **options)
        oracles.assert_equal(actual, oracles.select(scene, q, keys, 500, **options))
    assert planned.call_count == 6


@pytest.mark.ragged
@pytest.mark.parametrize("spans", [decode(*range(300, 320)), causal((9, 300), (11, 200))], ids=["decode", "prefill"])
def test_pieces_of_the_rows_are_replayed(tuned_device, planned, spans):
    for _ in range(2):
        scene = Scene(tuned_device, spans, 64, capacity=32768)
        q, store, keys, options = INDEXERS["v32"].inputs(scene)
        actual = keysift.select(q, store, scene.rows, 50, return_scores=True, max_scratch_bytes=1 << 20, **options)
        oracles.assert_equal(actual, oracles.select(scene, q, keys, 50, **options))
    assert planned.call_count == 3 * 2


@pytest.mark.ragged
def test_a_replay_discards_whole_lines_wherever_its_scratch_was_allocated(tuned_device, planned):
    scene = Scene(tuned_device, decode(*[512] * 8), 64, capacity=512)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    expected, _ = oracles.select(scene, q, keys, 50, **options)
    for into_line in (0, 64):
        with mock.patch.object(torch, "empty", functools.partial(placed, into_line)):
            actual = keysift.select(q, store, scene.rows, 50, **options)
        oracles.assert_equal(actual, expected)
    assert planned.call_count == 2


def test_out_is_written_and_returned_even_when_it_is_the_input(tuned_device, planned):
    for in_place in (True, False, True, False):
        x = torch.randint(9, (500,), device=tuned_device)
        out, expected = x if in_place else torch.empty_like(x), x.cumsum(0)
        assert keysift.cumsum(x, out=out) is out
        assert torch.equal(out, expected)
    assert planned.call_count == 2


def test_a_call_that_copies_an_argument_is_never_replayed(tuned_device):
    for _ in range(3):
        scores = torch.randn(2, 200, device=tuned_device)[:, ::2]
        assert torch.equal(keysift.topk(scores, 1), scores.argmax(1, keepdim=True))


def test_a_call_that_runs_a_portable_kernel_too_is_never_replayed(tuned_device, planned):
    for _ in range(2):
        assert indexing(keysift.index_scores)(tuned_device)()[..., 700:].isneginf().all()
    assert planned.call_count == 2


def test_another_alignment_stride_or_switch_is_planned_afresh(tuned_device, planned, monkeypatch):
    buffer = torch.randn(600, device=tuned_device)
    views = [buffer[:512].view(2, 256), buffer[1:513].view(2, 256), buffer.view(2, 300)[:, :256]]
    for scores in views:
        assert torch.equal(keysift.topk(scores, 1), scores.argmax(1, keepdim=True))
    assert planned.call_count == len(views)
    monkeypatch.setenv(backend.SWITCH, "torch")
    with (
        mock.patch.object(nvrtc.Kernel, "_submit") as submit,
        mock.patch.object(backend, "attempt", return_value=False),
    ):
        keysift.topk(views[0], 1)
    assert not submit.called


def test_what_was_refused_is_still_refused(tuned_device):
    scores = torch.randn(2, 100, device=tuned_device, requires_grad=True)
    with torch.no_grad():
        keysift.topk(scores, 1)
        for k in (True, 1.0):
            with pytest.raises(TypeError, match="must be an int"):
                keysift.topk(scores, k)
    with pytest.raises(ValueError, match="requires a gradient"):
        keysift.topk(scores, 1)


def test_replays_are_bounded_and_hold_no_tensor(tuned_device, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_LAUNCHES", 2)
    storages = []
    for width in range(100, 105):
        scores = torch.randn(1, width, device=tuned_device)
        storages += [weakref.ref(x.untyped_storage()) for x in (scores, keysift.topk(scores, 3))]
        assert 0 < len(replay.REPLAYS) <= 2
    del scores
    gc.collect()
    assert not any(storage() is not None for storage in storages)
