"""The scoring and top-k adapters against their definitions."""

import adapter_cases as cases
import pytest
import torch
from adapter_cases import best, i32, padded

from keysift import compat

pytestmark = pytest.mark.large  # the adapters have no kernels of their own


def test_fp8_mqa_logits(device):
    (q, weights), kv = cases.index_queries(4, device), cases.index_keys(300, device)
    ks, ke = i32([0, 7, 130, 9], device), i32([300, 131, 299, 9], device)
    column = torch.arange(300, device=device)
    seen = (column >= ks[:, None]) & (column < ke[:, None])
    expected = cases.index_scores(q, weights, *kv).where(seen, -torch.inf)
    assert torch.equal(compat.fp8_mqa_logits(q, kv, weights, ks, ke), expected)
    assert torch.equal(compat.fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits=False)[seen], expected[seen])


@pytest.mark.parametrize(("steps", "per_row", "padding"), [(1, True, 0), (2, True, 512), (3, False, 0), (1, False, 0)])
def test_fp8_paged_mqa_logits(device, steps, per_row, padding):
    (q, weights), (codes, scales) = cases.index_queries(2 * steps, device), cases.index_keys(6 * 64, device)
    table, lengths = i32(torch.randperm(6).view(2, 3), device), i32([65, 190], device)
    ends = lengths[:, None] + i32(range(1 - steps, 1), device)
    given, cache = ends if per_row else lengths, cases.index_pages(codes, scales, padding)
    plan = compat.get_paged_mqa_logits_metadata(given, 64, compat.get_num_sms())
    result = compat.fp8_paged_mqa_logits(q.unflatten(0, (2, steps)), cache, weights, given, table, plan, 200, True)
    assert result.shape == (2 * steps, 200)
    by_page = cases.index_scores(q, weights, codes, scales).view(-1, 6, 64)
    for row, end in enumerate(ends.flatten().tolist()):
        assert torch.equal(result[row, :end], by_page[row, table[row // steps]].flatten()[:end])
        assert (result[row, end:] == -torch.inf).all()


def test_hisa_indexer_counts_from_each_rows_start(device):
    (q, weights), (codes, scales) = cases.index_queries(3, device), cases.index_keys(640, device)
    ks, ke = [70, 300, 20], [190, 310, 640]
    bounds = i32(ks, device), i32(ke, device)
    result = compat.hisa_indexer(q, codes, scales, weights, *bounds, k_block_size=64, block_topk=2, topk_tokens=32)
    scores = cases.index_scores(q, weights, codes, scales)
    scores[2, 64:576] = -torch.inf  # the first and the last block use up the budget
    assert result.dtype == torch.int32
    assert result.tolist() == [padded(best(s, 32, a, b - a), 32) for s, a, b in zip(scores, ks, ke, strict=True)]


def test_top_k_ragged_transform(device):
    scores, starts, lengths, offsets = cases.distinct_scores(3, 90, device), [0, 11, 40], [90, 5, 0], [100, 200, 300]
    tensors = i32(offsets, device), i32(lengths, device)
    result = compat.top_k_ragged_transform(scores, *tensors, 8, True, 1, row_starts=i32(starts, device))
    rows = zip(scores, starts, lengths, offsets, strict=True)
    assert result.tolist() == [padded([i + offset for i in best(s, 8, a, n)], 8) for s, a, n, offset in rows]


@pytest.mark.parametrize(
    ("page_size", "options"),
    [
        (4, {}),
        (1, {"row_to_batch": [3, 3, 0]}),
        (1, {"row_starts": [5, 0, 90]}),
        (4, {"row_starts": [5, 0, 9], "page_table_row_starts": [2, 7, 99], "row_to_batch": [1, 0, -1]}),
        (4, {"out_raw_indices": [[7] * 8] * 3}),
    ],
)
def test_top_k_page_table_transform(device, page_size, options):
    scores, lengths, table = cases.distinct_scores(3, 90, device), [80, 5, 0], torch.randperm(360).view(4, 90)
    out, tensors = i32([[7] * 8] * 3, device), {name: i32(value, device) for name, value in options.items()}
    arguments = (scores, i32(table, device), i32(lengths, device), 8)
    assert compat.top_k_page_table_transform(*arguments, page_size=page_size, out=out, **tensors) is out
    starts = options.get("row_starts", [0, 0, 0])
    firsts, owners = options.get("page_table_row_starts", starts), options.get("row_to_batch", range(3))
    for row in range(3):
        raw = best(scores[row], 8, starts[row], lengths[row])
        slots = [int(table[owners[row], firsts[row] + i // page_size]) * page_size + i % page_size for i in raw]
        assert out[row].tolist() == padded(slots, 8)
        if "out_raw_indices" in options:
            assert tensors["out_raw_indices"][row].tolist() == padded(raw, 8)


@pytest.mark.parametrize(("heads", "lengths"), [(0, [90, 0, 5, 30]), (1, [90, 0, 5, 30, 77]), (2, [5, 60])])
def test_fastdeploy_prefill(device, heads, lengths):
    scores, out, offsets = cases.distinct_scores(4, 90, device), i32([[7] * 8] * 4, device), [0, 100, 200, 300]
    tensors = i32(offsets, device), i32(lengths, device)
    compat.radix_topk_ragged_transform(scores, out, *tensors, None, None, None, None, 0, 8, heads)
    expected = [[i + offsets[r] for i in best(scores[r], 8, 0, lengths[r // max(heads, 1)])] for r in range(4)]
    assert out.tolist() == [padded(row, 8) for row in expected]


@pytest.mark.parametrize("paged", [True, False])
def test_fastdeploy_decode_skips_idle_sequences(device, paged):
    scores, out = cases.distinct_scores(5, 190, device), i32([[7] * 8] * 3, device)
    lengths, offsets, table = [190, 0, 5, 0, 0], [0, 2, 2, 3, 3, 3], torch.randperm(18).view(6, 3)
    tensors = i32(offsets, device), None, i32(lengths, device)[:, None], None, i32(table, device) if paged else None
    compat.radix_topk_ragged_transform(scores, out, *tensors, None, 3, 8, 1)
    expected = [[7] * 8] * 3
    for b in (0, 2):
        raw = best(scores[b], 8, 0, lengths[b])
        expected[offsets[b]] = padded(
            [int(table[b, i // 64]) * 64 + i % 64 if paged else i + offsets[b] for i in raw], 8
        )
    assert out.tolist() == expected


def test_unsupported_options_are_named():
    (q, weights), kv = cases.index_queries(2, "cpu"), cases.index_keys(64, "cpu")
    scores, two, cache = torch.zeros(2, 9), i32([1, 1], "cpu"), cases.index_pages(*kv)
    out = i32([[0] * 4] * 2, "cpu")
    paged = (weights, two, two[:, None], None, 64)
    calls = {
        "max_seqlen_k": lambda: compat.fp8_mqa_logits(q, kv, weights, two, two, max_seqlen_k=8),
        "indices": lambda: compat.fp8_paged_mqa_logits(q[:, None], cache, *paged, indices=two),
        "kv_cache has shape": lambda: compat.fp8_paged_mqa_logits(q[:, None], cache[..., :128], *paged),
        "tie_break": lambda: compat.top_k_ragged_transform(scores, two, two, 4, tie_break=2),
        "page_table_row_starts": lambda: compat.top_k_page_table_transform(
            scores, out, two, 4, page_size=4, row_starts=two
        ),
        "q_num_heads": lambda: compat.radix_topk_ragged_transform(
            scores, out, two, None, two, None, None, None, 0, 4, 2
        ),
    }
    for cause, call in calls.items():
        with pytest.raises(ValueError, match=cause):
            call()
