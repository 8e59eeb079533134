"""The prefix-sum kernels, in order of preference."""

from keysift.runtime.program import Kernel, Program, in_torch
from keysift.scan import eager, tuned
from keysift.scan.job import Scan


def _portable(program: Program, job: Scan) -> None:
    from keysift.scan import portable

    portable.cumsum(program, job)


CUMSUM: list[Kernel[Scan]] = [Kernel("cuda", tuned.cumsum), Kernel("triton", _portable), in_torch(eager.cumsum)]
