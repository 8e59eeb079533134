"""The kernels that write to a store, in order of preference."""

from keysift.quant import eager
from keysift.quant.job import Appending, Pooling
from keysift.runtime.program import Kernel, Program, in_torch


def _portable_append(program: Program, job: Appending) -> None:
    from keysift.quant import portable

    portable.append(program, job)


def _portable_pool(program: Program, job: Pooling) -> None:
    from keysift.quant import portable

    portable.pool(program, job)


APPEND: list[Kernel[Appending]] = [Kernel("triton", _portable_append), in_torch(eager.append)]
POOL: list[Kernel[Pooling]] = [Kernel("triton", _portable_pool), in_torch(eager.pool)]
