import pytest
import torch
from hypothesis import given, strategies

import keysift
import oracles
from core.cases import large
from oracles import assert_equal
from poison import Guarded
from scenes import BF16, F16, F32, small_integers


def hostile_rows(width, dtype, device):
    """A row for each distribution that has broken a top-k."""
    column, noise = torch.arange(width, device=device), torch.randn(width, device=device)
    ulp = torch.finfo(dtype).eps
    specials = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0], device=device)
    rows = [
        noise,
        torch.ones_like(noise),
        column / width,
        -column / width,
        1 + ulp * torch.randint(3, (width,), device=device),  # differ only in their last bits
        1 + ulp * torch.randint(100, (width,), device=device),  # one crowded bin
        (noise - 3).relu(),  # a plateau of zeros at the threshold
        noise.relu(),
        torch.zeros_like(noise).copysign(noise),
        (column % 32 == 0) * noise.abs(),  # all winners fall to one lane
        column % 7,
        torch.full_like(noise, torch.nan),
        torch.full_like(noise, -torch.inf),
        torch.where(noise > 3, -torch.inf, torch.nan),
        torch.full_like(noise, -1, dtype=torch.int32).view(F32),  # the NaN with every bit set
        torch.finfo(dtype).min * (1 - ulp * (column % 5)),
        torch.finfo(dtype).tiny * noise / 8,  # subnormal
        specials[torch.randint(len(specials), (width,))],
        noise.masked_fill(column >= width - 3, 100),
    ]
    return torch.stack([row.to(dtype) for row in rows])


def expected_topk(scores, k, lengths=None, starts=None):
    column = torch.arange(scores.shape[1], device=scores.device)
    start = 0 if starts is None else starts[:, None]
    allowed = None if lengths is None else (column >= start) & (column < start + lengths[:, None])
    columns, values = oracles.best(scores, k, allowed)
    return torch.where(columns < 0, -1, columns - start), values


@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [
        pytest.param(1001, 70, F32, marks=pytest.mark.ragged),
        pytest.param(515, 64, BF16, marks=pytest.mark.ragged),
        pytest.param(300, 1, F16, marks=pytest.mark.ragged),
        pytest.param(37, 64, F32, marks=pytest.mark.ragged),
        large(2049, 2048, F32),
        pytest.param(20_003, 512, F32, marks=[pytest.mark.large, pytest.mark.ragged]),
        large(65_536, 2048, BF16),
        large(70_001, 8192, F16),
        large(131_072, 2048, F32),
    ],
)
def test_hostile_rows_rank_as_a_stable_sort(device, width, k, dtype):
    scores = hostile_rows(width, dtype, device)
    assert_equal(keysift.topk(scores, k, return_scores=True), expected_topk(scores, k))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "k", "copies"), [(1 << 20, 2048, 1), (131_072, 8192, 20), (8192, 2048, 300)])
