"""Each path inside the top-k kernels, forced one at a time. core/test_topk.py holds the contract."""

import itertools
from unittest import mock

import pytest
import torch

import keysift
import oracles
from absent_gpu import GPUS, absent_gpu
from core.test_topk import expected_topk, hostile_rows
from keysift.buffer import Buffer
from keysift.ranking import tuned
from keysift.ranking.job import ABSENT_BITS, Ranking
from keysift.ranking.kernels import rank
from keysift.ranking.plan import CAPACITY, Plan, plan_ranking, sample_depth
from keysift.runtime.driver import Binary
from keysift.runtime.nvrtc import CudaBuild
from keysift.runtime.operation import Checked, Operation
from oracles import assert_equal
from poison import Guarded, placed
from tuned import running

pytest_plugins = ["tuned"]

EACH = -1  # as many clusters as rows
SHORT = Plan(long=False, threads=512, items=32, resident=2)
ALONE = Plan(long=True, threads=512, items=32, resident=2)
CLUSTER = Plan(long=True, threads=1024, items=8, resident=1, cluster=2, clusters=EACH)
SLICED = CLUSTER._replace(cluster=5)
FULL = CLUSTER._replace(cluster=11, clusters=1, longest_alone=16_384)
HELPED = Plan(long=True, threads=1024, items=16, resident=1, helpers=40)
GUESSES = {"planned": sample_depth, "too high": lambda *sizes: 1, "too low": lambda *sizes: 31}


def _check(
    scores: Buffer,
    indices: Buffer,
    values: Buffer | None,
    lengths: Buffer | None,
    starts: Buffer | None,
    absent: bool,
    discardable: bool,
):
    return Checked(Ranking(scores, indices, values, lengths, starts, skip_absent=absent, discardable=discardable), ())


RANK = Operation("rank", _check, rank, results=0)


def rank_by(plan, scores, indices, values, lengths, starts=None, discardable=False, skip_absent=False):
    plan = plan._replace(clusters=len(scores)) if plan.clusters == EACH else plan
    with (
        mock.patch.object(tuned, "plan_ranking", return_value=plan),
        running("topk_cluster" if plan.clusters else "topk_long" if plan.long else "topk_short", "rank"),
    ):
        RANK(scores, indices, values, lengths, starts, skip_absent, discardable)


def assert_plan_is_exact(plan, scores, k, lengths=None, starts=None):
    indices, values = (Guarded((len(scores), k), dtype, scores.device, 3) for dtype in (torch.int32, torch.float32))
    rank_by(plan, scores, indices.tensor, values.tensor, lengths, starts)
    assert_equal((indices.tensor, values.tensor), expected_topk(scores, k, lengths, starts))
    indices.assert_intact()
    values.assert_intact()


@pytest.mark.ragged
@pytest.mark.parametrize("guess", GUESSES)
@pytest.mark.parametrize("plan", [ALONE, CLUSTER, HELPED], ids=["alone", "cluster", "helped"])
def test_a_long_row_is_exact_whatever_the_guess(tuned_device, monkeypatch, plan, guess):
    monkeypatch.setattr(tuned, "sample_depth", GUESSES[guess])
    assert_plan_is_exact(plan, hostile_rows(35_001, torch.float32, tuned_device), 2048)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("plan", "dtype", "k"),
    [
        (SLICED, torch.float32, 2048),
        (SLICED._replace(cluster=16), torch.float16, 1),
        (CLUSTER._replace(items=20), torch.float32, 2048),
        (SLICED._replace(cluster=3, items=16, capacity=2 * CAPACITY), torch.bfloat16, 8192),
    ],
    ids=str,
)
def test_a_cluster_ranks_a_row_in_slices(tuned_device, plan, dtype, k):
    assert_plan_is_exact(plan, hostile_rows(35_001, dtype, tuned_device), k)


