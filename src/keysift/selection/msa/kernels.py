"""The kernels that score blocks by their best tokens, in order of preference."""

from keysift.runtime.program import Kernel, Program, in_torch
from keysift.selection.msa import eager, tuned
from keysift.selection.msa.job import Maxima


def _portable(program: Program, job: Maxima) -> None:
    from keysift.selection.msa import portable

    portable.score(program, job)


MAXIMA: list[Kernel[Maxima]] = [
    Kernel("cuda", tuned.score_decode),
    Kernel("cuda", tuned.score),
    Kernel("triton", _portable),
    in_torch(eager.score),
]
