"""Training under `torch.compile`."""

import shutil

import pytest
import torch

import keysift
from poison import assert_same_bits

pytestmark = [pytest.mark.large, pytest.mark.unpoisoned]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(x, sink, offsets):
    """Every differentiable call, on the documents that begin at `offsets`."""
    lengths = offsets[1:] - offsets[:-1]
    rows = keysift.Rows.causal(offsets, lengths, len(x), offsets=offsets[:-1])
    q, k, index_q, index_keys, weights = x[:, :4], x[:, 4:6] * 2, x[:, 6:8], x[:, 8:9], x[:, 9, :2]
    kv = keysift.KVCache(k, k)
    indices = keysift.select(index_q, index_keys, rows, 5, weights=weights)
    out, lse = keysift.sparse_attention(q, kv, rows, indices, sink=sink, gate=q, scale=0.3, return_lse=True)
    sparse = keysift.indexer_loss(index_q, index_keys, q, kv, rows, indices, weights=weights, scale=0.3, lse=lse)
    dense = keysift.indexer_loss(index_q, index_keys, q, kv, rows)
    scores = keysift.index_scores(index_q, index_keys, rows, weights=weights)
    return out, lse, sparse, dense, scores, keysift.paged_attention(q, kv, rows)


def step(function, x, offsets):
    x, sink = x.detach().requires_grad_(), torch.zeros(4, device=x.device, requires_grad=True)
    results = function(x, sink, offsets)
    torch.autograd.backward(results, [each.detach().cos() for each in results])
    return results, (x.grad, sink.grad)


@pytest.mark.xdist_group("inductor")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_step_compiles_once_for_every_packed_shape(device, compiler):
    if compiler == "inductor" and device.type == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    options = {"compile_threads": 1} if compiler == "inductor" else None
    compiled = torch.compile(layer, fullgraph=True, backend=compiler, options=options)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for bounds in ([0, 7, 20, 23], [0, 11, 12, 30, 41]):
            x, offsets = torch.randn(bounds[-1], 10, 16, device=device), torch.tensor(bounds, device=device)
            torch._dynamo.mark_dynamic(offsets, 0)

            def marked(x, *others):
                torch._dynamo.mark_dynamic(x, 0)
                return compiled(x, *others)

            (results, gradients), expected = step(marked, x, offsets), step(layer, x, offsets)
            assert_same_bits(results, expected[0])
            torch.testing.assert_close(gradients, expected[1])  # the calls' shares of them add up in another order
