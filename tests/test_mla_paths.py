"""Each of the Hopper MLA kernels, forced one at a time. core/test_sparse_attention.py holds the contract."""

import itertools
from typing import NamedTuple

import pytest
import torch

import keysift
import oracles
from core.cases import Attender, choose
from keysift.attention.mla import tuned as mla
from keysift.attention.mla.tuned import Plan
from keysift.runtime.operation import CALLS
from oracles import assert_attention_close
from poison import Guarded, assert_same_bits, poison_allocations
from scenes import BF16, F16, PACKED, Scene, decode, normal
from tuned import running

pytest_plugins = ["tuned"]


class Path(NamedTuple):
    block: int
    case: Attender


def path(block, heads, form, page_size, layout="joined", dtype=BF16):
    return Path(block, Attender(heads, 1, 512, dtype, form, page_size, layout, rope=64))


WIDE, WIDE_FP8 = path(64, 70, "bf16", 64), path(64, 64, "fp8/128", 3)
NARROW, NARROW_FP8 = path(8, 5, "bf16", PACKED, "nhd"), path(16, 20, "fp8/128", 64)
EMULATED = {"wide": WIDE, "wide-fp8": WIDE_FP8, "8": NARROW, "16-fp8": NARROW_FP8}
ON_GPU = {**EMULATED, "wide-f16": path(64, 128, "f16", 1, "nhd", F16), "32": path(32, 40, "bf16", 48)}
every_path = pytest.mark.parametrize(
    ("tuned_device", "path"),
    [pytest.param("emulator", path, id=f"emulator-{name}") for name, path in EMULATED.items()]
    + [pytest.param("auto", path, id=f"auto-{name}", marks=pytest.mark.gpu) for name, path in ON_GPU.items()],
    indirect=["tuned_device"],
)


@pytest.fixture
def force(tuned_device, monkeypatch):
    """Gives the MLA kernels a plan, and asserts that they ran."""
    poison_allocations(monkeypatch)

    def use(*forced):
        monkeypatch.setattr(mla, "plan", lambda *shape: Plan(*forced))
        CALLS.clear()

    with running("mla", "sparse_attention", "paged_attention"):
        yield use


def assert_right(scene, inputs, indices=None, out_dtype=None, **options):
    q, kv, keys, values = inputs
    out = Guarded((*q.shape[:2], 512), out_dtype or q.dtype, scene.device, gap=8)
    attend = keysift.paged_attention if indices is None else keysift.sparse_attention
    arguments = (q, kv, scene.rows) if indices is None else (q, kv, scene.rows, indices)
    actual = attend(*arguments, return_lse=True, out=out.tensor, **options)
    assert_attention_close(actual, oracles.attention(scene, q, keys, values, indices, **options), q.dtype)
    out.assert_intact()


@pytest.mark.ragged
@pytest.mark.parametrize("parts", [1, 3, 4])
@every_path
def test_ragged_rows_with_invalid_indices(tuned_device, force, path, parts):
    force(path.block, parts, 2 if (path.block, parts) == (64, 4) else 1)
    spans = [(0, 0, 700), (1, 3, 90), (0, 0, 0), (1000, 0, 9), (0, 650, 651)]
    scene = Scene(tuned_device, spans, path.case.page_size, absent=0.15, wild=True)
    indices, named_tokens = choose(scene, 1, 461)
    indices[1, 0, 130:] = -1
    assert_right(scene, path.case.inputs(scene, named_tokens), indices)


@pytest.mark.ragged
@every_path
def test_dense_rows_are_split_by_their_own_lengths(tuned_device, force, path):
    force(path.block, 2)
    scene = Scene(tuned_device, [(0, 5, 330), (1, 0, 1), (0, 9, 9)], path.case.page_size, ints=torch.int64)
    assert_right(scene, path.case.inputs(scene))


@every_path
def test_peaks_that_rise_late_and_in_some_heads_only(tuned_device, force, path):
    force(path.block, 1)
    scene = Scene(tuned_device, decode(300), path.case.page_size)
    q, kv, keys, values = path.case.inputs(scene)
    for head, (position, size) in enumerate([(299, 0.6), (130, 0.15), (70, 0.3), (0, 0.6)]):
        q[0, head] = size * keys[0, position, 0]
    assert_right(scene, (q, kv, keys, values), torch.arange(300, device=tuned_device)[None, None])


@pytest.mark.ragged
@pytest.mark.parametrize("path", [WIDE, NARROW_FP8], ids=["wide", "narrow"])
def test_softcap_sink_and_gate(tuned_device, force, path):
    scene = Scene(tuned_device, decode(100, 0), path.case.page_size)
    indices, named_tokens = choose(scene, 1, 90)
    gate = normal(2, path.case.heads, 512, dtype=F16, device=tuned_device)
    gate[1] = torch.nan
    options = {"softcap": 1.5, "sink": 3 + torch.randn(path.case.heads, device=tuned_device)}
    q, kv, keys, values = path.case.inputs(scene, named_tokens)
    expected = oracles.attention(scene, q, keys, values, indices, gate=gate.nan_to_num(), **options)
    for parts, dtype in itertools.product((1, 2), (q.dtype, torch.float32)):
        force(path.block, parts)
        out = torch.empty(gate.shape, dtype=dtype, device=tuned_device)
        actual = keysift.sparse_attention(q, kv, scene.rows, indices, gate=gate, out=out, return_lse=True, **options)
        assert_attention_close(actual, expected, q.dtype)


@pytest.mark.usefixtures("force")
@pytest.mark.parametrize("case", [WIDE_FP8.case, NARROW.case], ids=["wide", "narrow"])
def test_a_batch_invariant_row_ignores_its_neighbours_and_its_padding(tuned_device, case):
    scene = Scene(tuned_device, [(0, 0, 400)] * 3, case.page_size)
    indices, named_tokens = choose(scene, 1, 200)
    q, kv, _, _ = case.inputs(scene, named_tokens)
    together = keysift.sparse_attention(q, kv, scene.rows, indices, batch_invariant=True)
    rows = keysift.Rows(scene.rows.ends[:1], page_table=scene.rows.page_table, offsets=scene.rows.offsets)
    padded = torch.nn.functional.pad(indices[2:], (0, 999), value=-1)
    assert_same_bits(keysift.sparse_attention(q[2:], kv, rows, padded, batch_invariant=True), together[2:])
