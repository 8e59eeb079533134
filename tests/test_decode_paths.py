"""Each way in which the Hopper GQA kernel shares out a row, forced. The core tests hold the contract."""

import pytest
import torch

import keysift
import oracles
from core.cases import ATTENDERS, Attender, choose
from keysift.attention.gqa import plan
from keysift.attention.prefill import tuned as prefill
from keysift.device.shares import Balance
from oracles import assert_attention_close
from poison import Guarded, assert_same_bits, poison_allocations
from scenes import BF16, F16, Scene, causal, normal
from tuned import running

pytest_plugins = ["tuned"]


@pytest.fixture(autouse=True)
def _only_decode(tuned_device, monkeypatch):
    monkeypatch.setattr(prefill, "_LEAST_QUERIES", 48)  # GPUs with no prefill kernel give this one up to 47
    with running("decode", "sparse_attention", "paged_attention"):
        yield


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["qwen-int8", "smollm"])
@pytest.mark.parametrize(("warps", "splits", "cluster"), [(2, 1, 1), (8, 1, 1), (8, 2, 2), (4, 16, 8)])
def test_warps_splits_and_clusters(tuned_device, monkeypatch, name, warps, splits, cluster):
    poison_allocations(monkeypatch)
    monkeypatch.setattr(plan, "_share_out", lambda *shape: (warps, splits, cluster))
    case = ATTENDERS[name]
    scene = Scene(tuned_device, [(0, 0, 900), (1, 3, 90), (0, 0, 0)], case.page_size, absent=0.1, wild=True)
    indices, named_tokens = choose(scene, 1, 723)
    q, kv, keys, values = case.inputs(scene, named_tokens)
    options = {"gate": normal(*q.shape, dtype=q.dtype, device=tuned_device)}
    options["sink"] = torch.randn(case.heads, device=tuned_device)
    out = Guarded(q.shape, q.dtype, tuned_device, gap=8)
    actual = keysift.sparse_attention(q, kv, scene.rows, indices, return_lse=True, out=out.tensor, **options)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, indices, **options), q.dtype)
    out.assert_intact()


@pytest.mark.ragged
@pytest.mark.parametrize("kept_bytes", [1 << 30, 0], ids=["in order", "in lockstep"])
@pytest.mark.parametrize("shares", [2, 9, 70])
@pytest.mark.parametrize("name", ["qwen-int8", "smollm"])
def test_shares_of_ragged_rows(tuned_device, monkeypatch, name, shares, kept_bytes):
    poison_allocations(monkeypatch)
    monkeypatch.setattr(plan, "_KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(plan, "_balance", lambda *shape: Balance(shares, 1))
    case, spans = ATTENDERS[name], [(1, 3, 90), (0, 0, 4500), (0, 0, 0), (1000, 0, 9), (2, 650, 651), (1, 0, 130)]
    scene = Scene(tuned_device, spans, case.page_size, absent=0.1, wild=True, max_query_length=1)
    q, kv, keys, values = case.inputs(scene)
    options = {"gate": normal(*q.shape, dtype=q.dtype, device=tuned_device)}
    options["sink"] = torch.randn(case.heads, device=tuned_device)
    out = Guarded(q.shape, q.dtype, tuned_device, gap=8)
    with keysift.explain() as calls:
        actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True, out=out.tensor, **options)
    assert list(calls[0].kernels) == ["decode", "merge_shares"]
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, **options), q.dtype)
    out.assert_intact()


@pytest.mark.ragged
def test_shares_of_more_rows_than_a_block_has_threads(tuned_device, monkeypatch):
    """A thread then counts three rows. The long ones are its first, second and third."""
    poison_allocations(monkeypatch)
    monkeypatch.setattr(plan, "_balance", lambda *shape: Balance(9, 1))
    spans = [(0, 0, 3000 if row in (30, 151, 260) else row % 4) for row in range(262)]
    case = Attender(2, 1, 64, F16, "f16", 16)
    scene = Scene(tuned_device, spans, case.page_size, max_query_length=1)
    q, kv, keys, values = case.inputs(scene)
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), q.dtype)


def test_forks_give_the_bits_of_copies(tuned_device, monkeypatch):
    monkeypatch.setattr(plan, "_KEPT_BYTES", 0)
    monkeypatch.setattr(plan, "_balance", lambda *shape: Balance(7, 1))
    q = normal(3, 2, 64, dtype=F16, device=tuned_device)
    pages = normal(2, 180, 16, 1, 64, dtype=F16, device=tuned_device)
    ends, own = torch.tensor([900, 960, 700], device=tuned_device), torch.arange(180, device=tuned_device).view(3, 60)
    forks = torch.cat([own[:1, :40].expand(3, -1), own[:, 40:]], 1)
    shared = keysift.paged_attention(q, keysift.KVCache(*pages), keysift.Rows(ends, page_table=forks))
    copies = keysift.KVCache(*pages[:, forks.flatten()])
    assert_same_bits(shared, keysift.paged_attention(q, copies, keysift.Rows(ends, page_table=own)))


