"""`Rows`, `Store`, `KVCache` and `check`."""

import pytest
import torch
from hypothesis import given, strategies

import keysift
import oracles
from core.cases import ATTENDERS, INDEXERS
from oracles import assert_attention_close, assert_equal
from scenes import BF16, FP8, PACKED, Scene, decode, mixed_batch


@given(
    chunks=strategies.lists(
        strategies.tuples(strategies.integers(0, 4), strategies.integers(0, 9)), min_size=1, max_size=5
    ),
    padding=strategies.integers(0, 3),
    ints=strategies.sampled_from([torch.int32, torch.int64]),
)
def test_causal_rows_are_the_last_tokens_of_their_sequences(device, chunks, padding, ints):
    counts, before = torch.tensor(chunks, dtype=ints, device=device).T
    query_offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(ints)
    expected = [(b, past + 1 + i) for b, (count, past) in enumerate(chunks) for i in range(count)]
    rows = keysift.Rows.causal(query_offsets, counts + before, len(expected) + padding, offsets=before)
    assert list(zip(rows.sequences.tolist(), rows.ends.tolist(), strict=True))[: len(expected)] == expected
    assert [end <= 0 for end in rows.ends[len(expected) :].tolist()] == [True] * padding


def test_rows_alias_their_tensors_whatever_the_strides(device):
    scene = Scene(device, decode(100, 100), 64)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    columns = torch.zeros(2, 3, dtype=torch.int32, device=device)
    table = scene.rows.page_table.T.contiguous().T
    rows = keysift.Rows(columns[:, 2], starts=columns[:, 1], sequences=columns[:, 0], page_table=table)
    spans = [(1, 5, 90), (0, 0, 33)]
    columns.copy_(torch.tensor(spans))
    assert_equal(
        keysift.index_scores(q, store, rows, **options),
        oracles.index_scores(scene.with_spans(spans), q, keys, **options),
    )


@pytest.mark.ragged
def test_ends_past_the_page_table_are_clamped(device):
    scene = Scene(device, decode(128, 128), 64, capacity=128)
    index_q, store, index_keys, options = INDEXERS["v32"].inputs(scene)
    q, kv, keys, values = ATTENDERS["qwen"].inputs(scene)
    scene.rows.ends.copy_(torch.tensor([129, 2**31 - 1]))
    actual = keysift.select(index_q, store, scene.rows, 50, return_scores=True, **options)
    assert_equal(actual, oracles.select(scene, index_q, index_keys, 50, **options))
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), BF16)


@pytest.mark.parametrize(
    ("count", "pages", "columns"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)], ids=["no rows", "no pages", "no table"]
)
def test_nothing_to_see(device, count, pages, columns):
    ones = torch.ones(count, columns, dtype=torch.int32, device=device)
    rows = keysift.Rows(torch.full((count,), 20, dtype=torch.int32, device=device), page_table=ones)
    q, store = (
        torch.ones(count, 4, 128, dtype=BF16, device=device),
        torch.ones(pages, 16, 1, 128, dtype=BF16, device=device),
    )
    keysift.append(store, 2 * q[:, :1], rows)
    assert (store == 1).all()
    assert not keysift.pool_keys(store, rows, block_size=4).data.any()
    assert_equal(keysift.index_scores(q, store, rows), torch.full((count, 1, 16 * columns), -torch.inf))
    nothing = torch.full((count, 1, 7), -1, dtype=torch.int32, device=device)
    assert_equal(keysift.select(q, store, rows, 7), nothing)
    assert_equal(keysift.hisa_select(q, store, rows, 7, block_size=4, block_topk=3), nothing)
    assert_equal(keysift.qsa_select(q, store, rows, block_topk=1), nothing)
    empty = torch.zeros_like(q), torch.full((count, 4), -torch.inf)
    assert_equal(keysift.paged_attention(q, keysift.KVCache(store), rows, return_lse=True), empty)
    assert_equal(
        keysift.sparse_attention(q, keysift.KVCache(store), rows, nothing[..., :1] + 1, return_lse=True), empty
    )


def test_a_store_aliases_its_tensors_and_scales_neighbouring_values():
    data, scale = torch.ones(1, 1, 6).to(FP8), torch.ones(1, 1, 3)
    store = keysift.Store(data, scale)
    scale[0, 0] = torch.tensor([1, 2, 3])
    assert store.dequantize().flatten().tolist() == [1, 1, 2, 2, 3, 3]
    cache = keysift.KVCache(store, rope=data)
    assert (cache.k, cache.v) == (store, None)
    assert cache.rope.data is data


@pytest.mark.parametrize("page_size", [16, PACKED])
def test_check_accepts_absent_pages_and_empty_rows(device, page_size):
    scene = Scene(device, [*mixed_batch(device)[:-2], (1000, 0, 0)], page_size, absent=0.3)
    store = scene.empty_store(1, 16, "f16")
    assert keysift.check(scene.rows, store) is None
    assert keysift.check(scene.rows, keysift.KVCache(store)) is None


@pytest.mark.parametrize(
    ("page_size", "field", "at", "value", "message"),
    [
        (16, "ends", 2, 10_000, "row 2 ends at 10000"),
        (16, "sequences", 1, 2, "row 1 is in sequence 2"),
        (16, "sequences", 2, -1, "row 2 is in sequence -1"),
        (16, "page_table", (0, 1), 99, "row 1 sees page id 99"),
        (16, "page_table", (1, 0), -2, "row 0 sees page id -2"),
        (PACKED, "offsets", 0, 70, "row 1 covers tokens 70 to 110"),
    ],
)
def test_check_names_the_row(device, page_size, field, at, value, message):
    scene = Scene(device, [(1, 0, 30), (0, 0, 40), (0, 0, 5)], page_size)
    getattr(scene.rows, field)[at] = value
    with pytest.raises(ValueError, match=message):
        keysift.check(scene.rows, scene.empty_store(1, 16, "f16"))