def rows_with_close_calls(width, k, device):
    """The `k`th score's bin has a few scores, about as many as can be compared, or too many. Then odd samples."""
    noise, rows = torch.randn(width, device=device), []
    order = noise.argsort(descending=True)
    for count, step in itertools.product([2, 33, 100, 128, 129], [0, 1]):
        near = order[k - count // 2 :][:count]
        ulps = torch.randint(3, (count,), dtype=torch.int32, device=device) * step
        rows.append(noise.index_put((near,), (noise[order[k]].view(torch.int32) + ulps).view(torch.float32)))
    sampled = torch.arange(width, device=device) % 4 == 0
    rows += [noise.masked_fill(sampled & (noise > 2), x) for x in (torch.inf, -torch.inf, torch.nan, 3e38)]
    zeros = (noise - noise[order[k]]).index_put((order[k - 9 : k + 9],), torch.zeros(18, device=device))
    return torch.stack(
        [*rows, noise * 1e38, noise + 1e5, torch.where(zeros == 0, zeros.copysign(noise.flip(0)), zeros)]
    )


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("plan", "width"),
    [
        pytest.param(SHORT._replace(threads=128), 3001, id="small block"),
        pytest.param(SHORT, 9001, id="short"),
        pytest.param(CLUSTER, 4000, id="least tile"),
        pytest.param(ALONE, 17_001, id="list"),
        pytest.param(SLICED, 20_001, id="sliced"),
        pytest.param(CLUSTER._replace(items=20), 40_001, id="longest slices"),
        pytest.param(CLUSTER, 17_001, id="joined lists"),
    ],
)
def test_scores_that_share_the_bin_of_the_kth(tuned_device, plan, width):
    assert_plan_is_exact(plan, rows_with_close_calls(width, 700, tuned_device), 700)