DRAFTS = {
    "one set": (4, Attender(8, 2, 128, F16, "f16", 16)),
    "two sets": (3, Attender(7, 1, 64, BF16, "bf16", 5)),
    "two full sets": (4, Attender(16, 2, 128, BF16, "bf16", 16)),
    "three blocks": (3, Attender(12, 1, 64, F16, "f16", 16)),
}


@pytest.fixture
def two_sets(monkeypatch):
    monkeypatch.setattr(plan, "_LEAST_DOUBLED_KEYS", 0)


@pytest.mark.ragged
@pytest.mark.usefixtures("two_sets")
@pytest.mark.parametrize(("drafts", "case"), DRAFTS.values(), ids=DRAFTS)
def test_draft_rows_read_their_keys_together(tuned_device, monkeypatch, drafts, case):
    poison_allocations(monkeypatch)
    spans = [*causal((drafts, 385), (2, 2), (drafts, 130)), (0, 100, 300), (0, 0, 0), (0, 7, 64), (1000, 0, 9)]
    scene = Scene(tuned_device, spans, case.page_size, absent=0.1, wild=True, max_query_length=drafts)
    q, kv, keys, values = case.inputs(scene)
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), q.dtype)


@pytest.mark.ragged
@pytest.mark.usefixtures("two_sets")
@pytest.mark.parametrize(("drafts", "case"), DRAFTS.values(), ids=DRAFTS)
def test_draft_rows_in_lockstep(tuned_device, monkeypatch, drafts, case):
    """The share that ends the first run reads that run's last tile, which only some rows see whole, before others."""
    poison_allocations(monkeypatch)
    monkeypatch.setattr(plan, "_KEPT_BYTES", 0)
    monkeypatch.setattr(plan, "_balance", lambda *shape: Balance(3, 1))
    scene = Scene(tuned_device, causal((drafts, 1700), (drafts, 1000)), case.page_size, max_query_length=drafts)
    q, kv, keys, values = case.inputs(scene)
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), q.dtype)


@pytest.mark.usefixtures("two_sets")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize(("drafts", "case"), DRAFTS.values(), ids=DRAFTS)
def test_a_draft_token_that_is_not_finite_reaches_only_rows_that_see_it(tuned_device, drafts, case, fault):
    scene = Scene(tuned_device, causal((drafts, 200), (drafts, 9)), case.page_size)
    q, kv, _, _ = case.inputs(scene)
    before = keysift.paged_attention(q, kv, scene.rows)
    last = scene.address(scene.slots[0, 199:])
    kv.k.data[last], kv.v.data[last] = 9 * q[drafts - 1, :1], fault
    after, sees_it = keysift.paged_attention(q, kv, scene.rows), torch.arange(2 * drafts) == drafts - 1
    assert_same_bits(after[~sees_it], before[~sees_it])
    assert after[sees_it].isnan().all()


@pytest.mark.parametrize("shared_by", ["a page", "a head"])
def test_scales_that_several_tokens_share(tuned_device, shared_by):
    scene = Scene(tuned_device, [(0, 0, 700)] * 9, 16, max_query_length=1)
    q, kv, _, _ = Attender(4, 2, 128, BF16, "fp8", 16).inputs(scene)
    pages = len(kv.k.data) if shared_by == "a page" else 1
    scale = (0.1 + torch.rand(pages, 1, 2, 1, device=tuned_device)).expand(*kv.k.data.shape[:3], 1)
    shared, separate = (
        keysift.KVCache(keysift.Store(kv.k.data, each), keysift.Store(kv.v.data, each))
        for each in (scale, scale.contiguous())
    )
    assert_same_bits(keysift.paged_attention(q, shared, scene.rows), keysift.paged_attention(q, separate, scene.rows))


@pytest.mark.ragged
@pytest.mark.parametrize(("dim", "form"), [(256, "int8/64"), (128, "int8/64"), (256, "fp8/128"), (256, "fp8/64")])
def test_scales_at_any_alignment(tuned_device, dim, form):
    scene = Scene(tuned_device, [(0, 0, 700)] * 9, 16, absent=0.1, max_query_length=1)
    q, kv, keys, values = Attender(4, 2, dim, BF16, form, 16).inputs(scene)
    shifted = (keysift.Store(x.data, torch.nn.functional.pad(x.scale, (1, 0))[..., 1:]) for x in (kv.k, kv.v))
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), q.dtype)
    assert_same_bits(keysift.paged_attention(q, keysift.KVCache(*shifted), scene.rows), actual[0])


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["qwen-int8", "smollm"])
def test_padding_at_the_end_and_in_the_middle_of_a_list(tuned_device, monkeypatch, name):
    monkeypatch.setattr(plan, "_share_out", lambda *shape: (2, 1, 1))
    gaps = [(0, 500), (1, 500), (33, 500), (320, 500), (321, 500), (0, 499), (16, 330)]
    scene = Scene(tuned_device, [(0, 0, 500)] * len(gaps), ATTENDERS[name].page_size)
    q, kv, keys, values = ATTENDERS[name].inputs(scene)
    indices = torch.arange(500, dtype=torch.int32, device=tuned_device).repeat(len(gaps), 1, 1)
    for row, (start, stop) in zip(indices, gaps, strict=True):
        row[:, start:stop] = -1
    actual = keysift.sparse_attention(q, kv, scene.rows, indices, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, indices), q.dtype)
