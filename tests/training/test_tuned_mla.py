"""Training's tuned kernels for MLA: their paths, and their fixed point."""

import pytest
import torch

import keysift
from absent_gpu import is_hopper
from core.cases import Attender
from keysift.training.mla import tuned
from poison import assert_same_bits
from scenes import BF16, F16, PACKED, Scene, causal, normal
from training import problems

CASES = {
    "64 heads, paged": (Attender(64, 1, 512, BF16, "bf16", 16, rope=64), {}),
    "70 heads, packed": (Attender(70, 1, 512, BF16, "bf16", PACKED, rope=64), {"scale": 0.1}),
    "130 heads": (Attender(130, 1, 512, BF16, "bf16", 64, rope=64), {}),
    "5 heads in float16": (Attender(5, 1, 512, F16, "f16", 1, rope=64), {"sink": True, "gate": True}),
}


@pytest.fixture
def device(backend, device):
    if backend not in ("emulator", "auto") or (device.type == "cuda" and not is_hopper(device)):
        pytest.skip("it is about the tuned kernels")
    return device


@pytest.fixture
def calls():
    with keysift.explain() as records, torch.autograd.set_multithreading_enabled(False):
        yield records


@pytest.mark.ragged
@pytest.mark.parametrize(("name", "width"), [*[(name, 470) for name in CASES], ("64 heads, paged", None)])
def test_rows_of_many_tiles_in_several_pieces(device, calls, name, width, monkeypatch):
    monkeypatch.setattr(tuned, "_MOST_ROWS", 2)
    monkeypatch.setattr(tuned, "_TOKENS_IN_L2", 1 << 20 if "packed" in name else 0)
    monkeypatch.setattr(tuned, "_PART_TOKENS", 1)
    monkeypatch.setattr(tuned, "_LEAST_PART_TILES", 3)
    attender, options = CASES[name]
    scene = problems.scene_for(device, attender.page_size, [*causal((2, 700), (1, 3)), (0, 0, 0), (0, 500, 650)])
    problems.attention(scene, attender, width, **options).check(attender.dtype)
    parts = 2 if width else 4
    assert calls[-1].kernels.count("mla_backward") == (3 + 1 if "packed" in name else 3 * (1 + parts))


@pytest.mark.ragged
@pytest.mark.parametrize("width", [470, None], ids=["sparse", "dense"])
@pytest.mark.parametrize("name", [name for name in CASES if name != "130 heads"])
def test_the_teacher_of_the_indexers_loss(device, calls, name, width):
    teacher, options = CASES[name]
    scene = problems.scene_for(device, teacher.page_size, [*causal((1, 700), (1, 3)), (0, 0, 0), (0, 501, 650)])
    indexer = problems.SMALL_INDEXER._replace(dtype=teacher.dtype, form=teacher.form)
    problems.loss(scene, indexer, teacher, width, sink="sink" in options, scale=0.1).check(teacher.dtype)
    assert any("mla_mass" in each.kernels for each in calls)


def test_a_frozen_cache_is_spared_its_sums(device, calls):
    problem = problems.attention(Scene(device, causal((2, 300)), PACKED), problems.TUNED_MLA, 290)
    assert_same_bits(problem.gradients(only=["q"])[1]["q"], problem.gradients()[1]["q"])
    assert ["renew_units" in each.kernels for each in calls if each.name.endswith("_backward")] == [False, True]


def latents_gradient(q, latents, indices, d_out):
    latents = latents.clone().requires_grad_()
    kv = keysift.KVCache(latents[..., :512], rope=latents[..., 512:])
    rows = keysift.Rows(torch.full((len(q),), len(latents), device=q.device))
    return torch.autograd.grad(keysift.sparse_attention(q, kv, rows, indices, batch_invariant=True), latents, d_out)[0]


def inputs(device, count, tokens):
    shapes = ((count, 8, 576), (tokens, 1, 576), (count, 8, 512))
    q, latents, d_out = (normal(*shape, dtype=BF16, device=device) for shape in shapes)
    return q, latents, torch.arange(tokens, device=device).repeat(count, 1, 1), d_out


def test_the_order_of_rows_changes_no_bit(device):
    """On a GPU that order is the scheduler's to choose."""
    (q, latents, indices, d_out), order = inputs(device, 4, 20), [2, 0, 3, 1]
    d_out *= 16.0 ** torch.arange(4, device=device)[:, None, None]
    expected = latents_gradient(q, latents, indices, d_out)
    assert_same_bits(latents_gradient(q[order], latents, indices, d_out[order]), expected)


def test_a_token_loses_nothing_to_a_far_larger_gradient_of_another(device):
    q, latents, indices, d_out = inputs(device, 2, 20)
    indices = indices[0].view(2, 1, 10)
    expected = latents_gradient(q, latents, indices, d_out)
    d_out[1] *= 2.0**80
    assert expected.all(-1).float().mean() > 0.9
    assert_same_bits(latents_gradient(q, latents, indices, d_out)[:10], expected[:10])


@pytest.mark.parametrize("term", [255 / 128, -255 / 128, 1])
def test_sums_that_reach_their_bound_do_not_overflow(device, term):
    q, latents, indices, d_out = inputs(device, 4, 1)
    found = latents_gradient(0 * q, latents, indices, d_out.fill_(term))
    assert (found[..., :512] == 4 * 8 * term).all()


@pytest.mark.parametrize(
    ("attender", "options", "reason"),
    [
        (problems.TUNED_MLA, {"softcap": 5.0}, "softcap is given"),
        (problems.TUNED_MLA._replace(dim=32), {}, "kv.k holds"),
    ],
)
def test_what_it_declines(device, calls, attender, options, reason):
    problems.attention(Scene(device, causal((2, 9)), PACKED), attender, 9, **options).check(BF16)
    assert reason in calls[-1].reason
