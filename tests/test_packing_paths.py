"""Scores that lie end to end where `max_length` would call for several pieces of scratch."""

import pytest
import torch

import keysift
import oracles
from absent_gpu import GPUS, absent_gpu
from core.cases import INDEXERS
from keysift.device.shares import Balance
from keysift.ranking import tuned as ranking
from keysift.ranking.plan import Plan
from keysift.runtime import driver, prepared
from keysift.runtime.nvrtc import CudaBuild
from keysift.scoring import plan
from keysift.selection import packing, sifting
from oracles import assert_equal
from poison import assert_same_bits, poison_allocations
from scenes import BF16, SINGLE, Scene, causal, decode, normal

pytest_plugins = ["tuned"]
pytestmark = pytest.mark.ragged

SMALL = {"max_scratch_bytes": 1 << 20}  # three rows of 64K scores
WIDE = 64 << 10
UNSEEN = [(0, 0, 0), (1000, 0, 9), (1, 9, 4)]


@pytest.fixture
def fitted(monkeypatch):
    """Whether the rows of each call that packs did fit."""
    poison_allocations(monkeypatch)
    verdicts, pack = [], packing.pack

    def record(program, *arguments):
        packed, spare = pack(program, *arguments)
        program.call(lambda fits: verdicts.append(bool(fits)), packed.packing.fits)
        return packed, spare

    monkeypatch.setattr(packing, "pack", record)
    return verdicts


def leave_room_for(monkeypatch, most):
    pack = packing.pack
    monkeypatch.setattr(packing, "pack", lambda program, job, columns, *_: pack(program, job, most))


def assert_exact(scene, name, k=50, return_scores=False):
    q, store, keys, options = INDEXERS[name].inputs(scene)
    expected = oracles.select(scene, q, keys, k, keep_last=2, **options)
    actual = keysift.select(q, store, scene.rows, k, keep_last=2, return_scores=return_scores, **options, **SMALL)
    assert_equal(actual, expected if return_scores else expected[0])


