"""The macros and the struct that configure softmax.cuh."""

import math
import struct
from dataclasses import dataclass

import torch

from keysift.attention.job import Attention
from keysift.device.struct_args import element_bytes
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import require

OPERANDS = {torch.bfloat16: "bf16", torch.float16: "f16"}


@dataclass(frozen=True)
class SoftmaxConfig(Config):
    operand: str
    softcap: bool
    gate_bytes: int = 0

    @classmethod
    def of(cls, job: Attention) -> "SoftmaxConfig":
        """It declines a job whose queries or scale the wgmma kernels cannot take."""
        require(job.q.dtype in OPERANDS, "q is float32, and the tuned kernel needs 16 bits")
        # Maxima are taken before scaling, so the scale must be positive. Both must be ordinary float32 numbers.
        for name, value in (("scale", job.scale), ("softcap", job.softcap)):
            require(value is None or 1e-15 < value < 1e15, f"{name} is {value}, and not between 1e-15 and 1e15")
        return cls(OPERANDS[job.q.dtype], job.softcap is not None, element_bytes(job.result.gate))


def scaling_struct(job: Attention) -> int:
    inner, outer = (1.0, job.scale) if job.softcap is None else (job.scale / job.softcap, job.softcap)
    return int.from_bytes(struct.pack("ff", inner, outer / math.log(2)), "little", signed=True)
