"""Sizes at which 32-bit offsets, grid limits and scratch sized for short contexts fail. Each fits in 20 GB."""

import copy

import pytest
import torch

import keysift
import oracles
from core.cases import ATTENDERS, INDEXERS, Attender, Indexer, choose
from oracles import assert_attention_close, assert_equal
from poison import assert_same_bits, bits
from scenes import BF16, F16, F32, FP8, PACKED, SINGLE, Scene, causal, decode, normal, small_integers

pytestmark = pytest.mark.gpu
memory = pytest.mark.xdist_group("memory")
more_memory = pytest.mark.xdist_group("more memory")


def far_rows(scene, shift):
    rows = copy.copy(scene.rows)
    if scene.page_size:
        rows.page_table = rows.page_table + shift
    else:
        rows.offsets, rows.max_length = rows.offsets + shift, scene.max_length
    return rows


def far_store(store, shift):
    """The store behind `shift` pages, or tokens, of poison."""

    def shifted(x):
        far = torch.empty((shift + len(x), *x.shape[1:]), dtype=x.dtype, device=x.device)
        far[shift:] = x
        return far

    return keysift.Store(shifted(store.data), None if store.scale is None else shifted(store.scale))


@more_memory
@pytest.mark.parametrize("page_size", [64, PACKED])
def test_index_keys_past_2_to_the_32(device, page_size):
    scene = Scene(device, causal((70, 1500), (1, 1280)), page_size)
    q, store, keys, options = INDEXERS["v32-packed"].inputs(scene)
    shift = (1 << 32) // store.data[0].numel()
    far, rows = far_store(store, shift), far_rows(scene, shift)
    assert_equal(keysift.index_scores(q, far, rows, **options), oracles.index_scores(scene, q, keys, **options))
    x = normal(len(q), 1, 128, dtype=BF16, device=device)
    keysift.append(far, x, rows)
    keysift.append(store, x, scene.rows)
    assert_same_bits((far.data[shift:], far.scale[shift:]), (store.data, store.scale))
    options |= {"block_size": 32, "block_topk": 4}
    assert_equal(
        keysift.hisa_select(q, far, rows, 50, **options), keysift.hisa_select(q, store, scene.rows, 50, **options)
    )


@more_memory
@pytest.mark.parametrize("name", ["llama", "qwen-int8", "mla-8", "mla-64-fp8"])
def test_attention_past_2_to_the_32(device, name):
    scene = Scene(device, causal((140, 1500), (1, 700)), ATTENDERS[name].page_size)
    q, kv, keys, _ = ATTENDERS[name].inputs(scene)
    shift = (1 << 32) // kv.k.data[0].numel()
    k, rows, values = far_store(kv.k, shift), far_rows(scene, shift), keys[..., : kv.k.data.shape[-1]]
    far = keysift.KVCache(k, k) if kv.rope is None else keysift.KVCache(k, rope=far_store(kv.rope, shift))
    indices, _ = choose(scene, 1, 333)
    sparse = keysift.sparse_attention(q, far, rows, indices, return_lse=True)
    assert_attention_close(sparse, oracles.attention(scene, q, keys, values, indices), q.dtype)
    dense = keysift.paged_attention(q, far, rows, return_lse=True)
    assert_attention_close(dense, oracles.attention(scene, q, keys, values), q.dtype)


@memory
def test_scores_past_2_to_the_31(device):
    scene = Scene(device, causal((2100, 2100)), 64, capacity=1 << 20)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    scores = keysift.index_scores(q, store, scene.rows, **options)
    last = scene.with_spans(scene.spans[-60:])
    expected = oracles.index_scores(last, q[-60:], keys, options["weights"][-60:])
    assert_equal(scores[-60:], expected)
    indices = keysift.topk(scores[:, 0], 50, lengths=scene.rows.ends)
    assert_equal(indices[-60:], oracles.best(expected[:, 0, :2100], 50)[0])


@memory
def test_a_context_of_2_to_the_24(device):
    length = 1 << 24
    scene = Scene(device, [(0, 0, length), (0, length - 5000, length - 1)], 64)
    case = Indexer(4, 16, BF16, "bf16", 64)
    q, store, keys, options = case.inputs(scene)
    indices = keysift.select(q, store, scene.rows, 8192, keep_last=3, **options)
    assert_equal(indices, oracles.select(scene, q, keys, 8192, keep_last=3, **options)[0])
    pooled, means = scene.block_store(1, 16, "bf16", 128)
    nearby = keysift.hisa_select(q, store, scene.rows, 2048, pooled=pooled, **options)
    assert_equal(nearby, oracles.hisa_select(scene, q, keys, means, 2048, 128, 64, **options)[0])
    q = normal(2, 4, 16, dtype=BF16, device=device)
    actual = keysift.sparse_attention(q, keysift.KVCache(store), scene.rows, indices, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, keys, indices), BF16)


