"""Attention on Hopper: the first kernel that covers a call takes it."""

from keysift.attention import decode, mla, prefill
from keysift.attention.job import Attention


def attend(job: Attention) -> bool:
    return prefill.attend(job) or mla.attend(job) or decode.attend(job)
