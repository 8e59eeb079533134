"""The plans are pure functions, so they are tested at sizes and on GPUs that no test can run."""

import functools
import itertools
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import keysift
from absent_gpu import GPUS, absent_gpu
from keysift.attention.gqa.plan import plan_balanced, plan_decode
from keysift.attention.job import Result
from keysift.attention.mla import tuned as mla
from keysift.attention.mla.plan import (
    BAND_TOKENS,
    MOST_FIXED_HEADS,
    SECTION_PARTS,
    SLOT_BYTES,
    Reading,
    plan_fixed_parts,
    plan_mla,
    plan_passes,
    plan_sections,
    rows_in_last_wave,
    rows_past_half_wave,
    sectioned_rows,
    suits_chains,
)
from keysift.attention.mla.sections import sections
from keysift.attention.plan import PARTIAL_BYTES, invariant_splits, plan_splits
from keysift.attention.prefill import tuned as prefill
from keysift.attention.prefill.sharing import plan_waves
from keysift.attention.segments import MergeSharesConfig
from keysift.device.shares import MOST_STEPS
from keysift.rows import BoundRows
from keysift.runtime.backend import Gpu
from keysift.runtime.driver import Binary
from keysift.runtime.nvrtc import CudaBuild
from keysift.runtime.prepared import place_scratch
from keysift.runtime.program import Launch, Length, Program
from keysift.scan.plan import plan_scan
from keysift.scoring.job import COLUMN_ALIGNMENT
from keysift.scoring.plan import tuned_plan
from keysift.selection import sifting
from keysift.selection.plan import plan_pieces
from scenes import BF16, F32, FP8

H100, H100_PCIE = Gpu(90, 132, 227 << 10), Gpu(90, 114, 227 << 10)
ROWS = (1, 2, 5, 17, 32, 33, 66, 67, 133, 256, 4096, 100_000)
every_gpu = pytest.mark.parametrize("gpu", [H100, H100_PCIE], ids=["sxm", "pcie"])


def test_keys_are_split_only_when_rows_and_heads_leave_the_gpu_unfilled():
    def splits(rows, length):
        return plan_splits(264, rows, rows * 8, Length(length), 256, 1 << 14).parts

    assert [splits(rows, 16384) for rows in (1, 2, 4, 32, 4096)] == [33, 16, 8, 1, 1]
    assert [splits(1, length) for length in (0, 128, 257, 4096, 1 << 30)] == [1, 1, 2, 16, 33]


def test_partial_results_are_bounded():
    for rows, row_bytes, fixed in itertools.product(ROWS, (256, 1 << 18, 1 << 22), (0, 16)):
        count, most_rows = plan_splits(1 << 20, rows, rows, Length(1 << 20), 64, row_bytes, fixed)
        assert count == (fixed or count)
        assert count == 1 or count * most_rows * row_bytes <= PARTIAL_BYTES


@every_gpu
def test_decode_blocks_fit_and_split_rows_run_at_once(gpu):
    shapes = itertools.product(ROWS, (1, 2, 8), (1, 12, 40), (64, 128, 256), (1, 2), (1, 300, 2051, 1 << 20))
    for rows, kv_heads, group, dim, itemsize, length in shapes:
        plan = plan_decode(gpu, rows, kv_heads, group, dim, itemsize, Length(length), 0)
        assert (plan.shared_bytes + 1024) * plan.blocks <= 228 << 10
        assert plan.splits % plan.cluster == 0
        assert 1 <= plan.rows <= min(rows, 65535)
        blocks = plan.splits * rows * kv_heads * -(-group // 16)
        assert plan.splits == 1 or blocks <= plan.blocks * gpu.multiprocessors


@pytest.mark.parametrize(
    ("gpu", "group", "dim", "length", "sets"),
    [
        (H100, 8, 128, 160 << 10, 2),
        (GPUS[80], 8, 128, 160 << 10, 2),
        (GPUS[89], 8, 128, 160 << 10, 1),
        (H100, 4, 128, 160 << 10, 1),
        (H100, 8, 256, 160 << 10, 1),
        (H100, 8, 128, 2048, 1),
    ],
)
def test_many_draft_queries_read_long_keys_once(gpu, group, dim, length, sets):
    plan = plan_balanced(gpu, 16, 4, 2, group, dim, 2, Length(length))
    assert plan.sets == sets
    assert plan.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("rows", "heads", "last"), [(4096, 64, 4), (4096, 128, 4), (569, 32, 41), (796, 16, 4), (400, 16, 0), (100, 64, 0)]
)
def test_a_last_wave_that_is_under_half_full_is_split(rows, heads, last):
    assert rows_in_last_wave(H100, rows, heads, 2048, Reading.VALUES) == last