@pytest.mark.parametrize("balance", [None, Balance(3, 1)], ids=["fixed", "shares"])
@pytest.mark.parametrize(
    ("name", "spans", "capacity"),
    [
        ("v32", decode(700, 0, 256, 257, 30, 1), WIDE),
        ("glm", [*causal((3, 258), (1, 40), (14, 600)), *UNSEEN], WIDE),
        ("qwen", [*causal((11, 260), (1, 900), (3, 3), window=300), *UNSEEN], WIDE),
        ("llama", causal((2, 513), (2, 20), (2, 300)), WIDE // 8),
    ],
    ids=["decode", "chunks", "windows, and several rows to a thread", "key heads"],
)
def test_rows_that_fit(tuned_device, fitted, monkeypatch, name, spans, capacity, balance):
    monkeypatch.setattr(plan, "_balance", lambda *shape: balance)
    assert_exact(Scene(tuned_device, spans, INDEXERS[name].page_size, absent=0.1, capacity=capacity), name)
    assert fitted == [True]


def test_sequences_that_only_their_starts_tell_apart(tuned_device, fitted):
    spans = [(0, 0, 300), (0, 300, 301), (0, 301, 900), (0, WIDE - 700, WIDE - 1), (0, WIDE - 700, WIDE)]
    assert_exact(Scene(tuned_device, spans, SINGLE), "v32-packed", return_scores=True)
    assert fitted == [True]


@pytest.mark.parametrize(("last", "fits"), [(256, True), (257, False)])
def test_the_room_is_used_to_its_last_column(tuned_device, fitted, monkeypatch, last, fits):
    leave_room_for(monkeypatch, 2048)
    assert_exact(Scene(tuned_device, decode(1024, 1, 300, last, 0), 64, capacity=WIDE), "v32")
    assert fitted == [fits]


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(
    "top_k",
    [
        Plan(long=False, threads=1024, items=32, resident=1),
        Plan(long=True, threads=1024, items=8, resident=1, cluster=6, clusters=1),
        Plan(long=True, threads=1024, items=16, resident=1, helpers=3),
    ],
    ids=["short", "cluster", "helpers"],
)
def test_every_top_k_works_in_one_set_of_launches(tuned_device, fitted, monkeypatch, top_k, fits):
    leave_room_for(monkeypatch, 1 << (15 if fits else 14))
    monkeypatch.setattr(ranking, "plan_ranking", lambda *shape: top_k)
    monkeypatch.setattr(packing.Selection, "ranking_bytes", 1 << 20)
    assert_exact(Scene(tuned_device, decode(70, 21_000, 0, 700), 16, absent=0.1, capacity=WIDE), "glm")
    assert fitted == [fits]


@pytest.mark.parametrize(("least", "fits"), [(100, False), (1000, True)])
def test_rows_that_are_long_enough_to_be_sifted_are_not_packed(tuned_device, fitted, monkeypatch, least, fits):
    for name, value in (("_L2_SCORES", 0), ("_LEAST_MIXED_SCORES", 0), ("_LEAST_LENGTH", least)):
        monkeypatch.setattr(sifting, name, value)
    scene = Scene(tuned_device, causal((1, 2000), (4, 300)), 64, capacity=WIDE, max_query_length=128)
    with keysift.explain() as calls:
        assert_exact(scene, "v32")
    assert fitted == [fits]
    assert "topk_list" in calls[-1].kernels


@pytest.mark.parametrize(
    ("spans", "k"), [(causal((5, 300)), 50), (decode(300, 9, 70, 1), 8193)], ids=["one sequence", "no tuned top-k"]
)
def test_calls_that_do_not_pack(tuned_device, spans, k):
    with keysift.explain() as calls:
        assert_exact(Scene(tuned_device, spans, 64, capacity=WIDE), "v32", k)
    assert "pack_rows" not in calls[-1].kernels


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(
    "spans",
    [
        decode(700, 0, 256, 257, 30, 1),
        [*causal((3, 257), (3, 51), (3, 1025)), (3, 0, 300), (3, 0, 0), (3, 0, 9)],
        [*causal((2, 557), (1, 40), (2, 900), window=301), *UNSEEN],
    ],
    ids=["decode", "draft rows with fewer chunks than their run", "windows"],
)
def test_mass_has_the_same_bits_as_with_ample_scratch(tuned_device, fitted, monkeypatch, spans, fits):
    if not fits:
        leave_room_for(monkeypatch, 1024)
    scene = Scene(tuned_device, spans, 32, absent=0.05, capacity=WIDE // 4, max_query_length=3)
    q, (store, _) = normal(len(spans), 6, 64, dtype=BF16, device=tuned_device), scene.sketch(2, 64, 2)
    options = {"keep_last": 2, "sink": normal(6, dtype=torch.float32, device=tuned_device)}
    expected = keysift.mass_select(q, store, scene.rows, 50, return_scores=True, **options)
    assert_same_bits(keysift.mass_select(q, store, scene.rows, 50, return_scores=True, **options, **SMALL), expected)
    assert_equal(keysift.mass_select(q, store, scene.rows, 50, **options, **SMALL), expected[0])
    assert fitted == [fits] * 2


@pytest.mark.parametrize(("count", "packs"), [(40, True), (1100, False)])
@pytest.mark.parametrize("operation", ["select", "mass_select"])
def test_it_keeps_to_the_scratch(monkeypatch, operation, count, packs):
    """Queries of 80 dimensions are rotated into the scratch too."""
    sizes, place = [], prepared.place_scratch
    monkeypatch.setattr(prepared, "place_scratch", lambda *given: sizes.append(placed := place(*given)) or placed)
    monkeypatch.setattr(CudaBuild, "compile", lambda build: driver.Binary(b""))
    ends, table = torch.zeros(count, dtype=torch.int32), torch.zeros(2, 128, dtype=torch.int32)
    q, keys = torch.zeros(count, 16, 128, dtype=BF16), torch.zeros(1, 64, 1, 128, dtype=BF16)
    if operation == "mass_select":
        q, keys = q[..., :80], keysift.sketch(keys[..., :80])
    with absent_gpu(GPUS[90], ["triton"]), keysift.explain() as calls:
        getattr(keysift, operation)(q, keys, keysift.Rows(ends, sequences=ends, page_table=table), 8, **SMALL)
    assert ("pack_rows" in calls[0].kernels) == packs
    assert sizes[-1][1] <= SMALL["max_scratch_bytes"]


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "fits"), [(3000, True), (9000, False)])
def test_several_rows_to_a_thread_of_the_plan(hopper_gpu, fitted, length, fits):
    scene = Scene(hopper_gpu, causal((1, 100_000), (2500, length), (1, 77)), 16)
    q, store, keys, options = INDEXERS["glm"].inputs(scene)
    actual = keysift.select(q, store, scene.rows, 2048, max_scratch_bytes=64 << 20, **options)
    assert_equal(actual, oracles.select(scene, q, keys, 2048, **options)[0])
    assert fitted == [fits]


@pytest.mark.gpu
@pytest.mark.parametrize("operation", ["select", "mass_select"])
def test_calls_in_one_graph_reach_their_own_verdicts(hopper_gpu, operation):
    """They share scratch, and each replay gives every call other lengths."""
    scene = Scene(hopper_gpu, decode(*[WIDE] * 12), 64, capacity=WIDE)
    q, store, _, options = INDEXERS["v32"].inputs(scene)
    if operation == "mass_select":
        q, store, options = normal(12, 2, 64, dtype=BF16, device=hopper_gpu), scene.sketch(1, 64, 2)[0], {}
    all_ends = torch.ones(6, 12, dtype=torch.int32, device=hopper_gpu)

    def select_each(**room):
        batches = [keysift.Rows(ends, page_table=scene.rows.page_table) for ends in all_ends]
        return [getattr(keysift, operation)(q, store, rows, 500, **options, **room) for rows in batches]

    with keysift.explain() as calls:
        select_each(**SMALL)
    assert calls[0].kernels[0] == "pack_rows"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = select_each(**SMALL)
    for _ in range(30):
        longest = torch.tensor([1000, 8000, WIDE])[torch.randint(3, (6, 1))]
        all_ends.copy_(torch.rand(6, 12) * longest)
        graph.replay()
        assert_same_bits(replayed, select_each())
