"""The task of `mass_select`, and a step on the way."""

from typing import Generic, NamedTuple

from keysift.buffer import Array, Buffer
from keysift.device.packing import Packing
from keysift.rows import BoundRows
from keysift.store import Tokens


class Softmax(NamedTuple):
    scale: float
    softcap: float | None
    sink: Buffer | None


class Weighing(NamedTuple):
    """Writes each token's mass over its row's range: `+inf` if it is kept, and `ABSENT_BITS` if it is not there."""

    q: Buffer  # [T, H, dim]
    keys: Tokens
    rows: BoundRows
    scale: float
    softcap: float | None
    sink: Buffer | None
    keep_first: int
    keep_last: int
    batch_invariant: bool
    out: Buffer  # float32 [T * G, width], contiguous or packed, whose width is a multiple of 256
    ranges: Buffer  # int32 [2, T * G], written: the start and the length of each row of `out`
    # These two are as for `Scoring`. Only the kernels for sketches take them.
    unranked: Buffer | None = None
    packing: Packing | None = None


class Spreading(NamedTuple, Generic[Array]):
    """Repeats each row's clamped range. The results are contiguous int32."""

    rows: BoundRows[Array]
    for_query_heads: Array  # [3, T * H / G]: starts, ends and sequences
    for_key_heads: Array  # [2, T * G]: starts and lengths
