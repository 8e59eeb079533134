"""How a scoring job hands its scores over to a ranking."""

import torch
from torch import Tensor

from keysift.device.backend import L2_BYTES
from keysift.ranking.job import Ranking
from keysift.recording import new_tensor
from keysift.scoring.job import Scoring


def with_ranges(job: Scoring) -> Scoring:
    count, groups, _ = job.out.shape
    return job._replace(ranges=new_tensor((3, count * groups), torch.int32, job.out.device))


def ranking_of(job: Scoring, indices: Tensor, values: Tensor | None) -> Ranking:
    assert job.ranges is not None
    starts, lengths, numbers = job.ranges.unbind()
    discardable = job.out.nbytes <= L2_BYTES
    ranking = Ranking(
        job.out.flatten(0, 1), indices, values, lengths, starts, numbers, skip_absent=True, discardable=discardable
    )
    if job.blocks is None:
        return ranking
    # The list of blocks is a page table from columns to positions.
    table = job.blocks.flatten(0, 1)[:, job.first_column // job.block_size :]
    return ranking._replace(offsets=None, page_table=table, page_size=job.block_size)