def test_hostile_rows_alone_and_in_a_crowd(device, width, k, copies):
    """The number of rows decides how many blocks share one."""
    scores = hostile_rows(width, F32, device)
    expected, _ = expected_topk(scores, k)
    assert_equal(keysift.topk(scores.repeat(copies, 1), k), expected.repeat(copies, 1))
    assert_equal(torch.cat([keysift.topk(row[None], k) for row in scores]), expected)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("width", "k", "dtype", "ints"),
    [(700, 33, F32, torch.int32), (700, 33, BF16, torch.int64), large(40_001, 2048, F32, torch.int32)],
)
def test_ragged_ranges_ignore_their_surroundings(device, width, k, dtype, ints):
    ranges = [(0, width), (1, k - 1), (2, k), (3, k + 1), (5, 0), (9, -4), (7, 1), (13, width // 2), (width - 9, 50)]
    ranges += [(width, 5), (width + 7, 5), (3, 2**31 - 4), (0, -(2**31))]
    starts, lengths = torch.tensor(ranges, dtype=ints, device=device).T
    column = torch.arange(width + 3, device=device)
    outside = (column < starts[:, None]) | (column >= (starts + lengths)[:, None]) | (column >= width)
    scores = small_integers(*outside.shape, dtype=dtype, device=device).masked_fill(outside, torch.inf)[:, :width]
    out = Guarded((len(ranges), k), torch.int32, device, gap=1)
    indices, values = keysift.topk(scores, k, lengths=lengths, starts=starts, return_scores=True, out=out.tensor)
    assert indices is out.tensor
    assert_equal((indices, values), expected_topk(scores, k, lengths, starts))
    out.assert_intact()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_numbers_that_do_not_fit_in_int32_are_padding(device, dtype):
    top, scores = (1 << 31) - 1, torch.tensor([0.0] * 14 + [1, 1, 1, 1] + [0] * 14, device=device).repeat(3, 1)
    far = (1 << 32) + 5 if dtype == torch.int64 else top
    table = torch.tensor([[1 << 28, 3], [top // 16, 1 << 27], [far, 0]], dtype=dtype, device=device)
    expected = [[-1, -1, 48, 49], [top - 1, top, -1, -1], [-1, -1, 0, 1]]
    assert keysift.topk(scores, 4, page_table=table, page_size=16).tolist() == expected
    offsets = torch.tensor([top - 15, far, -15], dtype=dtype, device=device)
    assert keysift.topk(scores, 4, offsets=offsets).tolist() == [[top - 1, top, -1, -1], [-1] * 4, [-1, 0, 1, 2]]


def test_offsets_are_added_to_all_but_padding(device):
    scores = torch.randn(3, 90, device=device)
    lengths, offsets = torch.tensor([[90, 5, 0], [1000, 7, 50]], dtype=torch.int32, device=device)
    plain, _ = expected_topk(scores, 16, lengths)
    actual = keysift.topk(scores, 16, lengths=lengths, offsets=offsets)
    assert actual.dtype == torch.int32
    assert_equal(actual, torch.where(plain < 0, -1, plain + offsets[:, None]))


@pytest.mark.ragged
@pytest.mark.parametrize(("page_size", "sequences"), [(1, None), (7, [2, 2, 0, 9]), (64, [1, -1, 3, 0])])
def test_page_tables_translate_in_place(device, page_size, sequences):
    scores, lengths = torch.randn(4, 300, device=device), torch.tensor([300, 5, 129, 250], device=device).int()
    columns = -(-300 // page_size)
    table = torch.randperm(4 * columns, device=device).view(4, -1).int()
    table[:, 1::3] = -1
    plain, values = expected_topk(scores, 40, lengths)
    pages, expected = table.tolist(), []
    for b, numbers in zip(sequences or range(4), plain.tolist(), strict=True):
        found = [pages[b][n // page_size] if n >= 0 and 0 <= b < 4 else -1 for n in numbers]
        expected.append(
            [page * page_size + n % page_size if page >= 0 else -1 for page, n in zip(found, numbers, strict=True)]
        )
    sequences = sequences and torch.tensor(sequences, device=device).int()
    options = {"page_table": table, "page_size": page_size, "sequences": sequences}
    indices, actual_values = keysift.topk(scores, 40, lengths=lengths, return_scores=True, **options)
    assert indices.tolist() == expected
    assert_equal(actual_values[indices >= 0], values[indices >= 0])


@pytest.mark.ragged
@pytest.mark.parametrize("width", [90, large(40_000)])
def test_out_rows_move_results_and_skip_empty_or_stray_rows(device, width):
    scores = torch.randn(5, width, device=device)
    lengths = torch.tensor([width, 0, 5, 70, 70], device=device)
    out = Guarded((4, 8), torch.int32, device, gap=3)
    expected = out.tensor.fill_(7).clone()
    expected[[3, 0]] = expected_topk(scores, 8, lengths)[0][[0, 2]]
    keysift.topk(scores, 8, lengths=lengths, out=out.tensor, out_rows=torch.tensor([3, 0, 0, 4, -1], device=device))
    assert_equal(out.tensor, expected)
    out.assert_intact()
    with pytest.raises(ValueError, match="out_rows is given; it needs out"):
        keysift.topk(scores, 8, out_rows=lengths)


def test_transposed_and_expanded_scores(device):
    scores = torch.randn(50, 3, device=device)
    for view in (scores.T, scores.T.contiguous()[:1].expand(3, 50)):
        assert_equal(keysift.topk(view, 7, return_scores=True), expected_topk(view, 7))


def test_no_rows_or_no_columns(device):
    assert keysift.topk(torch.zeros(0, 9, device=device), 4).shape == (0, 4)
    indices, values = keysift.topk(torch.zeros(2, 0, device=device), 4, return_scores=True)
    assert indices.tolist() == [[-1] * 4] * 2
    assert values.tolist() == [[-torch.inf] * 4] * 2


@given(
    values=strategies.lists(strategies.floats(width=32), min_size=1, max_size=9),
    start=strategies.integers(0, 310),
    length=strategies.integers(-3, 310),
    k=strategies.integers(1, 64),
)
def test_any_floats(device, values, start, length, k):
    scores = torch.tensor(values, device=device)[torch.randint(len(values), (1, 301))]
    starts, lengths = (torch.tensor([value], dtype=torch.int32, device=device) for value in (start, length))
    actual = keysift.topk(scores, k, lengths=lengths, starts=starts, return_scores=True)
    assert_equal(actual, expected_topk(scores, k, lengths, starts))


@pytest.mark.ragged
@pytest.mark.parametrize(("parts", "width", "k"), [(3, 21, 16), (1, 5, 9), large(8, 2048, 2048)])
def test_merging_equals_ranking_the_union(device, parts, width, k):
    total = parts * width
    scores = hostile_rows(total, F32, device)[1:].view(-1, 2, total)
    real = torch.rand(scores.shape, device=device) < 0.8
    real[0, 0] = False
    order = torch.rand(scores.shape, device=device).argsort(-1)
    indices = order.masked_fill(~real.gather(-1, order), -1).int()
    dealt = [x.unflatten(-1, (parts, width)).movedim(2, 0) for x in (indices, scores.gather(-1, order))]
    assert_equal(keysift.merge_topk(*dealt, k), oracles.best(scores, k, real))


@pytest.mark.gpu
def test_a_thousand_graph_replays_with_changing_lengths(device):
    scores = small_integers(3, 131_072, dtype=F32, device=device) * torch.randint(99, (3, 131_072), device=device)
    choices = [(10, 0, 3), (131_072, 2049, 70_001), (2048, 131_071, 1), (9000, 33_000, 2047), (-1, 16_384, 131_072)]
    choices = torch.tensor(choices, dtype=torch.int32, device=device)
    expected = [expected_topk(scores, 2048, lengths)[0] for lengths in choices]
    lengths, graph = choices[0].clone(), torch.cuda.CUDAGraph()
    keysift.topk(scores, 2048, lengths=lengths)
    with torch.cuda.graph(graph):
        indices = keysift.topk(scores, 2048, lengths=lengths)
    wrong = torch.zeros_like(indices, dtype=torch.bool)
    for choice in torch.randint(len(choices), (1000,)).tolist():
        lengths.copy_(choices[choice])
        graph.replay()
        wrong |= indices != expected[choice]
    assert not wrong.any()
