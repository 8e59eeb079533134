"""The sketch format: `sketch`, `append`, and what takes or refuses one."""

import copy
import io

import pytest
import torch

import keysift
import oracles
from core.cases import large
from poison import assert_same_bits
from scenes import BF16, F16, F32, PACKED, Scene, decode, normal

STEPS = {2: 0.996, 4: 0.335}


def keys_like_a_models(*shape, dtype, device):
    """A few channels are large, and all have a mean."""
    sizes = torch.ones(shape[-1]).index_fill(0, torch.tensor([1, shape[-1] // 2, shape[-1] - 3]), 6.0)
    return (torch.randn(shape) * sizes + 1).to(device, dtype)


@pytest.mark.ragged
@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize(("dim", "dtype"), [(64, F32), (80, BF16), (96, F16), (128, BF16), large(256, BF16), (12, F32)])
def test_each_rotated_value_gets_its_nearest_level(device, bits, dim, dtype):
    keys = keys_like_a_models(3, 7, 2, dim, dtype=dtype, device=device)
    store = keysift.sketch(keys, bits=bits)
    assert (store.data.shape, store.data.dtype, store.bits) == ((3, 7, 2, dim * bits // 8), torch.uint8, bits)

    rotated, scale = keys.cpu().double() @ oracles.rotation(dim), store.scale.cpu().double()
    torch.testing.assert_close(scale, STEPS[bits] * rotated.square().mean(-1, keepdim=True).sqrt(), rtol=2**-10, atol=0)
    wanted = (rotated / scale + (2**bits - 1) / 2).clamp(0, 2**bits - 1)
    assert (oracles.sketch_codes(store.data, bits) - wanted).abs().max() <= 0.5 + 1e-5
    expected = oracles.sketched_keys(store.data, store.scale, bits)
    torch.testing.assert_close(store.dequantize().double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("bits", "error"), [(2, 0.345), (4, 0.108)])
@pytest.mark.parametrize("dim", [64, 80, 96, 128, 256])
def test_large_channels_cost_no_more_than_rounding_normal_values_would(dim, bits, error):
    keys = keys_like_a_models(2000, 1, dim, dtype=F32, device="cpu")
    assert (keysift.sketch(keys, bits=bits).dequantize() - keys).norm() <= error * keys.norm()


@pytest.mark.parametrize("dim", [80, 128])
def test_bytes_depend_on_the_token_alone_and_not_on_the_back_end(device, dim, monkeypatch):
    keys = normal(45, 3, dim, dtype=BF16, device=device)
    keys[0], keys[1], keys[2], keys[3, 0, 5], keys[4, 1, 0] = 0, 1e-9, 1e9, torch.nan, torch.inf
    together, alone = keysift.sketch(keys), keysift.sketch(keys[7:8, 1:2])
    assert_same_bits([together.data[7:8, 1:2], together.scale[7:8, 1:2]], [alone.data, alone.scale])
    assert together.dequantize()[:2].eq(0).all()
    assert together.dequantize()[2].isfinite().all()
    assert together.dequantize()[3, 0].isnan().all()
    monkeypatch.setenv("KEYSIFT_KERNELS", "torch")
    on_cpu = keysift.sketch(keys.cpu())
    oracles.assert_equal([together.data, together.scale], [on_cpu.data, on_cpu.scale])


@pytest.mark.ragged
@pytest.mark.parametrize(("page_size", "layout"), [(16, "nhd"), (5, "hnd"), (PACKED, "odd")])
def test_append_writes_its_slots_and_no_other(device, page_size, layout):
    scene = Scene(device, [*decode(70, 1, 33, 16, 17), (2, 0, 0), (-1, 0, 4)], page_size, absent=0.2)
    store, keys = scene.empty_sketch(3, 96, 2, layout), normal(7, 3, 96, dtype=BF16, device=device)
    expected, sketched = copy.deepcopy(store), keysift.sketch(keys)
    keysift.append(store, keys, scene.rows)
    for row, (sequence, _, end) in enumerate(scene.spans):
        if end and scene.present[sequence, end - 1]:
            address = scene.address(scene.slots[sequence, end - 1])
            expected.data[address], expected.scale[address] = sketched.data[row], sketched.scale[row]
    assert_same_bits([store.data, store.scale], [expected.data, expected.scale])


@pytest.mark.unpoisoned
def test_a_compiled_step_writes_a_sketch_that_shares_its_pages_with_the_scales():
    def step(keys, q):
        keysift.append(store, keys, rows)
        return keysift.mass_select(q, store, rows, 1, return_scores=True)

    pages = torch.zeros(2, 4 * (32 + 2), dtype=torch.uint8)
    store = keysift.Store(pages[:, :128].view(2, 4, 1, 32), pages[:, 128:].view(F16).view(2, 4, 1, 1), bits=4)
    rows, keys = keysift.Rows(torch.tensor([6]), page_table=torch.tensor([[1, 0]])), torch.randn(1, 1, 64)
    indices, scores = torch.compile(step, fullgraph=True, backend="aot_eager")(keys, keys)
    assert (indices.item(), scores.item() > 0.9) == (5, True)
    assert torch.equal(store.dequantize()[0, 1], keysift.sketch(keys, bits=4).dequantize()[0])


def test_it_survives_torch_save():
    store, file = keysift.sketch(torch.randn(5, 2, 64), bits=4), io.BytesIO()
    torch.save(store, file)
    file.seek(0)
    assert torch.equal(torch.load(file).dequantize(), store.dequantize())


def test_only_mass_select_reads_one():
    store, q, rows = keysift.sketch(torch.randn(9, 1, 64)), torch.randn(1, 1, 64), keysift.Rows(torch.tensor([9]))
    keysift.check(rows, store)
    for call in (
        lambda: keysift.KVCache(store),
        lambda: keysift.KVCache(torch.randn(9, 1, 64), store),
        lambda: keysift.paged_attention(q, store, rows),
        lambda: keysift.sparse_attention(q, store, rows, torch.zeros(1, 1, 1, dtype=torch.int32)),
        lambda: keysift.select(q, store, rows, 2),
        lambda: keysift.index_scores(q, store, rows),
        lambda: keysift.pool_keys(store, rows),
    ):
        with pytest.raises(TypeError, match="is a sketch, which only mass_select reads"):
            call()


CODES, SCALE = torch.zeros(9, 1, 16, dtype=torch.uint8), torch.ones(9, 1, 1, dtype=F16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: keysift.sketch(torch.ones(2, 1, 64), bits=3), "bits is 3; it must be 2 or 4"),
        (lambda: keysift.sketch(torch.ones(2, 1, 64), bits=True), "bits is a bool"),
        (lambda: keysift.sketch(torch.ones(2, 1, 66)), "66; it must be a multiple of 4"),
        (lambda: keysift.sketch(torch.ones(2, 1, 1024)), "1024; it must be from 4 to 512"),
        (lambda: keysift.sketch(torch.ones(2, 64)), "keys has shape"),
        (lambda: keysift.Store(CODES, SCALE), "data has dtype uint8"),
        (lambda: keysift.Store(CODES, bits=2), "scale is a NoneType"),
        (lambda: keysift.Store(CODES, SCALE.float(), bits=2), "scale has dtype float32"),
        (lambda: keysift.Store(CODES, SCALE[:1].expand(9, 1, 1), bits=2), "scale is expanded"),
        (lambda: keysift.Store(CODES.float(), SCALE, bits=2), "data has dtype float32"),
        (lambda: keysift.PagedCache(1).add_store("k", 1, 64), "either a dtype"),
        (lambda: keysift.PagedCache(1).add_store("k", 1, 64, F16, bits=2), "either a dtype"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
