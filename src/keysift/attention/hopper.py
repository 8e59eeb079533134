"""Attention on Hopper: the first kernel that covers a call takes it."""

from keysift.attention import decode
from keysift.attention.job import Attention


def attend(job: Attention) -> bool:
    return decode.attend(job)
