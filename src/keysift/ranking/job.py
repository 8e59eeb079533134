"""The one ranking task that every back end performs, for `topk` and for the selections built on it."""

from typing import Generic, NamedTuple

from keysift.buffer import Array
from keysift.device.packing import Packing
from keysift.rows import BoundRows

# A float32 NaN that no arithmetic yields (as int32 bits). It marks a column that is no candidate at all.
ABSENT_BITS = -1


class Ranking(NamedTuple, Generic[Array]):
    """`topk`'s arguments. Every tensor has unit stride along its last axis; index tensors are int32 or int64."""

    scores: Array  # [R, N]. If N is late, it is the program's length.
    indices: Array  # int32 [R, k], written
    values: Array | None = None  # float32 [R, k], written
    lengths: Array | None = None
    starts: Array | None = None
    offsets: Array | None = None
    page_table: Array | None = None
    page_size: int = 1
    sequences: Array | None = None
    out_rows: Array | None = None  # with it, `indices` has any number of rows, and there are no `values`
    # With float32 scores: columns that hold ABSENT_BITS are never selected, even if that leaves the result short.
    skip_absent: bool = False
    # The scores lie in L2, in rows of whole lines, and nothing reads them afterwards. They may be left undefined.
    discardable: bool = False
    scratch_bytes: int = 1 << 40  # the most that the CUDA kernels may take, which is only for speed
    # Rows with no `starts`, whose lengths are `lengths`. The kernel ahead writes none of their tensors, and lets the
    # next start only once all earlier ones have ended. So the CUDA kernels may read them while it runs.
    known_rows: BoundRows[Array] | None = None
    # Only the CUDA kernels take these two. With the first, rows of 1 to k candidates have been written already.
    leaves_short: bool = False
    packing: Packing | None = None