@pytest.mark.ragged
@pytest.mark.parametrize("discardable", [False, True])
@pytest.mark.parametrize(
    ("plan", "width", "dtype"),
    [
        (SHORT, 4160, torch.float32),
        (SHORT, 4094, torch.bfloat16),
        (SHORT._replace(threads=128), 1023, torch.float32),
        (ALONE, 4160, torch.float32),
        (CLUSTER._replace(cluster=4, clusters=1), 4094, torch.float32),
    ],
    ids=str,
)
def test_the_least_tile_of_a_row(tuned_device, monkeypatch, plan, width, dtype, discardable):
    """Rows end on either side of it, and in the vector that sticks out of the matrix."""
    monkeypatch.setattr(tuned, "_may_discard", lambda job: job.discardable)
    early, k = min(8 * plan.threads, 4096, width // 4 * 4), 100
    lengths = torch.tensor([width, early + 1, early, k], device=tuned_device)  # the emulator has 4 multiprocessors
    scores = placed(0, (len(lengths), 4160), dtype, tuned_device).normal_()[:, :width]
    scores[:, early - 2 :] += 9
    expected, indices = expected_topk(scores, k, lengths)[0], lengths.new_empty(len(lengths), k, dtype=torch.int32)
    rank_by(plan, scores, indices, None, lengths, discardable=discardable)
    assert_equal(indices, expected)


@pytest.mark.ragged
@pytest.mark.parametrize("counts", [(0, 1, 99), (100, 101, 9000)], ids=str)
def test_slices_with_few_candidates_among_absent_columns(tuned_device, counts):
    scores, k = torch.randn(3, 20_001, device=tuned_device).round(), 100
    scores[:, ::3] = torch.nan
    present = torch.rand_like(scores).argsort(1) < torch.tensor(counts, device=tuned_device)[:, None]
    scores.view(torch.int32).masked_fill_(~present, ABSENT_BITS)
    indices = torch.empty(3, k, dtype=torch.int32, device=tuned_device)
    rank_by(SLICED, scores, indices, None, None, skip_absent=True)
    assert_equal(indices, oracles.best(scores, k, present)[0])


@pytest.mark.ragged
@pytest.mark.parametrize("with_values", [False, True])
@pytest.mark.parametrize(
    "plan",
    [SHORT, SLICED, ALONE, CLUSTER, SLICED._replace(clusters=1)],
    ids=["short", "sliced", "alone", "cluster", "dealt"],
)
def test_scores_are_discarded_only_once_they_are_read(tuned_device, monkeypatch, plan, with_values):
    monkeypatch.setattr(tuned, "sample_depth", lambda *sizes: 4)  # so that some rows are read twice
    monkeypatch.setattr(tuned, "_may_discard", lambda job: job.discardable)  # an argument is not known to fill lines
    width, k = 16_384 + 512 * plan.long, 1800
    scores = placed(0, (5, width), torch.float32, tuned_device).normal_()
    scores[0] = 1
    lengths = torch.tensor([width, width, 0, 70, CAPACITY + 1], device=tuned_device)
    before, expected = scores.clone(), expected_topk(scores, k, lengths)
    indices, values = (torch.empty(5, k, dtype=dtype, device=tuned_device) for dtype in (torch.int32, torch.float32))
    rank_by(plan, scores, indices, values if with_values else None, lengths, discardable=True)
    assert_equal((indices, values) if with_values else indices, expected if with_values else expected[0])
    read = torch.arange(width, device=tuned_device) // 32 * 32 < lengths[:, None]
    assert_equal(scores[~read], before[~read])
    if tuned_device.type == "cpu":  # the emulator overwrites what a GPU leaves undefined
        assert (scores != before)[read].all()


@pytest.mark.ragged
@pytest.mark.parametrize(
    "plan",
    [
        HELPED,
        HELPED._replace(helpers=3),
        ALONE._replace(helpers=24),
        CLUSTER._replace(cluster=16, clusters=3, items=16),
        CLUSTER._replace(cluster=10, clusters=1),
        CLUSTER._replace(cluster=2, clusters=7),
        CLUSTER._replace(cluster=4, clusters=4, items=20),
        CLUSTER._replace(cluster=8, clusters=1, items=16),  # only the rows under k have blocks to spare
        CLUSTER._replace(cluster=4, clusters=2, longest_alone=16_384),
    ],
    ids=str,
)
def test_helpers_serve_the_long_rows_of_a_ragged_batch(tuned_device, monkeypatch, plan):
    monkeypatch.setattr(tuned, "_may_discard", lambda job: job.discardable)
    lengths = torch.tensor([5, 140_000, 0, 20_480, 20_481, 4096, 4097, 50_000], device=tuned_device)
    scores = placed(0, (len(lengths), 140_032), torch.float32, tuned_device).normal_()
    assert_plan_is_exact(plan, scores, 3000, lengths, torch.arange(len(lengths), device=tuned_device))
    # The same scratch again, whose posts must not pass for new ones.
    expected, indices = expected_topk(scores.neg_(), 3000, lengths)[0], lengths.new_empty(8, 3000, dtype=torch.int32)
    rank_by(plan, scores, indices, None, lengths, discardable=True)
    assert_equal(indices, expected)


@pytest.mark.ragged
@pytest.mark.parametrize("guess", GUESSES)
def test_helpers_keep_their_slices_if_the_row_is_read_again(tuned_device, monkeypatch, guess):
    """Only on a GPU are they still there when their owner answers."""
    monkeypatch.setattr(tuned, "sample_depth", GUESSES[guess])
    monkeypatch.setattr(tuned, "_may_discard", lambda job: job.discardable)
    scores = placed(0, (2, 49_152), torch.float32, tuned_device).normal_()
    expected, indices = expected_topk(scores, 2048)[0], torch.empty(2, 2048, dtype=torch.int32, device=tuned_device)
    rank_by(HELPED, scores, indices, None, None, discardable=True)
    assert_equal(indices, expected)


@pytest.mark.ragged
@pytest.mark.parametrize("longest", [20_480, 20_481])
@pytest.mark.parametrize("helpers", [3, 4, 9])
def test_idle_helpers_take_the_rows_that_would_start_late(tuned_device, monkeypatch, helpers, longest):
    monkeypatch.setattr(Plan, "early_rows", lambda plan, gpu: 3)
    lengths = torch.tensor([700, 4096, 0, longest, 50, 9000, 4097], device=tuned_device)
    scores = placed(0, (len(lengths), 20_484), torch.float32, tuned_device).normal_()
    assert_plan_is_exact(ALONE._replace(helpers=helpers), scores, 100, lengths)


@pytest.mark.ragged
@pytest.mark.parametrize("guess", ["planned", "too high"])
@pytest.mark.parametrize("early", [0, 2, 4])
def test_a_helper_stands_in_for_a_late_owner(tuned_device, monkeypatch, early, guess):
    monkeypatch.setattr(Plan, "early_rows", lambda plan, gpu: early)
    monkeypatch.setattr(tuned, "sample_depth", GUESSES[guess])
    lengths = torch.tensor([49_153, 900, 49_152, 60_000], device=tuned_device)  # with 6, 0, 5 and 7 helpers
    scores = placed(0, (len(lengths), 60_000), torch.float32, tuned_device).normal_()
    assert_plan_is_exact(ALONE._replace(helpers=20), scores, 2048, lengths)


@pytest.mark.ragged
def test_helpers_find_long_rows_among_more_rows_than_a_block_has_threads(tuned_device):
    lengths = torch.full((530,), 3, device=tuned_device)
    # Rows 7 and 519 fall to one thread, which stands only for the longer.
    lengths[[7, 100, 519, 529]] = torch.tensor([30_000, 41_000, 50_000, 60_000], device=tuned_device)
    scores = torch.randn(60_000, device=tuned_device).expand(530, -1)
    indices, alone = lengths.new_empty(2, 530, 100, dtype=torch.int32)
    rank_by(ALONE._replace(helpers=12), scores, indices, None, lengths)
    for row, length in enumerate(lengths.tolist()):
        alone[row] = expected_topk(scores[:1, :length], 100)[0][0]
    assert_equal(indices, alone)


@pytest.mark.parametrize("k", [1, CAPACITY // 2])
def test_the_smallest_and_largest_k_of_a_long_row(tuned_device, k):
    assert_plan_is_exact(ALONE, hostile_rows(20_001, torch.bfloat16, tuned_device), k)


@pytest.mark.parametrize("guess", GUESSES)
def test_a_longer_list_for_the_largest_k(tuned_device, monkeypatch, guess):
    monkeypatch.setattr(tuned, "sample_depth", GUESSES[guess])
    assert_plan_is_exact(
        CLUSTER._replace(capacity=2 * CAPACITY), hostile_rows(40_001, torch.float32, tuned_device), 8192
    )


@pytest.mark.ragged
@pytest.mark.parametrize(
    "plan", [SLICED, ALONE, CLUSTER, FULL], ids=["sliced", "alone", "cluster", "as many rows as blocks"]
)
def test_lengths_at_the_edges_of_lists_and_tiles(tuned_device, plan):
    lengths = torch.tensor(
        [0, 1, 99, 100, 101, 4097, CAPACITY - 1, CAPACITY, CAPACITY + 1, 16_384, 16_385], device=tuned_device
    )
    starts = torch.arange(len(lengths), device=tuned_device) % 3 * 2
    assert_plan_is_exact(plan, torch.randn(len(lengths), 16_400, device=tuned_device), 100, lengths, starts)


@pytest.mark.ragged
@pytest.mark.parametrize("first", range(4))
def test_rows_that_start_or_end_inside_a_vector(tuned_device, first):
    scores = torch.randn(first + 2 * 101, device=tuned_device)[first:].view(2, 101)
    scores[:, :3] = scores[:, -3:] = 9
    with running("topk_short", "topk"):
        assert_equal(keysift.topk(scores, 8), expected_topk(scores, 8)[0])


@pytest.mark.parametrize(("width", "k"), [(300, 50), (300, 52), (40_000, 52)])
@pytest.mark.parametrize("ints", [torch.int32, torch.int64], ids=str)
def test_offsets_of_rows_that_keep_all_their_scores(device, width, k, ints):
    """Numbers that pass int32 are written as -1, as those of a ranked row are."""
    most = torch.iinfo(torch.int32).max
    offsets = [0, 7, most - 20, most, torch.iinfo(ints).max]
    expected = [[first + at if at < 40 and first + at <= most else -1 for at in range(k)] for first in offsets]
    lengths, offsets = (torch.tensor(x, dtype=ints, device=device) for x in ([40] * 5, offsets))
    assert keysift.topk(torch.randn(5, width, device=device), k, lengths=lengths, offsets=offsets).tolist() == expected


@pytest.mark.parametrize("width", [300, 20_001])
def test_absent_columns_lose_even_to_nan_and_padding(device, width):
    scores, k = torch.randn(3, width, device=device), 100
    scores[:, ::3] = torch.nan
    present = torch.rand_like(scores) < torch.tensor([[0.5], [120 / width], [50 / width]], device=device)
    scores.view(torch.int32).masked_fill_(~present, ABSENT_BITS)
    indices = torch.empty(3, k, dtype=torch.int32, device=device)
    RANK(scores, indices, None, None, None, True, False)
    assert_equal(indices, oracles.best(scores, k, present)[0])


def test_a_row_that_several_programs_share_with_a_large_k(device):
    scores = (torch.randn(1, 66_000, device=device) * 8).round()
    assert_equal(keysift.topk(scores, 9000), expected_topk(scores, 9000)[0])


@pytest.mark.parametrize(("budget", "helpers"), [(48 << 20, 23), (512 << 20, 144)])
def test_helpers_keep_to_a_selections_scratch(budget, helpers):
    grids, q, keys = [], torch.empty(120, 4, 64, dtype=torch.float16), torch.empty(70_000, 1, 64, dtype=torch.float16)
    with (
        mock.patch.object(CudaBuild, "compile", return_value=Binary(b"")),
        absent_gpu(GPUS[90], ["triton"], lambda kernel, config, parameters: grids.append((kernel, config[0]))),
    ):
        keysift.select(q, keys, keysift.Rows(torch.full((120,), 70_000)), 100, max_scratch_bytes=budget)
    assert grids[-1] == ("topk_long", 120 + helpers)


def test_every_plan_fits_its_rows_and_the_gpu():
    widths = [0, 1, 256, 257, 1024, 4097, 8192, 8193, 16_385, 32_768, 32_769, 131_072, 1 << 30]
    for rows, width, k in itertools.product(
        [1, 9, 32, 33, 132, 133, 1 << 20], widths, [1, 2048, 4096, 4097, 8192, 8193]
    ):
        plan = plan_ranking(GPUS[90], rows, width, k)
        assert (plan is None) == (k > 8192 and width > 32_768)
        if plan is None:
            continue
        assert k <= plan.capacity // 2 if plan.long else plan.threads * plan.items >= width
        assert plan.items in (4, 8, 16, 20, 24, 32)
        assert plan.threads * plan.resident <= 2048
        assert (plan.shared_bytes + 1024) * plan.resident <= 228 << 10
        assert plan.cluster <= 16
        assert not plan.helpers or (plan.cluster == 1 and rows <= plan.threads)
        assert plan.cluster == 1 or rows <= plan.cluster * plan.clusters <= 132


@pytest.mark.parametrize(
    ("rows", "width", "cluster", "clusters"),
    [
        pytest.param(1, 160 << 10, 16, 1, id="one row"),
        pytest.param(8, 32 << 10, 8, 8, id="each fits its own"),
        pytest.param(8, 160 << 10, 16, 7, id="too wide for its own"),
        pytest.param(112, 160 << 10, 16, 7, id="the most that are dealt"),
        pytest.param(113, 160 << 10, 1, 0, id="helpers"),
    ],
)
def test_rows_share_clusters_unless_each_fits_in_its_own(rows, width, cluster, clusters):
    plan = plan_ranking(GPUS[90], rows, width, 2048)
    assert (plan.cluster, plan.clusters, plan.helpers > 0) == (cluster, clusters, not clusters)


@pytest.mark.parametrize("k", [2048, 8192])
def test_no_number_of_rows_leaves_a_long_one_without_a_team(k):
    plans = [plan_ranking(GPUS[90], rows, 160 << 10, k) for rows in range(1, 2049)]
    assert all(plan.clusters or plan.helpers >= 15 for plan in plans)
