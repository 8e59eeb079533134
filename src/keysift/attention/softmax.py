"""The macros and the struct that configure softmax.cuh."""

import math
import struct

import torch

from keysift.attention.job import Attention
from keysift.attention.splits import can_write
from keysift.device.layout import is_aligned

_OPERANDS = {torch.bfloat16: "bf16", torch.float16: "f16"}


def build_options(job: Attention) -> dict[str, int | str] | None:
    """None if the wgmma kernels cannot take the queries, the result or the scale."""
    # Maxima are taken before scaling, so the scale must be positive. Both factors must be ordinary float32 numbers.
    ordinary = 1e-15 < job.scale < 1e15 and (job.softcap is None or 1e-15 < job.softcap < 1e15)
    if not (ordinary and job.q.dtype in _OPERANDS and is_aligned(job.q) and can_write(job.result)):
        return None
    return {"OPERAND": _OPERANDS[job.q.dtype], "SOFTCAP": job.softcap is not None, "GATE": job.result.gate is not None}


def scaling_struct(job: Attention) -> int:
    inner, outer = (1.0, job.scale) if job.softcap is None else (job.scale / job.softcap, job.softcap)
    return int.from_bytes(struct.pack("ff", inner, outer / math.log(2)), "little", signed=True)
