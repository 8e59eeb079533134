"""What the differentiable operations mean, row by row, for float64 autograd. None of it shares code with keysift.

Keys and values are `[sequences, length, G, dim]`, as in oracles.py.
"""

import torch

from oracles import TOLERANCES, visible


def _positions(scene, indices, groups):
    """For each row and key head that has any, the sequence and the positions that count."""
    seen = visible(scene)[:, 0]
    for t, (b, _, _) in enumerate(scene.spans):
        for g in range(groups):
            position = seen[t].nonzero()[:, 0]
            if indices is not None:
                position = position[torch.isin(position, indices[t, g % indices.shape[1]])]
            if len(position):
                yield t, g, b, position


def attention(scene, q, keys, values, indices=None, *, scale=None, softcap=None, sink=None, gate=None):
    groups = keys.shape[2]
    size, scale = q.shape[1] // groups, q.shape[2] ** -0.5 if scale is None else scale
    out, lse = q.new_zeros(*q.shape[:2], values.shape[3]), q.new_full(q.shape[:2], -torch.inf)
    for t, g, b, position in _positions(scene, indices, groups):
        heads = slice(g * size, (g + 1) * size)
        logits = q[t, heads] @ keys[b, position, g].T * scale
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        lse[t, heads] = logits.logsumexp(1)
        if sink is not None:
            logits = torch.cat([logits, sink[heads, None]], 1)
        mixed = logits.softmax(1)[:, : len(position)] @ values[b, position, g]
        out[t, heads] = mixed if gate is None else mixed * gate[t, heads].sigmoid()
    return out, lse


def _scores(q, keys, weights, relu):
    dots = (q @ keys.T).relu() if relu else q @ keys.T
    return dots.sum(0) if weights is None else weights @ dots


def index_scores(scene, q, keys, weights=None, relu=True):
    groups = keys.shape[2]
    size, scores = q.shape[1] // groups, q.new_full((len(q), groups, scene.max_length), -torch.inf)
    for t, g, b, position in _positions(scene, None, groups):
        heads = slice(g * size, (g + 1) * size)
        own = None if weights is None else weights[t, heads]
        scores[t, g, position] = _scores(q[t, heads], keys[b, position, g], own, relu)
    return scores


def indexer_loss(scene, index_q, index_keys, q, keys, indices=None, *, weights=None, relu=True, scale=None, sink=None):
    loss, scale = index_q.new_zeros(len(q)), q.shape[2] ** -0.5 if scale is None else scale
    for t, _, b, position in _positions(scene, indices, 1):
        own_keys = keys[b, position].double().repeat_interleave(q.shape[1] // keys.shape[2], 1)
        logits = torch.einsum("hd,shd->hs", q[t].double(), own_keys) * scale
        if sink is not None:
            logits = torch.cat([logits, sink[:, None].double()], 1)
        mass = logits.softmax(1)[:, : len(position)].sum(0).detach()
        scores = _scores(index_q[t], index_keys[b, position, 0], None if weights is None else weights[t], relu)
        loss[t] = torch.nn.functional.kl_div(scores.log_softmax(0), mass / mass.sum(), reduction="sum")
    return loss


def tolerance(dtype, device):
    """As for a forward. But a CPU multiplies float32 in full, so there its gradients are held to that."""
    return 2**-15 if dtype == torch.float32 and device.type == "cpu" else TOLERANCES[dtype]


def assert_gradient_close(name, actual, expected, tolerance):
    """Judges each vector alone, so that no bad one hides.

    Its terms may cancel, so the allowance is for its own size and the typical one together.
    """
    assert actual.shape == expected.shape
    error, size = (actual.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    size = size + size[size > 0].mean().nan_to_num(0)
    wrong = ~(error <= tolerance * size)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} vectors of {name}'s gradient are wrong: "
        f"{wrong.nonzero()[:6].tolist()}, with relative errors {(error / size)[wrong][:6].tolist()}"
    )
