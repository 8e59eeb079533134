"""The sum of the attention probabilities that a KV head's query heads give each token."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysift.buffer import VECTOR_BYTES, Buffer, late
from keysift.ranking.job import ABSENT_BITS
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Kernel, Program, in_torch
from keysift.runtime.signature import Table
from keysift.sizes import ceil_div


class Summing(NamedTuple):
    logits: Buffer
    starts: Buffer
    lengths: Buffer
    kv_heads: int
    scale: float
    softcap: float | None
    sink: Buffer | None
    keep_first: int
    keep_last: int
    out: Buffer
    marks_absent: bool = False  # a token whose logits are `-inf` gets `ABSENT_BITS`


def sum_probabilities(
    logits: Tensor,
    starts: Tensor,
    lengths: Tensor,
    kv_heads: int,
    scale: float,
    softcap: float | None,
    sink: Tensor | None,
    keep_first: int,
    keep_last: int,
) -> Tensor:
    """Float32 `[T * KV heads, width]`, with `+inf` at the kept positions. Columns outside a range are unspecified.

    Args:
        logits: float32 `[T * group * KV heads, width]`, before the scale.
        starts, lengths: `[T * KV heads]`, the ranges, which must lie inside the width.
    """
    return _SUM(logits, starts, lengths, kv_heads, scale, softcap, sink, keep_first, keep_last)[0]


def probabilities(logits: Tensor, scale: float, softcap: float | None, sink: Tensor | None) -> Tensor:
    """From logits of `[T, group, KV heads, width]`, in which `-inf` marks a token that is not seen."""
    scaled = logits * scale
    if softcap is not None:
        scaled = torch.where(logits.isneginf(), logits, (scaled / softcap).tanh() * softcap)
    if sink is None:
        return scaled.softmax(-1)
    sinks = sink.float().view(logits.shape[2], -1).T[..., None]
    return (scaled - torch.logaddexp(scaled.logsumexp(-1, keepdim=True), sinks)).exp()


def _eager(job: Any) -> None:
    """Row by row, so that a row's bits do not depend on the width."""
    groups = job.kv_heads
    starts, lengths = job.starts[::groups].tolist(), job.lengths[::groups].tolist()
    by_row = zip(job.logits.unflatten(0, (len(starts), -1, groups)), job.out.unflatten(0, (-1, groups)), strict=True)
    for (logits, out), start, length in zip(by_row, starts, lengths, strict=True):
        seen = logits[None, ..., start : start + length]
        mass = functools.reduce(torch.add, probabilities(seen, job.scale, job.softcap, job.sink)[0])
        mass[:, : job.keep_first] = mass[:, max(length - job.keep_last, 0) :] = torch.inf
        if job.marks_absent:
            mass.masked_fill_(mass.isnan(), torch.nan).view(torch.int32).masked_fill_(
                seen[0, 0].isneginf(), ABSENT_BITS
            )
        out[:, start : start + length] = mass


def _portable(program: Program, job: Summing) -> None:
    from keysift.selection.mass import triton_summing

    triton_summing.sum_probabilities(program, job)


SUM: list[Kernel[Summing]] = [Kernel("triton", _portable), in_torch(_eager)]


def _check(
    logits: Table,
    starts: Buffer,
    lengths: Buffer,
    kv_heads: int,
    scale: float,
    softcap: float | None,
    sink: Buffer | None,
    keep_first: int,
    keep_last: int,
) -> Checked[Summing]:
    width = logits.shape[1]
    stride = late(lambda width, unit: ceil_div(width, unit) * unit, width, 16)  # so that every row is aligned
    out = Buffer(torch.float32, logits.device, (starts.shape[0], width), (stride, 1), VECTOR_BYTES)
    job = Summing(logits, starts, lengths, kv_heads, scale, softcap, sink, keep_first, keep_last, out)
    return Checked(job, (out,), width)


def _prepare(program: Program, job: Summing) -> None:
    job = job._replace(starts=program.dense(job.starts), lengths=program.dense(job.lengths))
    program.run(SUM, job._replace(sink=program.dense(job.sink)))


_SUM = Operation("sum_probabilities", _check, _prepare, results=1)
