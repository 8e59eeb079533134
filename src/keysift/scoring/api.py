"""`index_scores`."""

from typing import Any

import torch
from torch import Tensor

from keysift.arguments import FLOATS, FP8, expect_int, expect_optional, expect_tensor, output
from keysift.buffer import VECTOR_BYTES, Buffer, late
from keysift.rows import BoundRows, Rows, bind, max_length_of
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.scoring.job import Query, Scoring
from keysift.scoring.kernels import FILL_OUTSIDE, SCORE
from keysift.sizes import ceil_div, round_length
from keysift.store import Store, Tokens

MAX_INDEX_DIM = 512
MAX_HEADS_PER_KEY = 128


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

    Positions that a row does not see score `-inf`. The result's row stride may be padded. It has gradients for `q`,
    `weights` and plain `keys`.

    Args:
        q: `[T, H, dim]`; float32, float16, bfloat16, or float8_e4m3fn with its scale folded into the weights.
        keys: a store of `G` heads. Query head `h` belongs to key head `h // (H / G)`.
        weights: `[T, H]`, by default 1. They may be negative.
        relu: with `False`, leave the ReLU out.
        fill: with `False`, leave positions outside a row's range unspecified, which saves writing them.
        batch_invariant: make a row's bits independent of the other rows, of `max_length` and of where pages lie.
    """
    (scores,) = INDEX_SCORES(q, keys, rows, weights, bool(relu), bool(fill), bool(batch_invariant), out)
    return scores if out is None else out


def check_query(
    q: Buffer, weights: Buffer | None, name: str, keys: Tokens, rows: Rows, block_size: int = 1, q_name: str = "q"
) -> BoundRows:
    """For any operation that scores `q` against the argument `name`, which has an entry for each block."""
    bound = bind(rows, name, keys, tokens_per_entry=block_size)
    expect_tensor(q_name, q, (*FLOATS, FP8), (bound.size, "heads", keys.dim), keys.data.device)
    expect_int(f"the dim of {q_name}", keys.dim, 1, MAX_INDEX_DIM)
    if q.shape[1] % keys.heads:
        raise ValueError(
            f"{q_name} has {q.shape[1]} heads; that must be a multiple of the {keys.heads} heads of {name}"
        )
    expect_int(f"the heads of {q_name} for each head of {name}", q.shape[1] // keys.heads, 1, MAX_HEADS_PER_KEY)
    expect_optional("weights", weights, FLOATS, q.shape[:2], q.device)
    return bound


def _new_scores(count: int, groups: int, width: Any, device: torch.device) -> Buffer:
    def padded(width: int, rows: int) -> int:
        return ceil_div(width, 16) * 16 * rows  # so that every row is aligned

    strides = (late(padded, width, groups), late(padded, width, 1), 1)
    return Buffer(torch.float32, device, (count, groups, width), strides, VECTOR_BYTES)


def _check(
    q: Buffer,
    keys: Tokens,
    rows: Rows,
    weights: Buffer | None,
    relu: bool,
    fill: bool,
    batch_invariant: bool,
    out: Buffer | None,
) -> Checked[tuple[Scoring, bool]]:
    bound = check_query(q, weights, "keys", keys, rows)
    width = max_length_of(rows, bound)
    fits = out is not None and late(
        lambda n: output(out, (torch.float32,), (bound.size, keys.heads, n), q.device), width
    )
    scores = out if isinstance(out, Buffer) else _new_scores(bound.size, keys.heads, width, q.device)
    job = Scoring(Query(q, weights, bound, relu, batch_invariant), keys, scores, 0)
    return Checked((job, fill), (scores,), bound.limit, fits)


def _prepare(program: Program, task: tuple[Scoring, bool]) -> None:
    job, fill = task
    if job.query.rows.size:
        job = job._replace(query=job.query.readable(program), planned_width=program.length.ask(round_length))
        if fill:
            program.run(FILL_OUTSIDE, job)
        if program.length.exceeds(0):
            program.run(SCORE, job)


INDEX_SCORES = Operation("index_scores", _check, _prepare, results=1, writes="out")
