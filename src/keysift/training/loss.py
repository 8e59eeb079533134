"""The operations behind `indexer_loss`, composed of sums over heads, a divergence and the gradients of scores.

They take the rows in pieces, so that the two matrices with a column for each token stay within `SCRATCH_BYTES`. With
indices, the forward keeps the loss's gradient in the scores, which is as large as they are. With none, the backward
computes it again.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from keysift.arguments import INTEGERS, expect_optional, expect_tensor, listed
from keysift.attention.api import check_attention, prepare_attention
from keysift.attention.job import Attention, Result
from keysift.buffer import Buffer
from keysift.rows import Rows
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.scoring.api import check_query
from keysift.sizes import floor_pow2, pieces, round_length
from keysift.store import KVTokens, Tokens
from keysift.training.backward import gradient_of, summed
from keysift.training.job import Divergence, HeadSums, IndexerLoss, ScoreGradients, cut
from keysift.training.kernels import DIVERGENCE, HEAD_SUMS, SCORE_GRADIENTS

SCRATCH_BYTES = 512 << 20


def _check(
    index_q: Buffer,
    index_keys: Tokens,
    q: Buffer,
    kv: KVTokens,
    rows: Rows,
    indices: Buffer | None,
    weights: Buffer | None,
    relu: bool,
    scale: float | None,
    sink: Buffer | None,
    lse: Buffer | None,
) -> Checked[tuple[IndexerLoss, Attention | None, Buffer, Buffer | None]]:
    """The results are the loss, the teacher's lse unless that is given, and with indices the scores' gradient."""
    bound, device = check_query(index_q, weights, "index_keys", index_keys, rows, q_name="index_q"), index_q.device
    if index_keys.heads != 1:
        raise ValueError(f"index_keys has {index_keys.heads} heads; it must have 1")
    expect_optional("indices", indices, INTEGERS, (bound.size, 1, "width"), device)
    teacher = check_attention(q, kv, rows, indices, None, scale, sink, None, None, True, False, None, None).job
    if index_keys.data.shape[:-2] != kv.k.data.shape[:-2]:
        raise ValueError(
            f"index_keys has shape [{listed(index_keys.data.shape)}]; it must begin with "
            f"[{listed(kv.k.data.shape[:-2])}], as kv does"
        )
    if lse is not None:
        expect_tensor("lse", lse, (torch.float32,), q.shape[:2], device)
    new_lse = Buffer.new(q.shape[:2], torch.float32, device)
    loss = Buffer.new((bound.size,), torch.float32, device)
    d_scores = None if indices is None else Buffer.new(indices.shape, torch.float32, device)
    index_side = (index_q, index_keys, weights, relu)
    job = IndexerLoss(*index_side, q, kv.k, kv.rope, teacher.scale, sink, lse or new_lse, bound, indices)
    results = (loss, None if lse else new_lse, d_scores)
    return Checked((job, None if lse else teacher, loss, d_scores), results, bound.limit)


def _fitting(room: int, row_bytes: int) -> int:
    """A power of two, so that every piece is aligned alike, and shares its kernels."""
    return floor_pow2(room // max(row_bytes, 1))


def _find_lse(program: Program, teacher: Attention, lse: Buffer) -> None:
    """Attends, and drops the result."""
    count, heads, dim = teacher.result.out.shape
    for part in pieces(count, _fitting(SCRATCH_BYTES // 2, heads * dim * teacher.q.dtype.itemsize)):
        out = program.scratch((part.stop - part.start, heads, dim), teacher.q.dtype)
        prepare_attention(program, teacher.cut(part)._replace(result=Result(out, lse[part])))


def _add_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> None:
    out.copy_(lse if sink is None else torch.logaddexp(lse, sink.float()))


def _readable(program: Program, job: IndexerLoss) -> IndexerLoss:
    """With tensors that kernels can read, and the sink inside `lse`."""
    lse = program.scratch(job.lse.shape, torch.float32)
    program.call(_add_sink, lse, job.lse, job.sink)
    dense = {name: program.dense(getattr(job, name)) for name in ("index_q", "weights", "q", "indices")}
    return job._replace(**dense, rows=job.rows.map(program.dense), lse=lse, sink=None)


def _divergences(
    program: Program, job: IndexerLoss, loss: Buffer | None, d_scores: Buffer | None
) -> Iterator[tuple[slice, Buffer]]:
    """Adds the steps for one piece of the rows after another, and gives the gradient in its scores."""
    width = program.length.ask(round_length) if job.indices is None else job.indices.shape[2]
    for part in pieces(job.rows.size, _fitting(SCRATCH_BYTES, 8 * width)):
        rows, indices, shape = job.rows.cut(part), cut(job.indices, part), (part.stop - part.start, 1, width)
        scores = program.scratch(shape, torch.float32) if d_scores is None else d_scores[part]
        mass = program.scratch(shape, torch.float32)[:, 0]
        student = HeadSums(job.index_q[part], job.index_keys, None, rows, indices, scores[:, 0])
        program.run(HEAD_SUMS, student._replace(weights=cut(job.weights, part), relu=job.relu))
        teacher = HeadSums(job.q[part], job.k, job.rope, rows, indices, mass)
        program.run(HEAD_SUMS, teacher._replace(scale=job.scale, lse=job.lse[part]))
        program.run(DIVERGENCE, Divergence(scores[:, 0], mass, rows if indices is None else None, cut(loss, part)))
        yield part, scores


def _prepare(program: Program, task: tuple[IndexerLoss, Attention | None, Buffer, Buffer | None]) -> None:
    job, teacher, loss, d_scores = task
    if job.rows.size:
        if teacher is not None:
            _find_lse(program, teacher, job.lse)
        list(_divergences(program, _readable(program, job), loss, d_scores))


INDEXER_LOSS = Operation("indexer_loss", _check, _prepare, results=3)


def _check_backward(
    index_q: Buffer,
    index_keys: Tokens,
    q: Buffer,
    kv: KVTokens,
    rows: Rows,
    weights: Buffer | None,
    relu: bool,
    scale: float | None,
    sink: Buffer | None,
    lse: Buffer,
    d_loss: Buffer,
    wants_q: bool,
    wants_keys: bool,
    wants_weights: bool,
) -> Checked[tuple[IndexerLoss, Buffer, tuple[Buffer | None, ...]]]:
    job = _check(index_q, index_keys, q, kv, rows, None, weights, relu, scale, sink, lse).job[0]
    results = tuple(map(gradient_of, (index_q, index_keys, weights), (wants_q, wants_keys, wants_weights)))
    return Checked((job, d_loss, results), results, job.rows.limit)


def _prepare_backward(program: Program, task: tuple[IndexerLoss, Buffer, tuple[Buffer | None, ...]]) -> None:
    job, d_loss, (d_q, d_keys, d_weights) = task
    job, d_loss = _readable(program, job), program.dense(d_loss)
    with summed(program, d_keys) as (sums,):
        for part, d_scores in _divergences(program, job, None, None):
            inputs = (job.index_q[part], job.index_keys, job.rows.cut(part), None, cut(job.weights, part), job.relu)
            gradients = (cut(d_q, part), cut(d_weights, part), sums)
            program.run(SCORE_GRADIENTS, ScoreGradients(*inputs, d_scores, d_loss[part], *gradients))


DENSE_LOSS_BACKWARD = Operation("indexer_loss_backward", _check_backward, _prepare_backward, results=3)
