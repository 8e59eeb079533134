"""`mass_select`."""

from typing import Any

from torch import Tensor

from keysift.arguments import FLOATS, expect_number, expect_optional
from keysift.buffer import Buffer
from keysift.rows import Rows
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.runtime.signature import AnyTokens
from keysift.selection.api import check_select
from keysift.selection.job import Selection
from keysift.selection.mass.job import Softmax
from keysift.selection.mass.kernels import select
from keysift.selection.plan import DEFAULT_SCRATCH_BYTES
from keysift.store import Store

_Task = tuple[Selection, float | None, float | None, Buffer | None]


def mass_select(
    q: Tensor,
    keys: Store | Tensor,
    rows: Rows,
    k: int,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    keep_first: int = 0,
    keep_last: int = 0,
    return_scores: bool = False,
    batch_invariant: bool = False,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Any:
    """For each key head, the `k` tokens to which its query heads give the most attention, as int32 `[T, G, k]`.

    A token's score is the sum of those heads' probabilities, each from its own softmax over the row's range. This is
    the selector for a model with no indexer, and `q` is the attention's own.

    Args:
        keys: the attention's keys in any format or, to read an eighth as much, their `sketch`.
        scale, softcap, sink: as in `sparse_attention`. `scale` must be positive.
        max_scratch_bytes: as in `select`, but one row always gets room for `H + G` floats for each position.

    The other arguments and the result are as in `select`.
    """
    options = (keep_first, keep_last, bool(return_scores), bool(batch_invariant), max_scratch_bytes)
    indices, values = _MASS_SELECT(q, keys, rows, k, scale, softcap, sink, *options)
    return (indices, values) if return_scores else indices


def _check(
    q: Buffer,
    keys: AnyTokens,
    rows: Rows,
    k: int,
    scale: float | None,
    softcap: float | None,
    sink: Buffer | None,
    keep_first: int,
    keep_last: int,
    return_scores: bool,
    batch_invariant: bool,
    max_scratch_bytes: int,
) -> Checked[_Task]:
    options = (keep_first, keep_last, return_scores, batch_invariant, max_scratch_bytes)
    selection, results, limit, _ = check_select(q, keys, rows, k, None, False, *options)
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None:
            expect_number(name, number, positive=True)
    expect_optional("sink", sink, FLOATS, q.shape[1:2], q.device)
    return Checked((selection, scale, softcap, sink), results, limit)


def _prepare(program: Program, task: _Task) -> None:
    job, scale, softcap, sink = task
    if job.query.rows.size:
        softmax = Softmax(float(scale or job.query.q.shape[2] ** -0.5), softcap, program.dense(sink))
        select(program, job._replace(query=job.query.readable(program)), softmax)


_MASS_SELECT = Operation("mass_select", _check, _prepare, results=2, detaches=True)
