"""The attention task that every back end performs, sparse or dense."""

from typing import NamedTuple

from torch import Tensor

from keysift.rows import BoundRows
from keysift.store import Tokens


class Result(NamedTuple):
    """Where a softmax's result goes, and what is applied on the way."""

    out: Tensor  # [T, H, dim of v], written
    lse: Tensor | None = None  # contiguous float32 [T, H], written: natural log, without the sink
    sink: Tensor | None = None  # [H]
    gate: Tensor | None = None  # shaped like `out`

    def cut(self, part: slice) -> "Result":
        lse, gate = (None if x is None else x[part] for x in (self.lse, self.gate))
        return Result(self.out[part], lse, self.sink, gate)


class Attention(NamedTuple):
    """Every tensor but `mask` has unit stride along its last axis."""

    q: Tensor  # [T, H, dim of k + dim of rope]
    k: Tokens
    v: Tokens | None  # None: the values are `k`
    rope: Tokens | None
    rows: BoundRows
    indices: Tensor | None  # [T, 1 or KV heads, width]; None: every visible position
    mask: Tensor | None  # expanded to [T, H, max_length]
    scale: float
    softcap: float | None
    batch_invariant: bool
    result: Result

    @property
    def values(self) -> Tokens:
        return self.k if self.v is None else self.v

    def cut(self, part: slice) -> "Attention":
        indices, mask = (None if x is None else x[part] for x in (self.indices, self.mask))
        rows, result = self.rows.cut(part), self.result.cut(part)
        return self._replace(q=self.q[part], rows=rows, indices=indices, mask=mask, result=result)
