"""The ways in which Hopper's selection keeps scores out of memory. core/test_select.py holds the contract."""

import pytest
import torch

import keysift
import oracles
from core.cases import INDEXERS
from keysift.device.shares import Balance
from keysift.ranking import tuned as ranking
from keysift.ranking.plan import CAPACITY, Plan
from keysift.scoring import plan
from keysift.scoring import tuned as scoring
from keysift.selection import sifting
from oracles import assert_equal
from poison import poison_allocations
from scenes import Scene, causal, decode
from tuned import running

pytest_plugins = ["tuned"]

LONG = {"capacity": 4 * CAPACITY, "max_query_length": 128}


@pytest.fixture
def retried(monkeypatch):
    """Sends even a few rows through the lists, and gathers which of them had to be scored again."""
    poison_allocations(monkeypatch)
    monkeypatch.setattr(sifting, "_L2_SCORES", 0)
    monkeypatch.setattr(sifting, "_LEAST_MIXED_SCORES", 0)
    monkeypatch.setattr(sifting, "_LEAST_LENGTH", 0)
    rows, rank_lists = [], ranking.rank_lists

    def record(program, job, lists, sizes, retry_ends):
        rank_lists(program, job, lists, sizes, retry_ends)
        program.call(lambda ends: rows.extend((ends > 0).tolist()), retry_ends)

    monkeypatch.setattr(ranking, "rank_lists", record)
    with running(("scores", "pack_rows"), "select"):
        yield rows


def assert_exact(scene, inputs, k, **keywords):
    q, store, keys, options = inputs
    actual = keysift.select(q, store, scene.rows, k, return_scores=True, **options, **keywords)
    keywords.pop("max_scratch_bytes", None)
    assert_equal(actual, oracles.select(scene, q, keys, k, **options, **keywords))


@pytest.mark.ragged
@pytest.mark.parametrize("name", ["v32", "glm"])
def test_windows_absent_pages_and_kept_positions(tuned_device, retried, name):
    spans = [*causal((7, 2500), (2, 40)), (0, 1000, 2222), (0, 0, 0), (1000, 0, 9)]
    scene = Scene(tuned_device, spans, INDEXERS[name].page_size, absent=0.1, wild=True, **LONG)
    assert_exact(scene, INDEXERS[name].inputs(scene), 50, keep_first=3, keep_last=5)
    assert len(retried) == len(spans)
    assert not any(retried[:7])


@pytest.mark.ragged
@pytest.mark.parametrize(("name", "rows"), [("v32", 1), ("v32", 2), ("v32", 3), ("v32", 4), ("glm", 1), ("glm", 4)])
@pytest.mark.parametrize("sifted", [False, True])
def test_decode_and_draft_rows(tuned_device, retried, monkeypatch, name, rows, sifted):
    monkeypatch.setattr(sifting, "_LEAST_DECODE_LIMIT", 4 * CAPACITY - sifted)
    spans = decode(4000, 1, 0, 700) if rows == 1 else causal((rows, 4000), (rows, rows), (rows, 700))
    scene = Scene(tuned_device, spans, INDEXERS[name].page_size, absent=0.1, capacity=4 * CAPACITY)
    assert_exact(scene, INDEXERS[name].inputs(scene), 50, keep_last=2)
    assert retried[:1] == [False] * sifted


@pytest.mark.ragged
@pytest.mark.parametrize("sifted", [False, True])
@pytest.mark.parametrize("name", ["v32", "glm"])
def test_decode_rows_among_chunks(tuned_device, retried, monkeypatch, name, sifted):
    """Each set of a tile has a pass that is its alone, and the chunks end inside tiles."""
    monkeypatch.setattr(plan, "_balance", lambda *shape: Balance(3, 1))
    monkeypatch.setattr(sifting, "_LEAST_MIXED_SCORES", 0 if sifted else 1 << 40)
    spans = causal(*[(1, 100 + 90 * row) for row in range(13)], (19, 700), (2, 1300), (5, 400))
    scene = Scene(tuned_device, spans, INDEXERS[name].page_size, absent=0.1, **LONG)
    assert_exact(scene, INDEXERS[name].inputs(scene), 50, keep_last=2)
    assert len(retried) == len(spans) * sifted


