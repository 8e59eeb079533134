"""Each path inside the prefix-sum kernels, forced one at a time. core/test_cumsum.py holds the contract."""

import pytest
import torch

import keysift
from absent_gpu import GPUS
from keysift.runtime.program import Length
from keysift.scan import tuned
from keysift.scan.plan import Plan, plan_scan, tree_nodes
from oracles import assert_equal
from poison import Guarded, assert_same_bits
from tuned import running

pytest_plugins = ["tuned"]

SMALL_TILES = Plan(threads=256, items=4, resident=4, chained=True, lookahead=3)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("rows", "tiles", "dtype"), [(2, 32, torch.int32), (3, 67, torch.int64), (1, 32 * 32 + 33, torch.int32)]
)
def test_sums_cross_every_level_of_the_tree(tuned_device, monkeypatch, rows, tiles, dtype):
    x = torch.randint(torch.iinfo(dtype).max, (rows, tiles * SMALL_TILES.tile - 5), dtype=dtype, device=tuned_device)
    out = Guarded(x.shape, dtype, tuned_device, gap=1)
    monkeypatch.setattr(tuned, "plan_scan", lambda *shape: SMALL_TILES)
    with running("clear", "cumsum"):
        keysift.cumsum(x, out=out.tensor)
    assert_equal(out.tensor, x.cumsum(1, dtype=dtype))
    out.assert_intact()


def test_a_rows_bits_depend_on_neither_its_address_nor_its_neighbours(tuned_device):
    row = torch.randn(20_001, device=tuned_device)
    with running("cumsum", "cumsum"):
        assert_same_bits(keysift.cumsum(row.repeat(4, 1)), keysift.cumsum(row).repeat(4, 1))


def test_the_tree_has_a_node_for_all_but_its_root():
    assert [tree_nodes(tiles, 32) for tiles in (1, 2, 32, 33, 1025)] == [0, 2, 32, 33 + 2, 1025 + 33 + 2]


@pytest.mark.parametrize("element_bytes", [2, 4, 8])
def test_every_plan_holds_whole_vectors_and_has_a_warp_for_each_level(element_bytes):
    for length in ((1 << power) + extra for power in range(36) for extra in (0, 1)):
        plan = plan_scan(GPUS[90], 1, Length(length), element_bytes)
        assert plan.items * element_bytes % 16 == 0
        assert plan.threads <= 1024
        assert plan.cluster <= 16
        assert plan.tile * plan.cluster >= length or plan.threads >= 7 * 32
