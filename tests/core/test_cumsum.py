import pytest
import torch
from hypothesis import given, strategies

import keysift
from core.cases import large
from oracles import assert_equal
from poison import Guarded, assert_same_bits
from scenes import BF16, F16, F32, small_integers


def prefix_sums(x, exclusive=False):
    sums = x.to(torch.float64 if x.is_floating_point() else torch.int64).cumsum(-1)
    return (torch.nn.functional.pad(sums, (1, 0))[..., :-1] if exclusive else sums).to(x.dtype)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("dtype", "exclusive"),
    [(F32, False), (F32, True), (F16, True), (BF16, False), (torch.int32, True), (torch.int64, False)],
)
def test_ragged_rows_are_exact(device, dtype, exclusive):
    for shape in [(1,), (5, 33), (2, 4097), (20_011,)]:
        x, out = small_integers(*shape, dtype=dtype, device=device), Guarded(shape, dtype, device, gap=3)
        assert keysift.cumsum(x, exclusive=exclusive, out=out.tensor) is out.tensor
        assert_equal(out.tensor, prefix_sums(x, exclusive))
        out.assert_intact()


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1 << 16,), ((1 << 20) - 1,), ((1 << 22) + 1,), (3, 300_007), (70_000, 5)], ids=str)
def test_long_and_many_rows_in_place(device, shape):
    x = small_integers(*shape, dtype=F32, device=device)
    expected = prefix_sums(x, exclusive=True)
    assert keysift.cumsum(x, exclusive=True, out=x) is x
    assert_equal(x, expected)


def test_any_strides_and_number_of_axes(device):
    x = small_integers(3, 4, 41, dtype=F32, device=device)
    for view in (x, x.transpose(0, 2), x[..., 1::2], x[..., 1:], x[:1].expand(2, 4, 41)):
        assert_equal(keysift.cumsum(view), prefix_sums(view))
    out = torch.empty(4, 3, 41, device=device).transpose(0, 1)
    assert_equal(keysift.cumsum(x, out=out), prefix_sums(x))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0)], ids=str)
def test_nothing_to_add(device, shape):
    assert keysift.cumsum(torch.zeros(shape, device=device)).shape == shape


@pytest.mark.parametrize("exclusive", [False, True])
def test_infinities_stay_infinite_and_spoil_nothing_before_them(device, exclusive):
    x = torch.ones(3, 20_011, device=device)
    x[0, 7], x[1, 16_384], x[2, 9000] = torch.inf, -torch.inf, torch.nan
    assert_equal(keysift.cumsum(x, exclusive=exclusive), prefix_sums(x, exclusive))


def test_half_types_add_up_in_float32(device):
    assert keysift.cumsum(torch.ones(4096, dtype=BF16, device=device))[-1] == 4096


@pytest.mark.parametrize("dtype", [large(torch.int32), torch.int64])  # Triton's interpreter raises on int32 overflow
def test_integers_keep_every_bit_and_wrap_around(device, dtype):
    x = torch.randint(torch.iinfo(dtype).max, (20_011,), dtype=dtype, device=device)
    assert_equal(keysift.cumsum(x, exclusive=dtype == torch.int32), prefix_sums(x, dtype == torch.int32))


@pytest.mark.parametrize("longest", [300, large(70_000)])
@given(data=strategies.data())
def test_any_shape(device, longest, data):
    shape = data.draw(strategies.tuples(strategies.integers(1, 3), strategies.integers(1, longest)))
    x = small_integers(*shape, dtype=F32, device=device)
    assert_equal(keysift.cumsum(x), prefix_sums(x))


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_error_and_repeatability_over_2_to_the_28_floats(device):
    x = torch.randn(1 << 28, device=device)
    sums = keysift.cumsum(x)
    assert x.double().cumsum(0).sub_(sums).abs_().max() < 0.03
    for _ in range(20):
        assert torch.equal(keysift.cumsum(x), sums)
    assert_same_bits(sums[:1], x[:1])


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_a_vector_past_2_to_the_31(device):
    x = torch.ones((1 << 31) + 12_345, dtype=torch.int32, device=device)
    keysift.cumsum(x, exclusive=True, out=x)
    for first in range(0, len(x), 1 << 28):
        part = x[first : first + (1 << 28)]
        assert torch.equal(part, torch.arange(first, first + len(part), device=device).int())
