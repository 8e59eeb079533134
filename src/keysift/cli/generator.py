"""Inputs made with integer arithmetic alone, so that they are the same on every machine and in every release."""

import torch
from torch import Tensor

_LOW_31_BITS = (1 << 31) - 1
_DRIFT_PERIOD = 33  # an older pick moves once in this many queries, so about 3% of them move at each


def mix(counter: Tensor, stream: int) -> Tensor:
    """31 well-mixed bits for each int64 counter. No product overflows."""
    x = (counter + (counter >> 31) * 0x2545F491 + stream * 0x3C6EF372) & _LOW_31_BITS
    for multiplier in (0x6C8E9CF5, 0x5BD1E995, 0x27D4EB2F):
        x = ((x ^ (x >> 15)) * multiplier) & _LOW_31_BITS
    return x ^ (x >> 16)


def drifting_selection(ends: Tensor, recent: int, older: int) -> Tensor:
    """Ascending int32 `[T, older + recent]` for consecutive queries: a slowly drifting set, then the last tokens.

    The older tokens are cut into `older` spans, with one pick in each, so picks are distinct and sorted.
    """
    span = torch.arange(older + 1, device=ends.device)
    edges = span * (ends[0].long() - recent) // older
    query = torch.arange(len(ends), device=ends.device)[:, None]
    epoch = (query + mix(span[:-1], 1)) // _DRIFT_PERIOD
    picks = edges[:-1] + mix(epoch * older + span[:-1], 2) % edges.diff()
    return torch.cat([picks, ends[:, None] - recent + torch.arange(recent, device=ends.device)], 1).int()