def kernels_on_fp8_latents(count, sequences, length, heads, k=2048, precision=None):
    def pool(dim, dtype):
        return torch.empty(1, 64, 1, dim, dtype=dtype).expand(32768, -1, -1, -1)

    kv, ints = keysift.KVCache(keysift.Store(pool(512, FP8), pool(4, F32)), rope=pool(64, BF16)), torch.int32
    ends, indices = torch.zeros(count, dtype=ints), torch.empty(count, 1, k, dtype=ints)
    rows = keysift.Rows(ends, sequences=ends, page_table=torch.empty(sequences, length // 64, dtype=ints))
    with (
        mock.patch.object(CudaBuild, "compile", return_value=Binary(b"")),
        absent_gpu(H100, ["triton"]),
        keysift.explain() as calls,
    ):
        keysift.sparse_attention(torch.empty(count, heads, 576, dtype=BF16), kv, rows, indices, precision=precision)
    return calls[0].kernels


@pytest.mark.parametrize(
    ("sequences", "length", "heads", "first_kernel"),
    [
        pytest.param(1, 32 << 10, 64, "stage_latents", id="read often"),
        pytest.param(1, 1 << 20, 64, "mla_wide", id="read seldom"),
        pytest.param(8, 2 << 10, 64, "stage_latents", id="too few tokens to choose among"),
        pytest.param(8, 4 << 10, 64, "allot_pages", id="enough tokens"),
        pytest.param(8, 128 << 10, 64, "allot_pages", id="more than fit"),
        pytest.param(1056, 128 << 10, 64, "mla_wide", id="decode"),
        pytest.param(8, 4 << 10, 16, "mla_codes", id="bound by its reads"),
        pytest.param(1, 32 << 10, 32, "stage_latents", id="32 heads in a long chunk"),
        pytest.param(8, 32 << 10, 32, "mla_codes", id="32 heads in short chunks"),
    ],
)
def test_which_batches_convert_their_latents(sequences, length, heads, first_kernel):
    assert kernels_on_fp8_latents(1056, sequences, length, heads)[0] == first_kernel


@pytest.mark.parametrize(
    ("batch", "kernels"),
    [
        pytest.param((48, 1, 4096, 64), ["stage_latents", "mla_wide"], id="a short chunk"),
        pytest.param((24, 1, 4096, 128), ["stage_latents", "mla_wide"], id="half the rows of 128 heads"),
        pytest.param((24, 1, 2048, 64), ["mla_wide"], id="too few rows"),
        pytest.param((48, 1, 512, 64), ["mla_wide"], id="too short a context"),
        pytest.param((48, 1, 2048, 64, 512), ["mla_wide"], id="too small a k"),
        pytest.param((64, 8, 2048, 128), ["mla_wide"], id="draft rows"),
        pytest.param((100, 1, 4096, 64, 2048, "fp8"), ["stage_latents", "mla_fp8"], id="fp8 products"),
        pytest.param((48, 1, 4096, 64, 2048, "fp8"), ["stage_latents", "mla_wide"], id="rows that are better split"),
        pytest.param((396, 3, 65536, 64), ["mla_wide"], id="too few waves to choose"),
        pytest.param((400, 3, 65536, 64), ["allot_pages"], id="enough waves"),
        pytest.param((400, 3, 65536, 64, 512), ["mla_wide"], id="too few of a small k"),
        pytest.param((100, 3, 65536, 128, 2048, "fp8"), ["allot_pages"], id="fp8 products gain more"),
    ],
)
def test_which_small_batches_convert_their_latents(batch, kernels):
    assert kernels_on_fp8_latents(*batch)[: len(kernels)] == kernels


@pytest.mark.parametrize(("heads", "count", "run_rows"), [(128, 32, 4), (128, 20, 1), (64, 20, 4)])
def test_draft_rows_of_128_heads_run_together_only_if_no_sequence_lacks_any(heads, count, run_rows):
    latents, ends = torch.empty(8, 64, 1, 576, dtype=BF16), torch.zeros(count, dtype=torch.int32)
    kv = keysift.KVCache(latents[..., :512], rope=latents[..., 512:])
    rows = keysift.Rows(ends, sequences=ends, page_table=torch.empty(8, 512, dtype=torch.int32), max_query_length=4)
    with (
        mock.patch.object(CudaBuild, "compile", return_value=Binary(b"")),
        mock.patch.object(mla, "attend_by") as attend_by,
        absent_gpu(H100, ["triton"]),
    ):
        keysift.paged_attention(torch.empty(count, heads, 576, dtype=BF16), kv, rows)
    assert attend_by.call_args.args[2].run_rows == run_rows


@pytest.mark.parametrize(
    ("gpu", "heads", "drafts", "dtype", "read_once"),
    [
        pytest.param(H100, 64, 1, BF16, True, id="one block"),
        pytest.param(H100, 16, 4, BF16, True, id="draft rows in one block"),
        pytest.param(H100, 128, 1, BF16, False, id="two blocks"),
        pytest.param(H100, 64, 2, BF16, False, id="draft rows in two blocks"),
        pytest.param(H100, 64, 1, FP8, False, id="bound by widening"),
        pytest.param(GPUS[80], 64, 1, BF16, False, id="ampere"),
    ],
)
def test_which_dense_latents_are_read_once(gpu, heads, drafts, dtype, read_once):
    scale = torch.empty(8, 64, 1, 4) if dtype == FP8 else None
    latents, rope = torch.empty(8, 64, 1, 512, dtype=dtype), torch.empty(8, 64, 1, 64, dtype=BF16)
    ends, table = torch.zeros(8 * drafts, dtype=torch.int32), torch.empty(8, 512, dtype=torch.int32)
    kv = keysift.KVCache(keysift.Store(latents, scale), rope=rope)
    rows = keysift.Rows(ends, sequences=ends, page_table=table, max_query_length=drafts)
    with (
        mock.patch.object(CudaBuild, "compile", autospec=True, return_value=Binary(b"")) as compiled,
        absent_gpu(gpu, ["triton"]),
    ):
        keysift.paged_attention(torch.empty(len(ends), heads, 576, dtype=BF16), kv, rows)
    assert any(call.args[0].config.macros().get("READ_ONCE") for call in compiled.call_args_list) == read_once


def test_a_batch_invariant_decode_plan_adds_in_one_order():
    plans = [
        plan_decode(H100, rows, 2, 12, 256, 1, Length(n), invariant_splits(True)) for rows in ROWS for n in (1, 9999)
    ]
    assert len({(plan.warps, plan.splits, plan.cluster) for plan in plans}) == 1


@every_gpu
def test_mla_splits_only_to_fill_the_gpu(gpu):
    shapes = itertools.product(ROWS, (1, 8, 16, 24, 64, 128), (1, 2048, 1 << 20), Reading, (None, 1, 4, 99))
    for rows, heads, width, reading, drafts in shapes:
        plan = plan_mla(gpu, rows, heads, Length(width), reading, False, drafts)
        assert plan.heads in ((8, 16, 64) if reading is Reading.WIDENED else (8, 16, 32, 64))
        assert heads > 16 or plan.balance or plan.heads < 2 * max(heads, 8)
        assert 1 <= plan.parts <= -(-width // 64)
        assert plan.parts % plan.cluster == 0
        assert plan.parts == 1 or rows * plan.parts <= 4 * gpu.multiprocessors
        assert plan.balance or plan.run_rows == 1
        if (plan.heads, reading) == (32, Reading.CODES):
            assert plan.stages == 2
        else:
            assert plan.stages == 1 or rows * -(-heads // plan.heads) * plan.parts <= gpu.multiprocessors
    assert plan_mla(gpu, 1, 64, Length(2048), Reading.CODES, False, None).parts > 8


@every_gpu
def test_a_batch_invariant_mla_plan_adds_in_one_order(gpu):
    for rows, heads, width in itertools.product(ROWS, (1, 8, 16, 24, 64, 128), (1, 2048, 1 << 20)):
        for reading, drafts in itertools.product((Reading.VALUES, Reading.WIDENED), (None, 1, 4, 99)):
            plan = plan_mla(gpu, rows, heads, Length(width), reading, True, drafts)
            alone = plan_mla(gpu, 1, heads, Length(64), reading, True, drafts)
            assert plan._replace(stages=alone.stages) == alone
            assert plan.stages == 1 or rows * -(-heads // plan.heads) <= gpu.multiprocessors


@pytest.mark.parametrize("length", [0, 512, 513, 4096, 4097, 16_384, 16_385, 32_769, 163_840, 1 << 30])
def test_sections_have_room_for_the_longest_row(length):
    for heads, query_length in itertools.product((1, 16, 40, 128, 1024), (1, 3, 4096)):
        plan = plan_sections(H100, heads, Length(length), query_length)
        rows = sectioned_rows(plan, heads, Length(length))
        for shorter in (length, length // BAND_TOKENS * BAND_TOKENS):
            tokens = 64 * plan.part_tiles + max(shorter - 1, 0) // BAND_TOKENS * BAND_TOKENS // 64
            assert -(-shorter // tokens) <= plan.sections * SECTION_PARTS
        assert 0 < rows * plan.sections * heads * SLOT_BYTES <= PARTIAL_BYTES
        assert rows * -(-length // 64) <= MOST_STEPS
        assert plan.run_rows <= query_length


@pytest.mark.parametrize(("heads", "length"), [(128, 163_840), (64, 163_840), (16, 163_840), (128, 4096), (40, 16_384)])
def test_sections_keep_to_the_room_for_partial_results(heads, length):
    program, plan = Program(torch.device("cpu"), H100, {}, {}, 0), plan_sections(H100, heads, Length(length), 1)
    out = program.scratch((sectioned_rows(plan, heads, Length(length)), heads, 512), torch.bfloat16)
    with sections(program, Result(out, None, None, None), plan) as (_, (records, slots, _)):
        assert PARTIAL_BYTES // 2 < math.prod(records.shape) + math.prod(slots.shape) <= PARTIAL_BYTES


@every_gpu
def test_fixed_parts_cover_both_caches(gpu):
    lists = ((1, None, 1), (2048, None, 8), (1 << 20, None, 4096), (448, 0, 3), (384, 0, 2), (65, 449, 3))
    for rows, heads, reading in itertools.product(ROWS, (1, 8, MOST_FIXED_HEADS), (Reading.VALUES, Reading.CODES)):
        for width, extra, parts in lists:
            plan = plan_fixed_parts(gpu, rows, heads, width, reading, extra)
            assert plan.part_tiles == 4
            assert plan.stages == 1 or reading is not Reading.CODES
            assert plan.parts == parts or (plan.parts == 1 and rows > 1)
            assert plan.parts == 1 or rows * plan.parts * heads * 2048 <= PARTIAL_BYTES


@pytest.mark.parametrize(
    ("rows", "heads", "reading", "way"),
    [
        (33, 64, Reading.WIDENED, "passes"),
        (34, 32, Reading.WIDENED, "chains"),
        (16, 128, Reading.VALUES, "passes"),
        (23, 64, Reading.VALUES, "chains"),
        (33, 128, Reading.WIDENED, "chains"),
        (67, 64, Reading.WIDENED, None),
    ],
)
def test_batch_invariant_rows_are_shared_while_their_blocks_run_at_once(rows, heads, reading, way):
    shape = (H100, rows, heads, Length(2048))
    assert ("passes" if plan_passes(*shape, reading) else "chains" if suits_chains(*shape) else None) == way
    assert not suits_chains(H100._replace(largest_cluster=1), *shape[1:])


@pytest.mark.parametrize(
    ("rows", "width", "parts", "slices"), [(1, 2048, 32, 16), (4, 2048, 16, 16), (8, 2048, 8, 8), (8, 32768, 16, 16)]
)
def test_two_short_passes_run_side_by_side(rows, width, parts, slices):
    assert plan_passes(H100, rows, 64, Length(width), Reading.WIDENED)[:2] == (parts, slices)


@every_gpu
def test_scoring_tiles_cover_the_rows_and_fit(gpu):
    shapes = itertools.product(ROWS, (1, 8), (1, 6, 64, 128), (1, 1024), (128, 256), (1, 2, 3, 5, 4096))
    for count, groups, heads, length, key_bytes, query_length in shapes:
        plan = tuned_plan(gpu, count, groups, heads, length, key_bytes, query_length, ragged=False)
        assert plan.shared_bytes <= gpu.shared_bytes
        assert plan.rows * plan.heads in (8, 16, 32, 64, 128)
        assert (plan.tiles - 1) * plan.tile_rows < count <= plan.tiles * plan.tile_rows
        assert plan.whole % gpu.multiprocessors == 0
        assert 1 <= plan.splits <= length
        assert not plan.latency_bound or plan.blocks == plan.tiles * groups * plan.splits
        assert plan.blocks == min(plan.whole + (plan.tiles * groups - plan.whole) * plan.splits, gpu.multiprocessors)


@pytest.mark.parametrize(
    ("rows", "sequences", "query_length", "least"),
    [(4096, 1, 4096, 48 << 10), (4096, 8, 4096, 64 << 10), (512, 8, 512, 256 << 10), (128, 128, 1, 256 << 10)],
)
def test_mixed_and_decode_batches_are_sifted_only_when_longer(rows, sequences, query_length, least):
    batch = SimpleNamespace(size=rows, sequence_count=sequences, query_length=query_length)
    assert sifting._least_limit(batch) == least


def test_pieces_of_a_selection_fit_its_scratch():
    for rows, groups, width, limit in itertools.product(ROWS, (1, 8), (1, 5000, 1 << 20, 1 << 30), (1 << 20, 1 << 29)):
        piece = plan_pieces(rows, groups, width, 512, limit)
        assert piece.columns % COLUMN_ALIGNMENT == 0
        assert 0 < 4 * piece.rows * groups * piece.columns <= limit
        assert piece.columns >= width or piece.rows == 1


def _rows(count, sequences):
    ends = torch.empty(count)
    return BoundRows(ends, None, ends if sequences else None, None, torch.empty(sequences), 0, 0, 1)


@pytest.mark.parametrize(
    ("stretches", "width", "split", "parts"),
    [(410, 2051, 14, 4), (205, 2051, 7, 4), (410, 600, 0, 1), (384, 2051, 0, 1), (396, 2051, 0, 1), (40, 2051, 0, 1)],
)
def test_only_a_short_last_wave_of_long_unions_is_split(stretches, width, split, parts):
    last_wave = [(slice(0, split), parts)] if split else []
    assert plan_waves(H100, stretches, 2, width) == [*last_wave, (slice(split, stretches), 1)]


def test_prefill_plans_cover_every_row_and_split_only_to_fill_the_gpu():
    for rows, kv_heads, group, sequences in itertools.product((12, 500, 8192), (1, 8), (1, 7, 128), (0, 1, 300)):
        stretch, parts, spare, blocks = prefill.plan(H100, _rows(rows, sequences), kv_heads, group, Length(65536))
        assert 128 - group < stretch * group <= 128
        assert (blocks // (parts * kv_heads) - spare) * stretch in range(rows, rows + stretch)
        assert (spare > 0) == (sequences > 0 and stretch > 1)
        assert parts == 1 or blocks - spare * parts * kv_heads <= H100.multiprocessors


@pytest.mark.parametrize(
    ("rows", "length", "parts"),
    [(4, 200, 1), (4, 768, 6), (4, 2048, 8), (4, 3072, 12), (4, 65536, 16), (11, 768, 1), (11, 3072, 3)],
)
def test_only_few_prefill_blocks_have_short_parts(rows, length, parts):
    assert prefill.plan(H100, _rows(rows, 1), 8, 12, Length(length)).parts == parts


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_a_plan_holds_for_every_length_in_its_range(rows):
    plans = [
        lambda length: plan_mla(H100, rows, 128, length, Reading.CODES, False, 1),
        lambda length: plan_decode(H100, rows, 2, 4, 128, 2, length, 0),
        lambda length: prefill.plan(H100, _rows(16 * rows, 1), 2, 4, length),
        lambda length: plan_scan(H100, rows, length, 4),
    ]
    for plan, value in itertools.product(plans, [*range(0, 3000, 37), *range(3000, 300_000, 4099)]):
        expected = plan(length := Length(value))
        assert value in length.range
        assert plan(Length(length.range[0])) == plan(Length(length.range[-1])) == expected


@pytest.mark.parametrize(
    ("blocks", "cluster", "room"),
    [(1, 1, 1), (132, 1, 1), (133, 1, 2), (256, 2, 2), (112, 16, 1), (128, 4, 2), (1056, 1, 8)],
)
def test_a_multiprocessor_has_room_for_only_its_share_of_a_launch(blocks, cluster, room):
    asked = Launch(None, (blocks,), 128, 0, cluster, ()).spreading_bytes(H100)
    assert (228 << 10) // (asked + 1024) == room  # the driver keeps 1 KiB of each block's


def test_a_launch_that_fills_the_gpu_is_not_spread():
    assert Launch(None, (100, 100), 128, 0, 1, ()).spreading_bytes(H100) == 0


def test_only_a_few_rows_past_half_a_wave_get_their_own_launch():
    past = functools.partial(rows_past_half_wave, H100, reading=Reading.WIDENED)
    assert [past(rows, 128, 2048) for rows in (33, 34, 44, 45, 67)] == [0, 1, 11, 0, 0]
    assert [past(70, *shape) for shape in ((32, 2048), (16, 2048), (64, 1152))] == [4, 0, 0]


@pytest.mark.parametrize(("rows", "heads", "parts"), [(2, 8, 32), (3, 16, 16), (1, 64, 16), (1, 128, 16)])
def test_narrow_blocks_take_two_tiles_before_they_fill_the_gpu(rows, heads, parts):
    assert plan_mla(H100, rows, heads, Length(2048), Reading.CODES, False, None).parts == parts


def test_mla_takes_no_more_parts_than_its_longest_needs():
    for rows, tiles in itertools.product((1, 3, 20), range(200, 2000, 7)):
        most = min(132 // rows // 2 * 2, -(-tiles // 4))
        plan = plan_mla(H100, rows, 64, Length(64 * tiles), Reading.VALUES, False, 99)
        assert plan.parts == -(-tiles // -(-tiles // most))


def test_scratch_is_shared_only_between_buffers_that_no_step_needs_together():
    program = Program(torch.device("cpu"), H100, {}, {}, 0)
    small, first, second = (program.scratch((size,), torch.uint8) for size in (1, 4096, 5000))
    for buffers in ([first], [first, small], [small, second[1:]]):
        program.call(print, *buffers)
    assert place_scratch(program, []) == ({first: 0, second: 0, small: 5120}, 5632)


@pytest.mark.parametrize(("overtakes", "size"), [(False, 4096), (True, 8192)])
def test_launches_that_work_side_by_side_share_no_scratch(overtakes, size):
    program = Program(torch.device("cpu"), H100, {}, {}, 0)
    for each in (False, overtakes):
        program.launch(MergeSharesConfig(1, False), (1,), 32, 0, 1, each, memory=program.scratch((4096,), torch.uint8))
    assert place_scratch(program, [])[1] == size