@pytest.mark.ragged
@pytest.mark.parametrize("balance", [Balance(2, 3), Balance(11, 0), Balance(11, 1)], ids=["few", "free starts", "many"])
@pytest.mark.parametrize(("name", "rows"), [("v32", 1), ("v32", 3), ("v32", 20), ("llama", 1)])
def test_shares_of_ragged_rows(tuned_device, monkeypatch, name, rows, balance):
    poison_allocations(monkeypatch)
    monkeypatch.setattr(plan, "_balance", lambda *shape: balance)
    monkeypatch.setattr(plan, "_FEW_UNSHARED_STAGES", 0)
    spans = [*causal((rows, 130), (rows, 1500), (1, 1), (1, 300)), (0, 0, 0), (1, 700, 900), (1000, 0, 9), (2, 0, 1)]
    scene = Scene(tuned_device, spans, INDEXERS[name].page_size, absent=0.1, wild=True, max_query_length=rows)
    with running("scores", "select"):
        assert_exact(scene, inputs := INDEXERS[name].inputs(scene), 50, keep_last=2)
        # With no scores to return, most of these rows need none. In a prefill, only their start cost then puts them in
        # a share. A decode step skips them.
        if balance.start_cost or rows < 20:
            q, store, keys, options = inputs
            expected = oracles.select(scene, q, keys, 300, **options)[0]
            assert_equal(keysift.select(q, store, scene.rows, 300, **options), expected)


@pytest.mark.ragged
@pytest.mark.parametrize("shares", [24, 14, 9, 7, 6], ids=["1 stage", "2 stages", "3 stages", "4 stages", "too few"])
@pytest.mark.parametrize("rows", [2, 3])
def test_short_rows_get_whole_shares(tuned_device, monkeypatch, rows, shares):
    """Tiles of 9, 4, 8 and 3 stages, which two warps count, among those that are too short to be scored."""
    poison_allocations(monkeypatch)
    monkeypatch.setattr(plan, "_balance", lambda *shape: Balance(shares, 3))
    monkeypatch.setattr(plan, "_FEW_UNSHARED_STAGES", 0)
    lengths = [9, 1100, 400, *[20] * 30, 1024, 5, 310]
    scene = Scene(tuned_device, causal(*[(rows, length) for length in lengths]), 64, max_query_length=rows)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    with running("scores", "select"):
        actual = keysift.select(q, store, scene.rows, 50, **options)
    assert_equal(actual, oracles.select(scene, q, keys, 50, **options)[0])


@pytest.mark.ragged
@pytest.mark.parametrize("ints", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "top_k",
    [
        Plan(long=False, threads=1024, items=32, resident=1),
        Plan(long=True, threads=1024, items=8, resident=1, cluster=6, clusters=2),
        Plan(long=True, threads=1024, items=16, resident=1, helpers=3),
    ],
    ids=["short", "cluster", "helpers"],
)
def test_top_k_reads_the_ends_of_rows_as_scoring_does(tuned_device, monkeypatch, top_k, ints):
    """Some pass max_length, are negative, or belong to no sequence."""
    poison_allocations(monkeypatch)
    known, rank = [], ranking.rank
    monkeypatch.setattr(ranking, "plan_ranking", lambda *shape: top_k)
    monkeypatch.setattr(
        ranking, "rank", lambda program, job, wanted: known.append(job.known_rows) or rank(program, job)
    )
    spans = [(0, 0, 30_000), (-1, 0, 21_000), (1, 0, 700), (1000, 0, 9), (1, 0, -5), (1, 0, 30)]
    scene = Scene(tuned_device, spans, 64, absent=0.1, ints=ints, max_length=21_001, max_query_length=1)
    with running("scores", "select"):
        assert_exact(scene, INDEXERS["glm"].inputs(scene), 50)
    assert known[0] is not None


@pytest.mark.ragged
def test_a_row_of_k_tokens_that_starts_inside_a_vector_gets_no_team(tuned_device, monkeypatch):
    """Nothing has written its scores."""
    poison_allocations(monkeypatch)
    scene = Scene(tuned_device, [(0, 3, CAPACITY + 3), (1, 5, 40)], 64, absent=0.1, capacity=4 * CAPACITY)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    with keysift.explain() as calls:
        actual = keysift.select(q, store, scene.rows, CAPACITY, **options)
    assert_equal(actual, oracles.select(scene, q, keys, CAPACITY, **options)[0])
    assert calls[0].kernels[-1] == "topk_cluster"


@pytest.mark.ragged
@pytest.mark.parametrize(("k", "return_scores", "held"), [(50, False, True), (50, True, True), (8193, False, False)])
def test_l2_holds_only_the_scores_that_top_k_discards(tuned_device, monkeypatch, k, return_scores, held):
    monkeypatch.setattr(scoring, "L2_BYTES", 0)
    builds, config = [], scoring.ScoresConfig
    monkeypatch.setattr(scoring, "ScoresConfig", lambda x, **fields: builds.append(fields) or config(x, **fields))
    scene = Scene(tuned_device, decode(CAPACITY + 500, 70), 64, absent=0.1, capacity=5 * CAPACITY)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    actual = keysift.select(q, store, scene.rows, k, return_scores=return_scores, **options)
    expected = oracles.select(scene, q, keys, k, **options)
    assert_equal(actual, expected if return_scores else expected[0])
    assert builds[-1]["holds_scores"] == held


