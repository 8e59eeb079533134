"""The tasks that every back end performs for training.

A row's *columns* are the entries of its `indices` or, with none, its positions. Every tensor but `d_scores` has unit
stride along its last axis. A store's `sums` are contiguous float32, shaped like its data, and are added to.
"""

from typing import Generic, NamedTuple

from keysift.buffer import Array
from keysift.rows import BoundRows
from keysift.store import Tokens


class AttentionGradients(NamedTuple, Generic[Array]):
    """For a softmax with no sink and no gate: `d_logit = probability * (d_mix . value - delta)`."""

    q: Array  # [T, H, dim of k + dim of rope]
    k: Tokens[Array]
    v: Tokens[Array] | None  # None: the values are `k`
    rope: Tokens[Array] | None
    rows: BoundRows[Array]
    indices: Array | None  # [T, 1 or KV heads, width]
    scale: float
    softcap: float | None
    lse: Array  # contiguous float32 [T, H]
    d_mix: Array  # [T, H, dim of v]: the gradient of the softmax's mix of values
    delta: Array  # contiguous float32 [T, H]
    d_q: Array  # contiguous, written
    k_sums: Array | None
    v_sums: Array | None
    rope_sums: Array | None


class ScoreGradients(NamedTuple, Generic[Array]):
    q: Array  # [T, H, dim]
    keys: Tokens[Array]
    rows: BoundRows[Array]
    indices: Array | None  # [T, 1, width]
    weights: Array | None  # [T, H]
    relu: bool
    d_scores: Array  # float32 [T, G, columns]; a column that its row does not see may hold anything
    factor: Array | None  # float32 [T], which multiplies `d_scores`
    d_q: Array | None  # contiguous, written
    d_weights: Array | None  # contiguous, written
    key_sums: Array | None


class HeadSums(NamedTuple, Generic[Array]):
    """For each column, the sum over all heads of `weight * f(q . key)`: an index score, or the attention that it gets.

    A column that is not there gets `-inf`. Without `indices`, those outside the row's range are left unspecified.
    """

    q: Array  # [T, H, dim of k + dim of rope]
    k: Tokens[Array]
    rope: Tokens[Array] | None
    rows: BoundRows[Array]
    indices: Array | None  # [T, 1, width]
    out: Array  # float32 [T, columns]
    weights: Array | None = None  # [T, H]
    relu: bool = False
    scale: float = 1.0
    lse: Array | None = None  # contiguous float32 [T, H]; with it, `f(x)` is `exp(scale * x - lse)`


class Divergence(NamedTuple, Generic[Array]):
    """`KL(mass / its sum || softmax(scores))` for each row, from two results of `HeadSums`."""

    scores: Array  # float32 [T, columns]; overwritten with the loss's gradient in them
    mass: Array  # with the same strides
    rows: BoundRows[Array] | None  # None: every column is specified
    loss: Array | None  # float32 [T], written


class IndexerLoss(NamedTuple, Generic[Array]):
    """The two sides of `indexer_loss`, which share their rows and indices."""

    index_q: Array
    index_keys: Tokens[Array]
    weights: Array | None
    relu: bool
    q: Array
    k: Tokens[Array]
    rope: Tokens[Array] | None
    scale: float
    sink: Array | None
    lse: Array  # float32 [T, H], without the sink
    rows: BoundRows[Array]
    indices: Array | None


def cut(x: Array | None, part: slice) -> Array | None:
    return None if x is None else x[part]
