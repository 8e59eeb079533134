"""Attention on Hopper: the first kernel that covers a call takes it."""

from keysift.attention.gqa import tuned as decode
from keysift.attention.job import Attention
from keysift.attention.mla import tuned as mla
from keysift.attention.prefill import tuned as prefill


def attend(job: Attention) -> bool:
    return prefill.attend(job) or mla.attend(job) or decode.attend(job)
