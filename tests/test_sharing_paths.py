"""The sparse prefill in which neighbouring rows read their choices together, forced."""

import math

import pytest
import torch

import keysift
import oracles
from core.cases import Attender, choose_blocks
from keysift.attention.prefill import sharing, widening
from keysift.runtime import backend
from keysift.runtime.operation import CALLS
from oracles import assert_attention_close
from poison import Guarded, assert_same_bits, poison_allocations
from scenes import BF16, F16, PACKED, SINGLE, Scene, causal, normal
from tuned import running

pytest_plugins = ["tuned"]

# With the size of a block, and whether each KV head has its own list.
CASES = {
    "minimax": (Attender(32, 2, 128, BF16, "bf16", 128), 128, True),
    "qwen": (Attender(24, 2, 256, BF16, "bf16", 24, "hnd"), 1, False),
    "odd": (Attender(7, 1, 64, F16, "f16", PACKED), 12, False),
}
_FP8 = (Attender(32, 2, 128, BF16, "fp8/tensor", 64), 16, True)
every_case = pytest.mark.parametrize(("case", "size", "by_head"), CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def _only_sharing(tuned_device, monkeypatch):
    poison_allocations(monkeypatch)
    monkeypatch.setattr(widening, "_LEAST_READS", 1)
    CALLS.clear()
    with running("unite", "sparse_attention"):
        yield


@pytest.fixture
def never_left(monkeypatch):
    """Every stretch of one sequence is united, and the decode kernel does not run."""
    monkeypatch.setattr(sharing, "_WORTH", 1000.0)
    monkeypatch.setattr(sharing.gqa, "attend", lambda *arguments: None)
    yield
    CALLS.clear()


def rows_for(device):
    return 1300 if device.type == "cuda" else 80


def assert_right(scene, case, size, blocks, named_tokens, **options):
    q, kv, keys, values = case.inputs(scene, named_tokens)
    q *= 3  # peaks then rise in later tiles too
    out = Guarded(q.shape, q.dtype, scene.device, gap=8)
    actual = keysift.sparse_attention(
        q, kv, scene.rows, blocks, block_size=size, return_lse=True, out=out.tensor, **options
    )
    expected = oracles.attention(scene, q, keys, values, oracles.positions_of(blocks, size), **options)
    assert_attention_close(actual, expected, q.dtype)
    out.assert_intact()


@pytest.mark.ragged
@pytest.mark.parametrize(("case", "size", "by_head"), [*CASES.values(), _FP8], ids=[*CASES, "fp8"])
def test_rows_that_share_much_or_little_or_not_their_sequence(tuned_device, case, size, by_head):
    count = rows_for(tuned_device)
    spans = [*causal((count // 2, count + 500), (1, 30), (count // 2, count // 2 + 3)), (2, 0, 0), (2, 9, 20)]
    spans[5:9] = [(0, 0, 0), (0, 130, 400), (0, 7, 7), (0, 1, 2)]
    spans += [(3, 0, 5000)] * 40
    scene = Scene(tuned_device, spans, case.page_size, absent=0.1, wild=True, max_query_length=count)
    assert_right(scene, case, size, *choose_blocks(scene, case.kv_heads if by_head else 1, max(200 // size, 3), size))


@pytest.mark.parametrize(("form", "page_size"), [("bf16", 16), ("fp8/bare", 128), ("fp8/64", 24), ("int8/64", PACKED)])
def test_rows_that_share_their_blocks_are_not_left_to_the_decode_kernel(tuned_device, monkeypatch, form, page_size):
    case = Attender(32, 2, 128, BF16, form, page_size)
    monkeypatch.setattr(sharing.gqa, "attend", lambda *arguments: None)
    monkeypatch.setattr(sharing, "_MOST_BYTES", 4096 if tuned_device.type == "cuda" else 512)
    count = rows_for(tuned_device)
    scene = Scene(
        tuned_device, causal((count, count + 30)), page_size, absent=0.1 * (page_size < 100), ints=torch.int64
    )
    blocks = torch.arange(-1, (count + 30) // 50 + 2, device=tuned_device).flip(0).repeat(count, 1, 1)
    blocks[::3, 0, -3] = -1
    gate, sink = normal(count, 32, 128, dtype=BF16, device=tuned_device), 5 + torch.randn(32, device=tuned_device)
    assert_right(scene, case, 50, blocks, scene.seen(), softcap=4.0, gate=gate, sink=sink)
    CALLS.clear()


@every_case
def test_stretches_of_a_last_wave_are_split(tuned_device, monkeypatch, case, size, by_head):
    """Among them are some that are left to the decode kernel, and some with fewer tiles than parts."""
    monkeypatch.setattr(sharing, "plan_waves", lambda gpu, n, *_: [(slice(0, n - 2), 3), (slice(n - 2, n), 1)])
    count = rows_for(tuned_device)
    spans = causal((count // 2, count + 600), (count, count))
    scene = Scene(tuned_device, spans, case.page_size, absent=0.05, max_query_length=count)
    blocks, named_tokens = choose_blocks(scene, case.kv_heads if by_head else 1, max(200 // size, 3), size)
    gate = normal(len(scene.spans), case.heads, case.dim, dtype=case.dtype, device=tuned_device)
    with keysift.explain() as calls:
        assert_right(scene, case, size, blocks, named_tokens, gate=gate, sink=torch.randn_like(gate[0, :, 0]))
    assert calls[0].kernels == ["unite", "prefill", "merge", "prefill", "decode"]
    CALLS.clear()


def test_a_result_may_replace_its_queries_where_a_last_wave_would_be_split(tuned_device):
    case, count = Attender(16, 1, 128, BF16, "bf16", SINGLE), 8 * (2 * backend.gpu(tuned_device).multiprocessors + 1)
    scene = Scene(tuned_device, causal((count, 30_000)), SINGLE)
    q, kv, _, _ = case.inputs(scene)
    indices = torch.rand(count, 1, 20_000, device=tuned_device).topk(1024).indices  # which leaves every stretch
    with keysift.explain() as calls:
        expected = keysift.sparse_attention(q, kv, scene.rows, indices)
    assert "merge" in calls[0].kernels
    assert_same_bits(keysift.sparse_attention(q, kv, scene.rows, indices, out=q), expected)


def test_a_last_stretch_of_one_row_is_not_left_either(tuned_device, monkeypatch):
    monkeypatch.setattr(sharing.gqa, "attend", lambda *arguments: None)
    case, count = Attender(32, 2, 128, BF16, "bf16", 16), rows_for(tuned_device) // 8 * 8 + 1
    scene = Scene(tuned_device, causal((count, count + 200)), case.page_size)
    assert_right(scene, case, 50, torch.arange(4, device=tuned_device).repeat(count, 1, 1), scene.seen())
    CALLS.clear()


@every_case
@pytest.mark.parametrize("spoilt", ["k", "v"])
def test_what_is_not_finite_reaches_only_the_rows_that_chose_it(tuned_device, never_left, case, size, by_head, spoilt):
    count = rows_for(tuned_device)
    scene = Scene(tuned_device, causal((count, count + 256)), SINGLE)
    q, kv, keys, values = case.inputs(scene)
    blocks = torch.arange(256 // size, device=tuned_device).repeat(count, 1, 1)
    blocks[:, 0, 0], blocks[11, 0, 0], blocks[40, 0, 0] = -1, 0, 0
    before = keysift.sparse_attention(q, kv, scene.rows, blocks, block_size=size)
    expected, _ = oracles.attention(scene, q, keys, values, oracles.positions_of(blocks, size))
    data = getattr(kv, spoilt).data
    data[0, :, 5], data[0, :, 70 % case.dim] = torch.nan, torch.inf
    after = keysift.sparse_attention(q, kv, scene.rows, blocks, block_size=size)
    clean = blocks[:, 0, 0] < 0
    assert after[~clean].isnan().all()
    assert_attention_close((after[clean], None), (expected[clean], None), q.dtype)
    assert_same_bits(after[60:], before[60:])


@every_case
@pytest.mark.parametrize("rise", [30, 70, 300])
def test_a_logit_far_above_those_of_the_first_tile(tuned_device, never_left, case, size, by_head, rise):
    """In units of log2: a weight holds the first, the second passes a total's limit, and the third overflows."""
    count = rows_for(tuned_device)
    scene = Scene(tuned_device, causal((count, count + 512)), SINGLE)
    q, kv, keys, values = case.inputs(scene)
    q[..., 0], kv.k.data[..., 0], keys[..., 0] = 16, 0, 0
    kv.k.data[300, :, 0] = rise * math.log(2) * case.dim**0.5 / 16
    keys[..., 300, :, 0] = kv.k.data[300, :, 0]
    blocks = torch.arange(384 // size, device=tuned_device).repeat(count, 1, 1)
    blocks[::2, 0, 300 // size] = -1
    sink = torch.full((q.shape[1],), 8.0, device=tuned_device)
    actual = keysift.sparse_attention(q, kv, scene.rows, blocks, block_size=size, sink=sink, return_lse=True)
    expected = oracles.attention(scene, q, keys, values, oracles.positions_of(blocks, size), sink=sink)
    assert_attention_close(actual, expected, q.dtype)


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "by ranks"])
@pytest.mark.parametrize(
    ("heads", "size", "chosen", "page_size"), [(12, 1, 150, 24), (12, 4, 9, PACKED), (6, 12, 10, 16), (2, 1, 40, 64)]
)
def test_tokens_that_only_half_of_a_stretch_chose(tuned_device, never_left, heads, size, chosen, page_size, direct):
    """They make the wings of tiles. With 6 heads a row lies in both halves, and with 2 the halves are not full."""
    case = Attender(heads, 1, 256, BF16, "bf16", page_size)
    count, past = 4 * rows_for(tuned_device) // (3 if heads > 2 else 1), 900 if direct else 20_000 * min(size, 3)
    scene = Scene(tuned_device, causal((count, count + past)), page_size, absent=0.05)
    blocks = torch.rand(count, 1, 900 // size, device=tuned_device).argsort()[..., :chosen]
    assert_right(scene, case, size, blocks, scene.seen())
