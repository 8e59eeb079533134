"""The sparse prefill in which neighbouring rows read their choices together, forced."""

import pytest
import torch

import keysift
import oracles
from core.cases import Attender, choose_blocks
from keysift.attention.prefill import sharing, widening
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


def test_a_last_stretch_of_one_row_is_not_left_either(tuned_device, monkeypatch):
    monkeypatch.setattr(sharing.gqa, "attend", lambda *arguments: None)
    case, count = Attender(32, 2, 128, BF16, "bf16", 16), rows_for(tuned_device) // 8 * 8 + 1
    scene = Scene(tuned_device, causal((count, count + 200)), case.page_size)
    assert_right(scene, case, 50, torch.arange(4, device=tuned_device).repeat(count, 1, 1), scene.seen())
    CALLS.clear()


@every_case
def test_values_that_are_not_finite_reach_only_the_rows_that_chose_them(tuned_device, case, size, by_head):
    count = rows_for(tuned_device)
    scene = Scene(tuned_device, causal((count, count + 256)), SINGLE)
    q, kv, keys, values = case.inputs(scene)
    blocks = torch.arange(256 // size, device=tuned_device).repeat(count, 1, 1)
    blocks[:, 0, 0], blocks[11, 0, 0], blocks[40, 0, 0] = -1, 0, 0
    before = keysift.sparse_attention(q, kv, scene.rows, blocks, block_size=size)
    kv.v.data[0, :, 5], kv.v.data[0, :, 70 % case.dim] = torch.nan, torch.inf
    after = keysift.sparse_attention(q, kv, scene.rows, blocks, block_size=size)
    clean = blocks[:, 0, 0] < 0
    expected, _ = oracles.attention(scene, q, keys, values, oracles.positions_of(blocks, size))
    assert_attention_close((after[clean], None), (expected[clean], None), q.dtype)
    assert after[~clean][..., 5].isnan().all()
    assert_same_bits(after[60:], before[60:])
