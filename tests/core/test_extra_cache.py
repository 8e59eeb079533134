"""Attention over two caches in one softmax."""

import pytest
import torch

import keysift
import oracles
from core.cases import ATTENDERS, choose, large
from oracles import assert_attention_close
from poison import Guarded, assert_same_bits
from scenes import PACKED, Scene, causal, decode, normal


def two_caches(case, scene, other_scene, width, other_width, other_case=None):
    """The arguments of a call and its oracle's parts. A width of None is all that the rows see."""
    sources, parts = [], []
    for each, seen, count in ((case, scene, width), (other_case or case, other_scene, other_width)):
        indices, named_tokens = (None, None) if count is None else choose(seen, 1, count)
        q, kv, keys, values = each.inputs(seen, named_tokens)
        sources.append((kv, seen.rows) if indices is None else (kv, seen.rows, indices))
        parts.append((seen, keys, values, indices))
    return q, *sources, parts


def assert_right(q, source, extra, parts, **options):
    attend = keysift.sparse_attention if len(source) == 3 else keysift.paged_attention
    out = Guarded((*q.shape[:2], parts[0][2].shape[-1]), q.dtype, q.device, gap=8)
    actual = attend(q, *source, extra=extra, return_lse=True, out=out.tensor, **options)
    assert_attention_close(actual, oracles.joint_attention(parts, q, **options), q.dtype)
    out.assert_intact()


def ragged_scenes(device, page_size, other_page_size):
    """Either cache, both or neither may be empty for a row."""
    spans = [(0, 0, 300), (1, 3, 90), (0, 0, 0), (1000, 0, 9), (0, 250, 251), (1, 0, 64)]
    others = [(1, 172, 300), (0, 0, 0), (0, 0, 70), (0, 9, 4), (2, 0, 1), (0, 5, 69)]
    other = Scene(device, others, other_page_size, absent=0.15, wild=True, ints=torch.int64)
    return Scene(device, spans, page_size, absent=0.15, wild=True), other


@pytest.mark.ragged
@pytest.mark.parametrize(("width", "other_width"), [(150, None), (70, 100), large(None, None), large(None, 30)])
@pytest.mark.parametrize("name", ["rope-in-values", large("smollm"), large("no-rope"), large("v4"), large("mla-8")])
def test_each_cache_has_its_own_pages_ranges_and_indices(device, name, width, other_width):
    case = ATTENDERS[name]
    inputs = two_caches(case, *ragged_scenes(device, case.page_size, 6), width, other_width)
    assert_right(*inputs, sink=torch.randn(case.heads, device=device))


def test_the_caches_may_differ_in_format(device):
    case = ATTENDERS["v4"]._replace(heads=2)
    plain = case._replace(dim=512, form="bf16", layout="nhd", rope=0, values="k")
    inputs = two_caches(case, *ragged_scenes(device, 64, PACKED), 40, None, plain)
    assert_right(*inputs, softcap=3.0, gate=normal(6, 2, 512, dtype=case.dtype, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "heads", "count", "width"),
    [
        ("v4", 64, 4, 512),
        ("v4", 128, 64, 1024),
        ("v4", 64, 300, 512),
        ("no-rope", 128, 300, 1024),
        ("no-rope", 64, 300, None),
    ],
)
def test_a_window_beside_entries_at_real_sizes(device, name, heads, count, width):
    window = Scene(device, causal((count, 20_000), window=128), 256)
    entries = Scene(device, [(0, 0, end // 4) for _, _, end in window.spans], 64)
    inputs = two_caches(ATTENDERS[name]._replace(heads=heads), entries, window, width, None)
    assert_right(*inputs, sink=torch.randn(heads, device=device))


@pytest.mark.parametrize("name", ["rope-in-values", large("v4")])
def test_a_batch_invariant_row_ignores_its_neighbours(device, name):
    scene, other = Scene(device, decode(200, 90), 16), Scene(device, decode(70, 130), 16)
    q, (kv, rows, indices), (other_kv, other_rows), _ = two_caches(ATTENDERS[name], scene, other, 100, None)
    together = keysift.sparse_attention(q, kv, rows, indices, extra=(other_kv, other_rows), batch_invariant=True)
    rows, other_rows = (keysift.Rows(x.ends[1:], page_table=x.page_table[1:]) for x in (rows, other_rows))
    alone = keysift.sparse_attention(q[1:], kv, rows, indices[1:], extra=(other_kv, other_rows), batch_invariant=True)
    assert_same_bits(alone, together[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "heads"), [("v4", 16), ("v4", 32), ("v4", 128), ("no-rope", 8)])
def test_batch_invariant_rows_at_real_sizes_ignore_their_number(device, name, heads):
    window = Scene(device, causal((140, 20_000), window=128), 256)
    entries = Scene(device, [(0, 0, end // 4) for _, _, end in window.spans], 64)
    q, (kv, rows, indices), (other_kv, other_rows), parts = two_caches(
        ATTENDERS[name]._replace(heads=heads), entries, window, 1024, None
    )

    def first_rows(rows, count):
        ends, starts, sequences = (x if x is None else x[:count] for x in (rows.ends, rows.starts, rows.sequences))
        return keysift.Rows(ends, starts=starts, sequences=sequences, page_table=rows.page_table)

    def attend(count):
        options = {"extra": (other_kv, first_rows(other_rows, count)), "return_lse": True, "batch_invariant": True}
        return keysift.sparse_attention(q[:count], kv, first_rows(rows, count), indices[:count], **options)

    together = attend(140)
    assert_attention_close(together, oracles.joint_attention(parts, q), q.dtype)
    for count in (1, 15, 30, 60):
        assert_same_bits(attend(count), [x[:count] for x in together])


def test_what_is_refused():
    scene = Scene(torch.device("cpu"), decode(20, 9), 16)
    q, source, (kv, rows), _ = two_caches(ATTENDERS["rope-in-values"], scene, scene, 8, None)
    fewer = keysift.Rows(rows.ends[:1], page_table=rows.page_table[:1])
    for extra in (kv, (kv,), (kv, None), (kv, fewer), (keysift.KVCache(kv.k, rope=kv.rope), rows), (kv, rows, q)):
        with pytest.raises((TypeError, ValueError), match="extra"):
            keysift.sparse_attention(q, *source, extra=extra)
    with pytest.raises(ValueError, match="mask and extra"):
        keysift.paged_attention(q, kv, rows, extra=(kv, rows), mask=torch.zeros(1))
    with pytest.raises(ValueError, match="rope_in_values is True"):
        keysift.KVCache(kv.k, rope_in_values=True)
    with pytest.raises(ValueError, match="with rope_in_values has no backward"):
        keysift.sparse_attention(q.requires_grad_(), *source)
    plain = keysift.KVCache(kv.k, rope=kv.rope)
    with pytest.raises(ValueError, match="with extra has no backward"):
        keysift.paged_attention(q, plain, rows, extra=(plain, rows))
