"""`index_scores`."""

import torch
from torch import Tensor

from keysift.arguments import FLOATS, FP8, expect_int, expect_optional, expect_tensor, output
from keysift.device.layout import ceil_div, dense_last_axis
from keysift.device.operator import operator
from keysift.device.replay import replayed
from keysift.recording import new_tensor
from keysift.rows import BoundRows, Rows, bind, max_length_of
from keysift.scoring.job import Query, Scoring, score
from keysift.store import Store, Tokens, tokens_of

MAX_INDEX_DIM = 512
MAX_HEADS_PER_KEY = 128


def expect_query(q: Tensor, weights: Tensor | None, name: str, keys: Tokens, rows: BoundRows) -> None:
    """Checks the queries of any operation that scores them against the argument `name`."""
    expect_tensor("q", q, (*FLOATS, FP8), (rows.size, "heads", keys.dim), keys.data.device)
    expect_int("the dim of q", keys.dim, 1, MAX_INDEX_DIM)
    if q.shape[1] % keys.heads:
        raise ValueError(f"q has {q.shape[1]} heads; that must be a multiple of the {keys.heads} heads of {name}")
    expect_int(f"the heads of q for each head of {name}", q.shape[1] // keys.heads, 1, MAX_HEADS_PER_KEY)
    expect_optional("weights", weights, FLOATS, q.shape[:2], q.device)


def make_query(
    q: Tensor, weights: Tensor | None, rows: BoundRows, relu: bool, batch_invariant: bool, *keep: int
) -> Query:
    return Query(dense_last_axis(q), dense_last_axis(weights), rows.contiguous(), relu, batch_invariant, *keep)


@operator("out")
def _index_scores(
    q: Tensor,
    keys: Tokens,
    rows: BoundRows,
    weights: Tensor | None,
    relu: bool,
    fill: bool,
    batch_invariant: bool,
    out: Tensor,
) -> None:
    score(Scoring(make_query(q, weights, rows, relu, batch_invariant), keys, out, fill=fill))


@replayed
def index_scores(
    q: Tensor,
    keys: Store | Tensor,
    rows: Rows,
    *,
    weights: Tensor | None = None,
    relu: bool = True,
    fill: bool = True,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Float32 `[T, G, max_length]`: for each key head, the sum over its query heads of `weight * relu(q . key)`.

    Positions that a row does not see score `-inf`. The result's row stride may be padded.

    Args:
        q: `[T, H, dim]`; float32, float16, bfloat16, or float8_e4m3fn with its scale folded into the weights.
        keys: a store of `G` heads. Query head `h` belongs to key head `h // (H / G)`.
        weights: `[T, H]`, by default 1. They may be negative.
        relu: with `False`, leave the ReLU out.
        fill: with `False`, leave positions outside a row's range unspecified, which saves writing them.
        batch_invariant: make a row's bits independent of the other rows, of `max_length` and of where pages lie.
    """
    tokens = tokens_of("keys", keys)
    bound = bind(rows, "keys", tokens)
    expect_query(q, weights, "keys", tokens, bound)
    width = max_length_of(rows, bound)
    if out is None:
        padded = (bound.size, tokens.heads, ceil_div(width, 16) * 16)  # so that every row is aligned
        out = new_tensor(padded, torch.float32, q.device)[..., :width]
    else:
        output(out, (torch.float32,), (bound.size, tokens.heads, width), q.device)
    _index_scores(q, tokens, bound, weights, bool(relu), bool(fill), bool(batch_invariant), out)
    return out
