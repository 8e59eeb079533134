"""A call that uses what an earlier one prepared gives what preparing it afresh gives."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch

import keysift
import oracles
from core.cases import ATTENDERS, INDEXERS, choose
from keysift.runtime import operation, prepared, signature
from keysift.selection import sifting
from poison import assert_same_bits, placed, poison_allocations
from scenes import Scene, causal, decode, normal

pytest_plugins = ["tuned"]


@pytest.fixture
def planned(monkeypatch):
    """Counts the programs that are prepared."""
    poison_allocations(monkeypatch)
    with mock.patch.object(operation, "Prepared", side_effect=operation.Prepared) as counted:
        yield counted


def cumsum(device):
    x = torch.randn(150_000, device=device)
    return lambda: keysift.cumsum(x)


def topk(device):
    scores, lengths = torch.randn(3, 1001, device=device), torch.randint(1001, (3,), device=device)
    return lambda: keysift.topk(scores, 50, lengths=lengths, return_scores=True)


def indexing(function, *arguments, **keywords):
    def build(device):
        scene = Scene(device, decode(700, 700), 64)
        q, store, _, options = INDEXERS["v32"].inputs(scene, exact=False)
        if function is keysift.hisa_select:
            options["pooled"] = keysift.pool_keys(store, scene.rows, block_size=keywords["block_size"])
        return lambda: function(q, store, scene.rows, *arguments, **keywords, **options)

    return build


def scores(device):
    return indexing(keysift.index_scores)(device)


def qsa(device):
    scene = Scene(device, decode(701, 702), 64)
    q, (store, _) = normal(2, 4, 128, dtype=torch.bfloat16, device=device), scene.block_store(1, 128, "bf16", 4)
    return lambda: keysift.qsa_select(q, store, scene.rows, block_topk=9)


def attending(name, spans, width=None):
    def build(device):
        scene = Scene(device, spans, ATTENDERS[name].page_size)
        q, kv, _, _ = ATTENDERS[name].inputs(scene)
        options = {"sink": torch.randn(q.shape[1], device=device), "return_lse": True}
        options["gate"] = normal(*q.shape[:2], (kv.v or kv.k).data.shape[-1], dtype=q.dtype, device=device)
        if width is None:
            return lambda: keysift.paged_attention(q, kv, scene.rows, **options)
        indices, _ = choose(scene, 1, width)
        return lambda: keysift.sparse_attention(q, kv, scene.rows, indices, **options)

    return build


CALLS = {
    "cumsum": cumsum,
    "topk": topk,
    "index_scores": scores,
    "select": indexing(keysift.select, 50, return_scores=True),
    "hisa_select": indexing(keysift.hisa_select, 50, block_size=32, block_topk=4, return_scores=True),
    "qsa_select": qsa,
    "gqa": attending("qwen-int8", decode(300), 200),
    "mla": attending("mla-64-fp8", decode(300), 200),
    "prefill": attending("llama", causal((20, 100))),
}


@pytest.mark.ragged
@pytest.mark.parametrize("name", CALLS)
def test_other_tensors_of_the_same_shapes_are_not_planned_again(tuned_device, planned, name):
    first, second = CALLS[name](tuned_device), CALLS[name](tuned_device)
    expected = second()
    operation.CALLS.clear()
    earlier = first()
    planned.reset_mock()
    assert_same_bits(second(), expected)
    assert_same_bits(first(), earlier)
    assert not planned.called


@pytest.mark.ragged
def test_a_sifted_selection_is_prepared_once_with_its_retries(tuned_device, planned, monkeypatch):
    monkeypatch.setattr(sifting, "_L2_SCORES", 0)
    monkeypatch.setattr(sifting, "_LEAST_MIXED_SCORES", 0)
    monkeypatch.setattr(sifting, "_LEAST_LENGTH", 0)
    monkeypatch.setattr(sifting, "_depth", lambda k: 1)
    for _ in range(2):
        scene = Scene(tuned_device, decode(2000, 30), 64, capacity=32768, max_query_length=128)
        q, store, keys, options = INDEXERS["v32"].inputs(scene)
        with keysift.explain() as calls:
            actual = keysift.select(q, store, scene.rows, 500, return_scores=True, **options)
        assert "topk_list" in calls[0].kernels
        oracles.assert_equal(actual, oracles.select(scene, q, keys, 500, **options))
    assert planned.call_count == 1


@pytest.mark.ragged
@pytest.mark.parametrize("spans", [decode(*range(300, 320)), causal((9, 300), (11, 200))], ids=["decode", "prefill"])
def test_pieces_of_the_rows_are_prepared_once(tuned_device, planned, spans):
    for _ in range(2):
        scene = Scene(tuned_device, spans, 64, capacity=32768)
        q, store, keys, options = INDEXERS["v32"].inputs(scene)
        actual = keysift.select(q, store, scene.rows, 50, return_scores=True, max_scratch_bytes=1 << 20, **options)
        oracles.assert_equal(actual, oracles.select(scene, q, keys, 50, **options))
    assert planned.call_count == 1


@pytest.mark.ragged
def test_a_call_discards_whole_lines_wherever_its_scratch_was_allocated(tuned_device, planned, monkeypatch):
    scene = Scene(tuned_device, decode(*[512] * 8), 64, capacity=512)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    expected, _ = oracles.select(scene, q, keys, 50, **options)
    lines = itertools.cycle((0, 0, 64, 64))
    monkeypatch.setattr(prepared, "takes_raw_memory", lambda program: False)
    monkeypatch.setattr(
        prepared, "empty_strided", lambda device: lambda shape, _, dtype: placed(next(lines), shape, dtype, device)
    )
    for _ in range(2):
        oracles.assert_equal(keysift.select(q, store, scene.rows, 50, **options), expected)
    assert planned.call_count == 1


@pytest.mark.gpu
def test_scratch_without_a_tensor_is_counted_freed_and_captured():
    x = torch.ones(1 << 22, dtype=torch.int32, device="cuda")
    out, expected = torch.empty_like(x), x.cumsum(0)
    keysift.cumsum(x, out=out)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    keysift.cumsum(x, out=out)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() == before
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        keysift.cumsum(x, out=out)
    torch.cuda.empty_cache()
    x.fill_(2)
    graph.replay()
    assert torch.equal(out.long(), 2 * expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("repeats", [1, 2])
def test_the_quick_test_of_layouts_passes_only_equal_ones(mode, repeats):
    x = torch.zeros(2, 2)
    tensors = [x, x + 1, x.T, x[:1], x[:, :1], x[0], x[0, 0], x[None], x[:0], x[:1].expand(2, 2), x.view(torch.int32)]
    tensors += [x.as_strided((1, 2), (0, 1)), x.clone().requires_grad_(), x.to("meta"), x.to(torch.float8_e4m3fn)]
    with mode():
        for first, second in itertools.product(tensors, repeat=2):
            passes = signature.layout_test([first] * repeats)(*[first, second][-repeats:])
            assert passes == (signature.layouts([first]) == signature.layouts([second]))


def test_one_tensor_may_be_two_arguments(device, planned, monkeypatch):
    monkeypatch.setattr(operation, "layouts", read := mock.Mock(wraps=operation.layouts))
    ends = torch.tensor([1, 0], device=device)
    keys, q = torch.arange(4.0, device=device).view(4, 1, 1), torch.ones(2, 1, 1, device=device)
    rows = keysift.Rows(ends, sequences=ends, offsets=torch.tensor([0, 2], device=device))
    for _ in range(2):
        assert keysift.select(q, keys, rows, 1).flatten().tolist() == [0, -1]
    assert planned.call_count == read.call_count == 1


def test_a_store_follows_a_tensor_whose_memory_is_replaced(device):
    keys = torch.arange(4.0, device=device).view(4, 1, 1)
    store, q, rows = (
        keysift.Store(keys),
        torch.ones(1, 1, 1, device=device),
        keysift.Rows(torch.tensor([9], device=device)),
    )
    assert keysift.select(q, store, rows, 1).item() == 3
    keys.data = torch.arange(12.0, device=device).view(12, 1, 1)[::2]
    assert keysift.select(q, store, rows, 1).item() == 5


def test_rows_follow_tensors_that_are_replaced_moved_or_resized(device):
    keys, q = torch.arange(8.0, device=device).view(4, 2, 1, 1), torch.ones(2, 1, 1, device=device)
    rows = keysift.Rows(torch.tensor([9], device=device), page_table=torch.tensor([[0, 1, 2]], device=device))

    def best():
        return keysift.select(q[: len(rows.ends)], keys, rows, 1).flatten().tolist()

    assert best() == [5]
    rows.page_table.resize_(1, 2)
    assert best() == [3]
    rows.page_table.data = torch.tensor([[3, 0]], device=device)
    assert best() == [1]
    rows.starts = torch.tensor([2], device=device)
    assert best() == [3]
    rows.ends, rows.starts = torch.tensor([1, 3], device=device), None
    rows.sequences = torch.zeros_like(rows.ends)
    assert best() == [0, 1]
    rows.ends.resize_(1), rows.sequences.resize_(1)
    assert best() == [0]


def test_out_is_written_and_returned_even_when_it_is_the_input(tuned_device, planned):
    for in_place in (True, False, True, False):
        x = torch.randint(9, (500,), device=tuned_device)
        out, expected = x if in_place else torch.empty_like(x), x.cumsum(0)
        assert keysift.cumsum(x, out=out) is out
        assert torch.equal(out, expected)
    assert planned.call_count == 1


def test_an_argument_that_must_be_copied_is_copied_each_time(tuned_device, planned):
    for _ in range(3):
        scores = torch.randn(2, 200, device=tuned_device)[:, ::2]
        assert torch.equal(keysift.topk(scores, 1), scores.argmax(1, keepdim=True))
    assert planned.call_count == 1


def test_another_alignment_or_switch_is_prepared_afresh(device, planned, monkeypatch):
    buffer = torch.randn(600, device=device)
    for scores in (buffer[:512].view(2, 256), buffer[1:513].view(2, 256)):
        assert torch.equal(keysift.topk(scores, 1), scores.argmax(1, keepdim=True))
    monkeypatch.setenv("KEYSIFT_KERNELS", "portable" if device.type == "cpu" else "torch")
    keysift.topk(scores, 1)
    assert planned.call_count == 3


@pytest.mark.ragged
def test_widths_and_strides_are_bound_by_each_call(device, planned):
    for width, stride, pages in ((300, 300, 80), (401, 404, 101), (333, 1000, 120)):
        scores = torch.randn(3, stride, device=device)[:, :width]
        table = torch.randint(1000, (3, pages), device=device, dtype=torch.int32).repeat(1, 4)[:, :pages]
        best = scores.topk(7).indices.sort().values
        actual = keysift.topk(scores, 7, page_table=table, page_size=4)
        oracles.assert_equal(actual, table.gather(1, best // 4) * 4 + best % 4)
    assert planned.call_count == 1


@pytest.mark.large
@pytest.mark.ragged
def test_max_length_and_the_page_table_are_bound_by_each_call(device, planned):
    scene = Scene(device, decode(512, 512), 64, capacity=1024)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    attending, kv, *cached = ATTENDERS["mla-16-fp8"].inputs(scene)
    indices, _ = choose(scene, 1, 70)
    planned.reset_mock()
    for max_length, pages in ((300, 8), (511, 12), (1000, 8), (257, 16)):
        table = scene.rows.page_table[:, :pages].clone()
        rows = keysift.Rows(scene.rows.ends, page_table=table, max_length=max_length)
        now = scene.with_spans(decode(*[min(max_length, 512)] * 2))
        oracles.assert_equal(
            keysift.select(q, store, rows, 50, **options), oracles.select(now, q, keys, 50, **options)[0]
        )
        scores = keysift.index_scores(q, store, rows, **options)
        assert scores.shape[2] == max_length
        assert scores.isneginf().sum() == 2 * max(max_length - 512, 0)
        actual = keysift.sparse_attention(attending, kv, rows, indices, return_lse=True)
        oracles.assert_attention_close(actual, oracles.attention(now, attending, *cached, indices), attending.dtype)
    assert planned.call_count == 3


@pytest.mark.ragged
def test_a_max_length_of_zero(device):
    scene = Scene(device, decode(70, 70), 64)
    rows = keysift.Rows(scene.rows.ends, page_table=scene.rows.page_table, max_length=0)
    q, store, _, options = INDEXERS["v32"].inputs(scene)
    assert (keysift.select(q, store, rows, 50, **options) == -1).all()
    for name in ("mla-16-fp8", "qwen"):
        q, kv, _, _ = ATTENDERS[name].inputs(scene)
        assert not keysift.paged_attention(q, kv, rows).any()


def test_checks_of_lengths_run_in_every_call():
    q, keys, ends = torch.zeros(1, 1, 8), torch.zeros(100, 1, 8), torch.tensor([5])
    calls = {
        "mask": lambda rows: keysift.paged_attention(q, keys, rows, mask=torch.zeros(8)),
        "out": lambda rows: keysift.index_scores(q, keys, rows, out=torch.zeros(1, 1, 8)),
        "block_topk": lambda rows: keysift.hisa_select(q, keys, rows, 4, block_size=8, block_topk=1),
    }
    for name, call in calls.items():
        call(keysift.Rows(ends, max_length=8))
        with pytest.raises(ValueError, match=name):
            call(keysift.Rows(ends, max_length=9))


def test_what_was_refused_is_still_refused(tuned_device):
    scores = torch.randn(2, 100, device=tuned_device, requires_grad=True)
    with torch.no_grad():
        keysift.topk(scores, 1)
        keysift.cumsum(scores)
        for k in (True, 1.0):
            with pytest.raises(TypeError, match="must be an int"):
                keysift.topk(scores, k)
    with pytest.raises(ValueError, match="requires a gradient"):
        keysift.cumsum(scores)


def test_what_is_kept_is_bounded_and_holds_no_tensor(tuned_device, monkeypatch):
    monkeypatch.setattr(operation, "_MOST_STEPS", 5)
    storages = []
    for rows in range(1, 8):
        scores = torch.randn(rows, 100, device=tuned_device)
        storages += [weakref.ref(x.untyped_storage()) for x in (scores, keysift.topk(scores, 3))]
        assert len(operation.CALLS) <= 3
    del scores
    gc.collect()
    assert not any(storage() is not None for storage in storages)
