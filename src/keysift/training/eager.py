"""Gradients and the indexer's loss in plain PyTorch."""

import torch
from torch import Tensor

from keysift.device.lookup import PIECE, visible_ranges
from keysift.sizes import pieces
from keysift.training.job import AttentionGradients, Divergence, HeadSums, ScoreGradients
from keysift.training.tiles import grouped, ungrouped, walk


def attention_gradients(job: AttentionGradients[Tensor]) -> None:
    groups, dim = job.k.heads, job.k.dim
    job.d_q.zero_()
    for part, tiles in walk(job.q, job.k, job.rows, job.indices):
        q, d_mix = grouped(job.q[part], groups), grouped(job.d_mix[part], groups)
        lse, delta = (grouped(x[part], groups)[..., None] for x in (job.lse, job.delta))
        d_q = torch.zeros_like(q)
        for tile in tiles:
            keys = tile.read(job.k, job.rope)
            values = keys[..., :dim] if job.v is None else tile.read(job.v)
            logits, slope = tile.dots(q, keys).mul_(job.scale), job.scale
            if job.softcap is not None:
                bent = torch.tanh(logits / job.softcap)
                logits, slope = bent * job.softcap, (1 - bent * bent) * job.scale  # type: ignore[assignment]
            weights = logits.sub_(lse).exp_().masked_fill_(tile.hidden, 0)
            d_dots = tile.dots(d_mix, values).sub_(delta).mul_(weights).mul_(slope).masked_fill_(tile.hidden, 0)
            d_q += tile.mix(d_dots, keys)
            if job.k_sums is not None or job.rope_sums is not None:
                d_keys = tile.gather(d_dots, q)
                if job.v is None:
                    d_keys[..., :dim] += tile.gather(weights, d_mix)
                tile.add_to(job.k_sums, d_keys[..., :dim])
                tile.add_to(job.rope_sums, d_keys[..., dim:])
            if job.v_sums is not None:
                tile.add_to(job.v_sums, tile.gather(weights, d_mix))
        job.d_q[part] = ungrouped(d_q)


def score_gradients(job: ScoreGradients[Tensor]) -> None:
    groups = job.keys.heads
    for result in (job.d_q, job.d_weights):
        if result is not None:
            result.zero_()
    for part, tiles in walk(job.q, job.keys, job.rows, job.indices):
        q = grouped(job.q[part], groups)
        weights = 1 if job.weights is None else grouped(job.weights[part], groups)[..., None]
        d_q, d_weights = torch.zeros_like(q), torch.zeros_like(q[..., 0])
        for tile in tiles:
            keys, d_scores = tile.read(job.keys), grouped(job.d_scores[part, :, tile.columns], groups)
            if job.factor is not None:
                d_scores = d_scores * job.factor[part, None, None]
            dots = tile.dots(q, keys)
            is_flat = tile.hidden | (dots <= 0) if job.relu else tile.hidden
            d_weights += dots.mul_(d_scores).masked_fill_(is_flat, 0).sum(-1)
            d_dots = dots.copy_(d_scores).mul_(weights).masked_fill_(is_flat, 0)
            d_q += tile.mix(d_dots, keys)
            if job.key_sums is not None:
                tile.add_to(job.key_sums, tile.gather(d_dots, q))
        for result, found in ((job.d_q, d_q), (job.d_weights, d_weights)):
            if result is not None:
                result[part] = ungrouped(found)


def head_sums(job: HeadSums[Tensor]) -> None:
    for part, tiles in walk(job.q, job.k, job.rows, job.indices):
        q, lse, weights = (x if x is None else grouped(x[part], job.k.heads) for x in (job.q, job.lse, job.weights))
        assert q is not None
        for tile in tiles:
            terms = tile.dots(q, tile.read(job.k, job.rope))
            if lse is not None:
                terms.mul_(job.scale).sub_(lse[..., None]).exp_()
            if job.relu:
                terms.relu_()
            if weights is not None:
                terms *= weights[..., None]
            job.out[part, tile.columns] = terms.sum(2).sum(0).masked_fill_(tile.hidden[0, :, 0], -torch.inf)


def divergence(job: Divergence[Tensor]) -> None:
    count, width = job.scores.shape
    ranges = None if job.rows is None else visible_ranges(job.rows)
    for part in pieces(count, PIECE // max(width, 1)):
        stop = width if ranges is None else int(ranges[1][part].max())
        scores, mass = job.scores[part, :stop], job.mass[part, :stop]
        hidden = mass == -torch.inf
        if ranges is not None:
            position = torch.arange(stop, device=scores.device)
            hidden |= (position < ranges[0][part, None]) | (position >= ranges[1][part, None])
        mass = mass.masked_fill(hidden, 0)
        total = mass.sum(1, keepdim=True)  # 0 in an empty row, and if the sinks leave nothing
        target = mass.div_(total.masked_fill(total == 0, 1))
        logs = scores.masked_fill(hidden, -torch.inf).log_softmax(1)
        if job.loss is not None:
            job.loss[part] = (target.log() - logs).mul_(target).masked_fill_(target == 0, 0).sum(1)
        scores.copy_(logs.exp_().sub_(target).masked_fill_(hidden | (total == 0), 0))
