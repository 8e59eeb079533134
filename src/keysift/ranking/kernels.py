"""The top-k kernels, in order of preference."""

from keysift.ranking import eager, tuned
from keysift.ranking.job import Ranking
from keysift.runtime.program import Kernel, Program, in_torch


def _portable(program: Program, job: Ranking) -> None:
    from keysift.ranking import portable

    portable.rank(program, job)


RANK: list[Kernel[Ranking]] = [Kernel("cuda", tuned.rank), Kernel("triton", _portable), in_torch(eager.rank)]


def rank(program: Program, job: Ranking) -> None:
    if job.indices.numel() and job.scores.shape[0]:
        program.run(RANK, job)
