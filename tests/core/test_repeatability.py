"""The same bits: on reruns, in graphs, on two streams, and with `batch_invariant` in any company."""

import pytest
import torch

import keysift
import oracles
from core.calls import CALLS
from core.cases import ATTENDERS, INDEXERS, choose, large
from oracles import assert_attention_close, assert_equal
from poison import assert_same_bits, bits
from scenes import BF16, Scene, causal, decode, normal, small_integers


def snapshot(tensors):
    return [x.clone() for x in tensors]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", ["mixed", "long"])
@pytest.mark.parametrize("name", CALLS)
def test_reruns_streams_and_graphs_agree(device, name, batch):
    run, varying = CALLS[name](device, batch)
    full = varying.clone()
    varying.clamp_(max=10 if not varying.is_floating_point() else 0)
    short = snapshot(run())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture also fails on any wait for the GPU
        captured = run()
    graph.replay()
    assert_same_bits(captured, short)

    varying.copy_(full)
    graph.replay()
    results, expected = [snapshot(captured)], snapshot(run())
    results += [snapshot(run()) for _ in range(20)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for stream in streams * 5:
        with torch.cuda.stream(stream):
            results.append(snapshot(run()))
    torch.cuda.synchronize()
    for actual, wanted in zip(zip(*results, strict=True), expected, strict=True):
        assert_equal(torch.stack([(bits(x) != bits(wanted)).sum() for x in actual]), torch.zeros(len(results)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["cumsum", "topk", "select", "hisa_select", "sparse_attention", "sparse_mla", "paged_attention"]
)
def test_two_streams_share_no_scratch(device, name):
    """Graphs start the two calls closer together than Python can, and their inputs differ."""
    calls, streams = [CALLS[name](device, "long").run for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    expected, graphs, results = [snapshot(run()) for run in calls], [torch.cuda.CUDAGraph() for _ in calls], []
    for run, graph, stream in zip(calls, graphs, streams, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            results.append([run() for _ in range(10)])
    for graph, stream in list(zip(graphs, streams, strict=True)) * 5:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for repeats, wanted in zip(results, expected, strict=True):
        assert_same_bits([torch.stack(x) for x in zip(*repeats, strict=True)], [torch.stack([x] * 10) for x in wanted])


@pytest.mark.gpu
def test_a_decode_step_captured_at_length_10_is_right_at_131072(device):
    scene = Scene(device, decode(131_072, 131_072), 64)
    index_q, index_store, index_keys, options = INDEXERS["v32"].inputs(scene)
    q, kv, keys, _ = ATTENDERS["mla-128"].inputs(scene)
    new_index_key, new_key = (
        small_integers(2, 1, 128, dtype=BF16, device=device),
        normal(2, 1, 576, dtype=BF16, device=device),
    )
    query_offsets, lengths = torch.tensor([0, 1, 2], device=device).int(), torch.tensor([10, 10], device=device).int()

    def step():
        rows = keysift.Rows.causal(query_offsets, lengths, 2, page_table=scene.rows.page_table)
        keysift.append(index_store, new_index_key, rows, pow2_scale=True)
        keysift.append(kv.k, new_key[..., :512], rows)
        keysift.append(kv.rope, new_key[..., 512:], rows)
        indices = keysift.select(index_q, index_store, rows, 2048, keep_last=1, **options)
        return indices, keysift.sparse_attention(q, kv, rows, indices, return_lse=True)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        indices, result = step()
    for ends in [(10, 10), (131_072, 70_001), (2049, 1), (131_071, 131_072)]:
        lengths.copy_(torch.tensor(ends))
        graph.replay()
        for b, end in enumerate(ends):
            index_keys[b, end - 1], keys[b, end - 1] = new_index_key[b], new_key[b]
        now = scene.with_spans(decode(*ends))
        assert_equal(indices, oracles.select(now, index_q, index_keys, 2048, keep_last=1, **options)[0])
        assert_attention_close(result, oracles.attention(now, q, keys, keys[..., :512], indices), BF16)


def moved(store, order):
    return store and keysift.Store(store.data[order], None if store.scale is None else store.scale[order])


def assert_batch_invariant(scene, stores, operation):
    """`operation(picked, stores, rows)` computes the rows `picked`. Each is run again alone, on other pages."""
    together = operation(list(range(len(scene.spans))), stores, scene.rows)
    order = torch.randperm(scene.extent[0], device=scene.device)
    stores, table = [moved(store, order) for store in stores], order.argsort()[scene.rows.page_table].int()
    for t in (1, len(scene.spans) - 3, len(scene.spans) - 1):
        b, start, end = scene.spans[t]
        starts, ends = (torch.tensor([value], dtype=torch.int32, device=scene.device) for value in (start, end))
        alone = operation([t], stores, keysift.Rows(ends, starts=starts, page_table=table[b : b + 1], max_length=end))
        assert_same_bits(
            [x[0] for x in alone], [x[t, ..., : y.shape[-1]] for x, y in zip(together, alone, strict=True)]
        )


def crowd(device, page_size):
    if device.type == "cuda":
        return Scene(device, [*causal((200, 3000), (1, 20_000), (1, 70)), (1, 777, 9000)], page_size, capacity=70_000)
    return Scene(device, [*causal((3, 140), (1, 300), (1, 70)), (1, 77, 200)], page_size, capacity=1200)


@pytest.mark.parametrize("name", ["v32", large("qwen"), large("llama")])
def test_scores_and_selections_are_batch_invariant(device, name):
    scene = crowd(device, INDEXERS[name].page_size)
    q, store, _, options = INDEXERS[name].inputs(scene, exact=False)

    def operation(picked, stores, rows):
        weights = None if options["weights"] is None else options["weights"][picked]
        arguments, keywords = (q[picked], *stores, rows), options | {"weights": weights, "batch_invariant": True}
        return (
            keysift.index_scores(*arguments, **keywords),
            *keysift.select(*arguments, 50, return_scores=True, **keywords),
            *keysift.hisa_select(*arguments, 50, block_size=32, block_topk=4, return_scores=True, **keywords),
        )

    assert_batch_invariant(scene, [store], operation)


@pytest.mark.large
def test_qsa_is_batch_invariant(device):
    scene = crowd(device, 64)
    q, (store, _) = normal(len(scene.spans), 4, 128, dtype=BF16, device=device), scene.block_store(1, 128, "bf16", 4)
    assert_batch_invariant(
        scene,
        [store],
        lambda picked, stores, rows: [keysift.qsa_select(q[picked], *stores, rows, block_topk=9, batch_invariant=True)],
    )


@pytest.mark.parametrize("name", [large("llama"), large("qwen-int8"), large("mla-64-fp8"), "mla-1"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_attention_is_batch_invariant(device, name, sparse):
    scene = crowd(device, ATTENDERS[name].page_size)
    q, kv, keys, values = ATTENDERS[name].inputs(scene)
    indices = choose(scene, 1, 2048 if device.type == "cuda" else 150)[0] if sparse else None

    def operation(picked, stores, rows):
        arguments = (q[picked], keysift.KVCache(*stores), rows)
        if sparse:
            return keysift.sparse_attention(*arguments, indices[picked], return_lse=True, batch_invariant=True)
        return keysift.paged_attention(*arguments, return_lse=True, batch_invariant=True)

    stores, expected = [kv.k, kv.v, kv.rope], oracles.attention(scene, q, keys, values, indices)
    assert_attention_close(operation(slice(None), stores, scene.rows), expected, q.dtype)
    assert_batch_invariant(scene, stores, operation)


def unaligned(x):
    return torch.nn.functional.pad(bits(x), (1, 0)).view(x.dtype)[..., 1:]


def spread_out(x):
    return bits(x).repeat_interleave(2, -1).view(x.dtype)[..., ::2]


def head_major(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.large
@pytest.mark.ragged
@pytest.mark.parametrize("layout", [unaligned, spread_out, head_major])
def test_batch_invariant_bits_ignore_the_layout_of_the_queries(device, layout):
    scene = Scene(device, decode(150, 70), 64)
    q, store, _, options = INDEXERS["glm-bf16"].inputs(scene, exact=False)
    plain, other = (
        keysift.select(each, store, scene.rows, 50, return_scores=True, batch_invariant=True, **options)
        for each in (q, layout(q))
    )
    assert_same_bits(other, plain)
    for name in ("qwen", "mla-16-fp8"):
        q, kv, _, _ = ATTENDERS[name].inputs(scene)
        gate = normal(*q.shape[:2], (kv.v or kv.k).data.shape[-1], dtype=q.dtype, device=device)
        out = unaligned(torch.zeros_like(gate))
        keysift.paged_attention(layout(q), kv, scene.rows, gate=layout(gate), batch_invariant=True, out=out)
        assert_same_bits(out, keysift.paged_attention(q, kv, scene.rows, gate=gate, batch_invariant=True))
