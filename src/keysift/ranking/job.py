"""The one ranking task that every back end performs, for `topk` and for the selections built on it."""

from typing import NamedTuple

from torch import Tensor

from keysift.device.backend import attempt, dispatch

# A float32 NaN that no arithmetic yields (as int32 bits). It marks a column that is no candidate at all.
ABSENT_BITS = -1


class Ranking(NamedTuple):
    """`topk`'s arguments. Every tensor has unit stride along its last axis; index tensors are int32 or int64."""

    scores: Tensor  # [R, N]
    indices: Tensor  # int32 [R, k], written
    values: Tensor | None = None  # float32 [R, k], written
    lengths: Tensor | None = None
    starts: Tensor | None = None
    offsets: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int = 1
    sequences: Tensor | None = None
    out_rows: Tensor | None = None  # with it, `indices` has any number of rows, and there are no `values`
    # With float32 scores: columns that hold ABSENT_BITS are never selected, even if that leaves the result short.
    skip_absent: bool = False
    # The scores lie in L2, in rows of whole lines, and nothing reads them afterwards. They may be left undefined.
    discardable: bool = False


def discards(job: Ranking) -> bool:
    """Whether `rank` will drop the scores from L2, so that they are never written back."""
    return attempt("ranking", "discards", job.scores.device, job)


def rank(job: Ranking) -> None:
    if job.indices.numel() and job.scores.shape[0]:
        dispatch("ranking", "rank", job.scores.device, job)
