"""`keysift.parallel` in real processes, over gloo on loopback. Starting them is slow, so each runs every check."""

import copy
import datetime
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import keysift
import oracles
from core.cases import ATTENDERS, INDEXERS, choose
from hf.ambient import STATES
from keysift import parallel
from oracles import assert_attention_close, assert_equal
from poison import assert_same_bits
from scenes import BF16, PACKED, Scene, decode, mixed_batch, normal

TIMEOUT = datetime.timedelta(seconds=90)


def deal(scene, *stores):
    """This rank's rows and stores: its columns of the table, and only the pages that those name."""
    rows = copy.copy(scene.rows)
    table = rows.page_table[:, dist.get_rank() :: dist.get_world_size()]
    pages = table[table > 0].long()
    rows.page_table = torch.where(table > 0, (table > 0).flatten().cumsum(0).view(table.shape) - 1, -1).int()
    return rows, *[s and keysift.Store(s.data[pages], None if s.scale is None else s.scale[pages]) for s in stores]


def scenes(device, page_size):
    yield Scene(device, mixed_batch(device), page_size, absent=0.1)
    yield Scene(device, decode(page_size, 1), page_size, capacity=page_size)  # only rank 0 holds a page
    yield Scene(device, decode(400, 100), page_size, max_length=203)


def check_selection(device):
    for case in (INDEXERS["v32"], INDEXERS["smollm"]):
        for scene in scenes(device, case.page_size):
            q, store, keys, options = case.inputs(scene)
            rows, mine = deal(scene, store)
            for keep in ({}, {"keep_first": 4, "keep_last": 17}):
                actual = parallel.select(q, mine, rows, 50, return_scores=True, **options, **keep)
                assert_equal(actual, oracles.select(scene, q, keys, 50, **options, **keep))
            q, store, _, options = case.inputs(scene, exact=False)
            rows, mine = deal(scene, store)
            alone = keysift.select(q, store, scene.rows, 50, batch_invariant=True, **options)
            assert_equal(parallel.select(q, mine, rows, 50, batch_invariant=True, **options), alone)


def check_attention(device):
    for case in (ATTENDERS["qwen-int8"], ATTENDERS["mla-16-fp8"]):
        for scene in scenes(device, case.page_size):
            q, kv, keys, values = case.inputs(scene)
            rows, *stores = deal(scene, kv.k, kv.v, kv.rope)
            mine, (indices, _) = keysift.KVCache(*stores), choose(scene, 1, 70)
            gate = normal(len(q), case.heads, case.dim, dtype=case.dtype, device=device)
            options = {"scale": 0.05, "softcap": 1.5, "sink": 3 * torch.randn(case.heads, device=device), "gate": gate}
            sparse = parallel.sparse_attention(q, mine, rows, indices, return_lse=True, **options)
            assert_attention_close(sparse, oracles.attention(scene, q, keys, values, indices, **options), q.dtype)
            dense = parallel.paged_attention(q, mine, rows)
            assert dense.dtype == q.dtype
            assert_attention_close((dense, None), oracles.attention(scene, q, keys, values), q.dtype)


def check_append(device):
    for scene in scenes(device, 64):
        store, x = scene.empty_store(1, 128, "fp8"), normal(len(scene.spans), 1, 128, dtype=BF16, device=device)
        rows, mine = deal(scene, store)
        parallel.append(mine, x, rows)
        keysift.append(store, x, scene.rows)
        _, expected = deal(scene, store)
        assert_same_bits((mine.data, mine.scale), (expected.data, expected.scale))


def check_defaults(device):
    scene = Scene(device, decode(100, 30), 64)
    index_q, store, _, options = INDEXERS["v32"].inputs(scene)
    q, kv, _, _ = ATTENDERS["mla-16-fp8"].inputs(scene)
    rows, keys, latents, rope = deal(scene, store, kv.k, kv.rope)
    x, sink = normal(2, 1, 64, dtype=BF16, device=device), torch.randn(16, device=device)

    def results():
        parallel.append(rope, x, rows)
        indices, scores = parallel.select(index_q, keys, rows, 50, keep_last=3, return_scores=True, **options)
        mine = keysift.KVCache(latents, rope=rope)
        sparse = parallel.sparse_attention(q, mine, rows, indices, sink=sink, return_lse=True)
        return indices, scores, sparse, parallel.paged_attention(q, mine, rows)

    expected = results()
    for state in STATES.values():
        with state():
            actual = results()
        assert_same_bits(actual, expected)


