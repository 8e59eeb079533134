"""Patched models on the GPU's kernels, against the same models on the CPU."""

import pytest
import torch
from tiny_models import prompts, tiny_model

from keysift.hf import patch

pytestmark = [pytest.mark.gpu, pytest.mark.unpoisoned]

CASES = {
    "glm": ("glm", {}),
    "qwen4": ("qwen4", {}),
    "qwen2": ("qwen2", {"k": 16}),
    "mistral": ("mistral", {"k": 16, "selector": "hisa", "block_size": 4, "block_topk": 7}),
}


def prefill_and_decode(model, ids, mask):
    ids, mask = ids.to(model.device), mask.to(model.device)
    outputs = [model(ids[:, :60], attention_mask=mask[:, :60])]
    for stop in range(61, ids.shape[1] + 1):
        cache = outputs[0].past_key_values
        outputs.append(model(ids[:, stop - 1 : stop], attention_mask=mask[:, :stop], past_key_values=cache))
    return torch.cat([output.logits for output in outputs], 1)[mask == 1].cpu()


def assert_rows_agree(actual, expected):
    """Tensor cores keep 10 bits of a float32, so now and then a row selects the other of two close tokens."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.isfinite().all()
    assert errors.quantile(0.8) < 2**-6
    assert errors[-20:].median() < 2**-6


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_prefill_and_decode(device, case):
    name, options = CASES[case]
    model, (ids, mask) = patch(tiny_model(name), **options), prompts(70, 41)
    expected = prefill_and_decode(model, ids, mask)
    assert_rows_agree(prefill_and_decode(model.to(device), ids, mask), expected)


def moved(value, device):
    if isinstance(value, tuple):
        return tuple(moved(part, device) for part in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


@torch.no_grad()
def test_each_layer_runs_on_its_own_device(device):
    model, (ids, mask) = patch(tiny_model("glm")), prompts(70, 41)
    expected = prefill_and_decode(model, ids, mask)
    # The layer that shares the first one's indices goes to the last GPU, and the others stay on the CPU.
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    layer = model.model.layers[1].to(last)
    layer.register_forward_pre_hook(lambda module, args: moved(args, last))
    layer.register_forward_hook(lambda module, args, output: moved(output, "cpu"))
    assert_rows_agree(prefill_and_decode(model, ids, mask), expected)
