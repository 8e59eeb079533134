"""`topk` and `merge_topk`."""

from typing import Any

import torch
from torch import Tensor

from keysift.arguments import FLOATS, INTEGERS, MAX_K, MAX_LENGTH, expect_int, expect_optional, expect_tensor, output
from keysift.buffer import Buffer
from keysift.ranking.job import Ranking
from keysift.ranking.kernels import rank
from keysift.ranking.merge import merge
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.runtime.signature import Table


def topk(
    scores: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    sequences: Tensor | None = None,
    return_scores: bool = False,
    out: Tensor | None = None,
    out_rows: Tensor | None = None,
) -> Any:
    """Each row's best `k` candidates, as int32 `[T, k]`: in ascending order, and then `-1`.

    Candidates rank by score, highest first, and then by lowest number. `-0.0` equals `0.0`; NaN ranks below `-inf`.

    Args:
        scores: `[T, N]`, float32, float16 or bfloat16.
        lengths, starts: row `t`'s candidates are columns `[starts[t], starts[t] + lengths[t])`, clipped to the row,
            and numbered from 0. By default they are the whole row.
        offsets: `offsets[t]` is added to each selected number.
        page_table, page_size, sequences: instead, each number becomes `page * page_size + slot` through
            `page_table[sequences[t]]`, by default `page_table[t]`. An absent page leaves `-1` in place, as does
            any number that would not fit in int32.
        return_scores: return `(indices, float32 scores)`, with `-inf` at the padding.
        out: where to write the indices.
        out_rows: write row `t` to `out[out_rows[t]]`, or nowhere if it has no candidates or `out` has no such row.
            No two rows may be written to the same one.
    """
    indices, values = _TOPK(
        scores, k, lengths, starts, offsets, page_table, page_size, sequences, bool(return_scores), out, out_rows
    )
    indices = indices if out is None else out
    return (indices, values) if return_scores else indices


def _check_topk(
    scores: Table,
    k: int,
    lengths: Buffer | None,
    starts: Buffer | None,
    offsets: Buffer | None,
    page_table: Table | None,
    page_size: int,
    sequences: Buffer | None,
    return_scores: bool,
    out: Buffer | None,
    out_rows: Buffer | None,
) -> Checked[Ranking]:
    expect_tensor("scores", scores, FLOATS, ("T", "N"))
    count, device = scores.shape[0], scores.device
    expect_int("the width of scores", scores.shape[1], 0, MAX_LENGTH)
    expect_int("k", k, 1, MAX_K)
    expect_int("page_size", page_size, 1, MAX_LENGTH)
    for name, value in (("lengths", lengths), ("starts", starts), ("offsets", offsets), ("sequences", sequences)):
        expect_optional(name, value, INTEGERS, (count,), device)
    expect_optional("page_table", page_table, INTEGERS, (count if sequences is None else "sequences", "pages"), device)
    if page_table is not None and offsets is not None:
        raise ValueError("page_table and offsets are both given; pass only one")
    if page_table is None and sequences is not None:
        raise ValueError("sequences is given without page_table; it only chooses rows of that table")
    expect_optional("out_rows", out_rows, INTEGERS, (count,), device)
    if out_rows is not None and (out is None or return_scores):
        raise ValueError("out_rows is given; it needs out, and does not go with return_scores")
    indices = output(out, (torch.int32,), (count if out_rows is None else "rows", k), device)
    values = Buffer.new((count, k), torch.float32, device) if return_scores else None
    job = Ranking(scores, indices, values, lengths, starts, offsets, page_table, page_size, sequences, out_rows)
    return Checked(job, (indices, values), scores.shape[1])


def _prepare_topk(program: Program, job: Ranking) -> None:
    fields: list[Any] = [program.dense(x) if isinstance(x, Buffer) and x is not job.indices else x for x in job]
    rank(program, Ranking(*fields))


_TOPK = Operation("topk", _check_topk, _prepare_topk, results=2, writes="out", detaches=True)


def merge_topk(indices: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best `k` of several selections, as `[T, G, k]` indices and scores, ranked and ordered as by `topk`.

    Args:
        indices: `[parts, T, G, width]`, in any order, each at most once in a row. Negative ones are padding.
        scores: their scores, of the same shape.
    """
    best_indices, best_scores = _MERGE_TOPK(indices, scores, k)
    return best_indices, best_scores


def _check_merge_topk(indices: Buffer, scores: Buffer, k: int) -> Checked[tuple[Buffer, ...]]:
    expect_tensor("indices", indices, INTEGERS, ("parts", "T", "G", "width"))
    expect_tensor("scores", scores, FLOATS, indices.shape, indices.device)
    expect_int("parts x width of indices", indices.shape[0] * indices.shape[3], 0, MAX_LENGTH)
    expect_int("k", k, 1, MAX_K)
    shape = (*indices.shape[1:3], k)
    results = tuple(Buffer.new(shape, dtype, indices.device) for dtype in (torch.int32, torch.float32))
    return Checked((indices, scores, *[x.flatten(2) for x in results]), results)


_MERGE_TOPK = Operation(
    "merge_topk", _check_merge_topk, lambda program, job: merge(program, *job), results=2, detaches=True
)