@memory
def test_dense_decode_over_a_million_tokens(device):
    scene = Scene(device, decode((1 << 20) + 1), 128)
    q, kv, keys, values = Attender(8, 2, 128, F16, "f16", 128).inputs(scene)
    actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values), F16)


COPIES = 17_000  # of four rows, which makes more than 65,535


def repeated(x):
    return bits(x).repeat(COPIES, *[1] * (x.ndim - 1)).view(x.dtype)


def many_rows(device, page_size):
    scene = Scene(device, [(0, 0, 200), (0, 3, 201), (1, 0, 70), (2, 0, 0)], page_size)
    return scene, scene.with_spans(scene.spans * COPIES).rows


@more_memory
def test_selection_for_more_than_65535_rows(device):
    scene, rows = many_rows(device, 64)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    pooled, means = scene.block_store(1, 128, "fp8", 16)
    many, weights = (repeated(q), store, rows, 50), repeated(options["weights"])
    assert_equal(keysift.select(*many, weights=weights), repeated(oracles.select(scene, q, keys, 50, **options)[0]))
    actual = keysift.hisa_select(*many, weights=weights, pooled=pooled, block_size=16, block_topk=5)
    assert_equal(actual, repeated(oracles.hisa_select(scene, q, keys, means, 50, 16, 5, **options)[0]))
    q, (store, block_keys) = small_integers(4, 4, 128, dtype=BF16, device=device), scene.block_store(1, 128, "bf16", 4)
    actual = keysift.qsa_select(repeated(q), store, rows, block_topk=9)
    assert_equal(actual, repeated(oracles.qsa_select(scene, q, block_keys, 4, 9)))


@more_memory
@pytest.mark.parametrize("name", ["llama", "mla-64-fp8"])  # the second has over 2^31 query and output values
def test_attention_for_more_than_65535_rows(device, name):
    scene, rows = many_rows(device, ATTENDERS[name].page_size)
    q, kv, keys, values = ATTENDERS[name].inputs(scene)
    for indices in (choose(scene, 1, 70)[0], None):
        if indices is None:
            actual = keysift.paged_attention(repeated(q), kv, rows, return_lse=True)
        else:
            actual = keysift.sparse_attention(repeated(q), kv, rows, repeated(indices), return_lse=True)
        expected = [torch.cat([x] * 500) for x in oracles.attention(scene, q, keys, values, indices)]
        for first in (0, 32_000, 64_000, 66_000):
            assert_attention_close([x[first : first + 2000] for x in actual], expected, q.dtype)
        del actual


def test_writing_and_merging_more_than_65535_rows(device):
    scene = Scene(device, causal((70_000, 70_000)), SINGLE)
    store, x = scene.empty_store(1, 128, "fp8"), normal(70_000, 1, 128, dtype=BF16, device=device)
    keysift.append(store, x, scene.rows)
    expected = oracles.quantize(x, FP8)
    for written in (store, keysift.quantize(x, FP8)):
        assert_same_bits((written.data, written.scale), expected)
    assert_equal(keysift.pool_keys(x, scene.rows, block_size=1).data, x)
    out, _ = keysift.merge_attention(x[None], torch.zeros(1, 70_000, 1, device=device))
    assert_equal(out, x)


@memory
@pytest.mark.parametrize(("count", "limit"), [(16_384, None), (64, 16 << 20)])
def test_scratch_stays_within_its_bound_over_a_million_keys(device, count, limit):
    scene = Scene(device, causal((count, 1 << 20)), SINGLE)
    q, store, keys, _ = INDEXERS["qwen"].inputs(scene)
    weights = small_integers(count, 4, dtype=F32, device=device)
    options = {} if limit is None else {"max_scratch_bytes": limit}
    torch.cuda.reset_peak_memory_stats()
    indices = keysift.select(q, store, scene.rows, 2048, weights=weights, **options)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= (limit or 512 << 20)
    picked = [0, count // 2, count - 1]
    few = scene.with_spans([scene.spans[t] for t in picked])
    assert_equal(indices[picked], oracles.select(few, q[picked], keys, 2048, weights=weights[picked])[0])