@pytest.mark.ragged
@pytest.mark.parametrize("return_scores", [False, True])
@pytest.mark.parametrize(("least", "sifted"), [(750, True), (1000, False)])
def test_the_actual_lengths_decide_between_lists_and_a_matrix(
    tuned_device, retried, monkeypatch, least, sifted, return_scores
):
    monkeypatch.setattr(sifting, "_LEAST_LENGTH", least)
    spans = [(0, 0, 2000), (1, 0, 0), (2, 4000, 5200), (3, 0, 1)]
    scene = Scene(tuned_device, spans, 64, **LONG)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    actual = keysift.select(q, store, scene.rows, 50, return_scores=return_scores, **options)
    expected = oracles.select(scene, q, keys, 50, **options)
    assert_equal(actual, expected if return_scores else expected[0])
    assert retried == ([False] * 4 if sifted else [True, False, True, True])


def test_a_row_that_could_not_be_scored_again_in_the_scratch_is_not_sifted(tuned_device, retried):
    scene = Scene(tuned_device, decode(300), 64, capacity=1 << 18, max_query_length=128)
    assert_exact(scene, INDEXERS["v32"].inputs(scene), 50, max_scratch_bytes=1 << 20)
    assert not retried


@pytest.mark.ragged
@pytest.mark.parametrize("depth", [1, 200])
def test_a_list_that_comes_short_or_overflows_is_scored_again(tuned_device, retried, monkeypatch, depth):
    monkeypatch.setattr(sifting, "_depth", lambda k: depth)
    scene = Scene(tuned_device, [(0, 0, CAPACITY + 1), (0, 5, 60), (0, 0, 0)], 64, **LONG)
    assert_exact(scene, INDEXERS["v32"].inputs(scene), 2048)
    assert retried == [True, False, False]


def test_a_cluster_leaves_the_rows_that_need_no_second_scoring(tuned_device, retried, monkeypatch):
    monkeypatch.setattr(sifting, "_depth", lambda k: 1)
    scene = Scene(tuned_device, [(0, 0, CAPACITY + 1), (0, 5, 60)], 64, **LONG)
    with keysift.explain() as calls:
        assert_exact(scene, INDEXERS["v32"].inputs(scene), 2048)
    assert (retried, calls[0].kernels[-1]) == ([True, False], "topk_cluster")


@pytest.mark.parametrize("scale", [0.0, 1.0, torch.inf])
def test_a_plateau_is_cut_by_position(tuned_device, retried, scale):
    scene = Scene(tuned_device, causal((3, CAPACITY + 200)), 64, **LONG)
    q, store, keys, _ = INDEXERS["v32"].inputs(scene)
    for tensor, value in ((q, 1), (store.data, 1), (store.scale, scale), (keys, scale)):
        tensor.fill_(value)
    assert_exact(scene, (q, store, keys, {}), 100)
    assert retried == [False] * 3


@pytest.mark.parametrize("weight", [1e-20, 1.0, 1e20])
def test_a_long_prefill_scores_real_numbers_as_well_as_decode_does(tuned_device, weight):
    scene = Scene(tuned_device, causal((7, 500)), 64, **LONG)
    q, store, keys, options = INDEXERS["v32"].inputs(scene, exact=False)
    options["weights"] *= weight
    seen = oracles.visible(scene)
    expected = oracles.raw_scores(scene, q, keys, **options)[seen]
    folded, plain = (
        keysift.index_scores(q, store, scene.rows, batch_invariant=each, **options)[..., :500][seen]
        for each in (False, True)
    )
    assert not torch.equal(folded, plain)
    assert (folded - expected).norm() <= 2 * (plain - expected).norm() + 1e-5 * expected.norm()


def test_nan_scores_fill_up_a_short_selection(tuned_device, retried):
    scene = Scene(tuned_device, causal((3, 300)), 64, **LONG)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    options["weights"][1] = torch.nan
    assert_exact(scene, (q, store, keys, options), 100)
    assert retried == [False, True, False]


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("name", ["v32-packed", "glm", "glm-bf16"])
def test_many_rows_in_pieces_and_past_one_window_of_the_bitmap(hopper_gpu, retried, name):
    scene = Scene(hopper_gpu, causal((150, 300_000), (1700, 9000)), INDEXERS[name].page_size)
    assert_exact(scene, INDEXERS[name].inputs(scene), 2048, max_scratch_bytes=64 << 20)
    assert retried == [False] * 1850
