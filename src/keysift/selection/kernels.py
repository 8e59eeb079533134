"""The kernels that only the selectors have, in order of preference."""

from keysift.runtime.program import Kernel, Program, in_torch
from keysift.selection import eager, flat, sifting, tuned
from keysift.selection.job import Expansion


def _portable(program: Program, job: Expansion) -> None:
    from keysift.selection import portable

    portable.expand_blocks(program, job)


# Where these decline, either step may still have a tuned kernel.
FLAT = [Kernel("cuda", sifting.select), Kernel("cuda", flat.select)]
EXPAND: list[Kernel[Expansion]] = [
    Kernel("cuda", tuned.expand_blocks),
    Kernel("triton", _portable),
    in_torch(eager.expand_blocks),
]