def bytes_sent(scene):
    index_q, store, _, options = INDEXERS["v32"].inputs(scene)
    q, kv, _, _ = ATTENDERS["mla-16-fp8"].inputs(scene)
    rows, keys, latents, rope = deal(scene, store, kv.k, kv.rope)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatter,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    ):
        indices = parallel.select(index_q, keys, rows, 50, **options)
        parallel.sparse_attention(q, keysift.KVCache(latents, rope=rope), rows, indices)
    world_size = dist.get_world_size()
    shares = [call.args[1].nbytes // world_size for call in scatter.call_args_list]
    return (world_size - 1) * sum(shares + [call.args[1].nbytes for call in gather.call_args_list])


def check_traffic(device):
    """It follows the formula in docs/parallel.md, whatever the context."""
    world_size = dist.get_world_size()
    expected = 6 * (12 * 50 + 16 * (8 * 512 + 20)) * (world_size - 1) // world_size
    assert [bytes_sent(Scene(device, decode(*[length] * 6), 64)) for length in (70, 900)] == [expected] * 2


def check_groups_and_arguments(device):
    scene = Scene(device, decode(100, 30), 64)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    last_alone = dist.new_group([dist.get_world_size() - 1])
    if dist.get_rank() == dist.get_world_size() - 1:
        actual = parallel.select(q, store, scene.rows, 50, group=last_alone, **options)
        assert_equal(actual, oracles.select(scene, q, keys, 50, **options)[0])
    else:
        with pytest.raises(ValueError, match="group does not hold this process"):
            parallel.select(q, store, scene.rows, 50, group=last_alone)
    with pytest.raises(ValueError, match="keep_last"):
        parallel.select(q, store, scene.rows, 50, keep_first=30, keep_last=30)
    packed = Scene(device, decode(100, 30), PACKED)
    with pytest.raises(ValueError, match="keys is packed"):
        parallel.select(q, packed.empty_store(1, 128, "fp8"), packed.rows, 50)
    one_huge_page = torch.zeros(128, dtype=BF16, device=device).expand(1, 1 << 30, 1, 128)
    bounded = keysift.Rows(scene.rows.ends, page_table=scene.rows.page_table, max_length=100)
    with pytest.raises(ValueError, match="page size of keys x the ranks"):
        parallel.select(q, one_huge_page, bounded, 50)
    no_rows = keysift.Rows(scene.rows.ends[:0], page_table=scene.rows.page_table[:0])
    assert parallel.select(q[:0], store, no_rows, 50).shape == (0, 1, 50)
    assert parallel.paged_attention(q[:0].bfloat16(), keysift.KVCache(store), no_rows).shape == (0, 64, 128)


def check_death(device):
    scene = Scene(device, decode(300), 64)
    q, store, _, options = INDEXERS["v32"].inputs(scene)
    rows, mine = deal(scene, store)
    parallel.select(q, mine, rows, 50, **options)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        parallel.select(q, mine, rows, 50, **options)


def run_rank(rank, world_size, folder, device):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, world_size, rank)
    for check in (
        check_selection,
        check_attention,
        check_append,
        check_defaults,
        check_traffic,
        check_groups_and_arguments,
        check_death,
    ):
        check(device)
    (folder / f"survivor {rank}").touch()
    os._exit(0)  # gloo's threads can abort the interpreter's shutdown once a peer has died


@pytest.mark.parametrize(
    ("world_size", "where"), [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)]
)
def test_ranks_agree_with_one_and_outlive_a_death(world_size, where, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(run_rank, (world_size, tmp_path, torch.device(where)), world_size)
    assert len(list(tmp_path.glob("survivor *"))) == world_size - 1
