"""The attention task that every back end performs, sparse or dense."""

from typing import Generic, NamedTuple

from keysift.buffer import Array
from keysift.rows import BoundRows
from keysift.store import Tokens


class Result(NamedTuple, Generic[Array]):
    """Where a softmax's result goes, and what is applied on the way."""

    out: Array  # [T, H, dim of v], written
    lse: Array | None = None  # contiguous float32 [T, H], written: natural log, without the sink
    sink: Array | None = None  # [H]
    gate: Array | None = None  # shaped like `out`

    def cut(self, part: slice) -> "Result[Array]":
        lse, gate = (None if x is None else x[part] for x in (self.lse, self.gate))
        return Result(self.out[part], lse, self.sink, gate)


class Attention(NamedTuple, Generic[Array]):
    """Every tensor but `mask` has unit stride along its last axis."""

    q: Array  # [T, H, dim of k + dim of rope]
    k: Tokens[Array]
    v: Tokens[Array] | None  # None: the values are `k`
    rope: Tokens[Array] | None
    rows: BoundRows[Array]
    indices: Array | None  # [T, 1 or KV heads, width]; None: every visible position
    mask: Array | None  # expanded to [T, H, max_length]
    scale: float
    softcap: float | None
    batch_invariant: bool
    result: Result[Array]
    allows_fp8: bool = False  # in its products

    @property
    def values(self) -> Tokens[Array]:
        return self.k if self.v is None else self.v

    def cut(self, part: slice) -> "Attention[Array]":
        indices, mask = (None if x is None else x[part] for x in (self.indices, self.mask))
        rows, result = self.rows.cut(part), self.result.cut(part)
        return self._replace(q=self.q[part], rows=rows, indices=indices, mask=mask, result=result)


class Merging(NamedTuple, Generic[Array]):
    outs: Array  # [parts, T, H, dim]
    lses: Array  # [parts, T, H]
    result: Result[Array]
