"""The sum of a group's attention probabilities, by which a model with no indexer selects."""

import pytest
import torch

import keysift
from keysift.selection.mass.summing import sum_probabilities

KV_HEADS, WIDTH = 2, 4500
RANGES = [(0, WIDTH), (2040, 2060), (7, 0), (4097, 5)]  # starts and lengths


@pytest.mark.parametrize(("group", "softcap", "has_sink"), [(4, None, False), (3, 2.0, True)])
def test_each_head_is_normalised_over_its_rows_range(device, backend, group, softcap, has_sink):
    raw = 9 * torch.randn(len(RANGES), group, KV_HEADS, WIDTH)
    raw[0, :, :, 2048:4096] = -torch.inf  # absent pages
    sink = 6 + torch.randn(KV_HEADS, group) if has_sink else None
    for row, (start, length) in enumerate(RANGES):
        raw[row, ..., :start] = raw[row, ..., start + length :] = torch.nan
    starts, lengths = torch.tensor(RANGES, dtype=torch.int32, device=device).repeat_interleave(KV_HEADS, 0).T
    given = None if sink is None else sink.flatten().to(device)
    with keysift.explain() as calls:
        mass = sum_probabilities(raw.flatten(0, 2).to(device), starts, lengths, KV_HEADS, 0.3, softcap, given, 1, 2)
    assert calls[0].backend == ("torch" if backend == "torch" else "triton") or backend == "emulator"

    for row, (start, length) in enumerate(RANGES):
        logits = 0.3 * raw[row, ..., start : start + length].double()
        weights = (logits if softcap is None else softcap * (logits / softcap).tanh()).exp() * logits.isfinite()
        totals = weights.sum(2, keepdim=True) + (0 if sink is None else sink.T.exp()[..., None])
        expected = (weights / totals).sum(0)
        expected[:, :1] = expected[:, -2:] = torch.inf
        found = mass.cpu().view(len(RANGES), KV_HEADS, WIDTH)[row, :, start : start + length]
        torch.testing.assert_close(found, expected.float(), atol=0, rtol=1e-5)


def test_a_rows_bits_do_not_depend_on_the_width_on_a_gpus_kernels(device, backend):
    if backend in ("torch", "emulator"):
        pytest.skip("PyTorch's sums depend on it")
    raw, ranges = torch.randn(4, 9000, device=device), torch.tensor([[0], [2500]], device=device)
    narrow, wide = (sum_probabilities(x, *ranges, 1, 1.0, None, None, 0, 0) for x in (raw[:, :2500], raw))
    assert torch.equal(narrow, wide[:, :2500])
