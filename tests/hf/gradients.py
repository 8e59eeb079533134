"""Batches to train on, and a model's gradients."""

import itertools

import torch
from tiny_models import prompts

IGNORED = -100


def padded(*lengths):
    """A left-padded batch. No label is predicted from padding."""
    ids, mask = prompts(*lengths)
    labels = ids.masked_fill(mask.cumsum(1) < 2, IGNORED)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def packed(*rows):
    """A batch whose rows hold documents of those lengths, and the documents one by one."""
    documents = [prompts(length)[0] for length in itertools.chain(*rows)]
    ids = torch.cat(documents, 1).view(len(rows), -1)
    positions = torch.cat([torch.arange(x.shape[1]) for x in documents]).view(ids.shape)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}, documents


def gradients_of(model, loss):
    """With zeros for a parameter that has none."""
    model.zero_grad()
    loss.backward()
    learnt = {name: x for name, x in model.named_parameters() if x.requires_grad}
    return {"loss": loss.detach()} | {name: x.grad if x.grad is not None else 0 * x.data for name, x in learnt.items()}


def gradients(model, batch, **options):
    return gradients_of(model, model(**batch, **options).loss)


def gradients_one_by_one(model, documents):
    """What a packed batch of them must give."""
    counts = [x.shape[1] - 1 for x in documents]
    losses = [model(x, labels=x, use_cache=False).loss * n for x, n in zip(documents, counts, strict=True) if n]
    return gradients_of(model, sum(losses) / sum(counts))


def assert_same_gradients(actual, expected):
    """Float32 rounding, for each parameter by its own size. One wrongly selected token moves them by far more."""
    assert actual.keys() == expected.keys()
    floor = 1e-7 * max(x.abs().max() for x in expected.values())  # some are 0 but for rounding, as a key's bias is
    for name, true in expected.items():
        tolerance = 1e-4 * true.abs().max() + floor
        assert (actual[name] - true).abs().max() <= tolerance, f"{name} is off by {(actual[name] - true).abs().max()}"


def checkpointed(model, **options):
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False, **options})
    return model
