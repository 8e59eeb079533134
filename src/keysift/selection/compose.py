"""The three selections, as compositions of scoring and ranking."""

from collections.abc import Iterator

import torch

from keysift.buffer import Buffer
from keysift.quant.job import Pooling
from keysift.quant.pooling import new_pooled, pool
from keysift.runtime.program import Program
from keysift.scoring.job import Columns
from keysift.selection.job import Expansion, Selection
from keysift.selection.kernels import EXPAND, FLAT
from keysift.selection.matrix import best_columns
from keysift.sizes import pieces


def flat(program: Program, job: Selection) -> None:
    if job.query.rows.size:
        job = job._replace(query=job.query.readable(program))
        if all(program.attempt(kernel, job) is not None for kernel in FLAT):
            best_columns(program, job)


def _block_choices(program: Program, job: Selection) -> Iterator[tuple[Selection, Selection]]:
    """Pieces of the rows, each with a selection of its blocks."""
    job, (count, groups, _) = job._replace(query=job.query.readable(program)), job.indices.shape
    most = min(max(job.scratch_bytes // (8 * 4 * groups * job.block_topk), 1), count)
    lists = program.scratch((most, groups, job.block_topk), torch.int32)
    for part in pieces(count, most):
        piece = job.cut(part)._replace(scratch_bytes=job.scratch_bytes - lists.nbytes)
        yield piece, piece._replace(indices=lists[: part.stop - part.start], values=None)


def hierarchical(program: Program, job: Selection) -> None:
    if not job.query.rows.size or not program.length.exceeds(job.block_size * job.block_topk):
        return flat(program, job)
    pooled = job.pooled or new_pooled(job.keys, job.block_size)
    if job.pooled is None:
        pool(program, Pooling(job.keys, job.query.rows, job.block_size, False, False, pooled))
    for piece, blocks in _block_choices(program, job):
        best_columns(program, blocks._replace(keys=pooled), Columns.TOUCHED_BLOCKS)
        best_columns(program, piece, Columns.LISTED_TOKENS, blocks.indices)


def _token_offsets(program: Program, block_offsets: Buffer, block_size: int) -> Buffer:
    offsets = program.scratch(block_offsets.shape, torch.int64)
    program.call(lambda blocks, tokens: tokens.copy_(blocks).mul_(block_size), block_offsets, offsets)
    return offsets


def whole_blocks(program: Program, job: Selection) -> None:
    if not job.query.rows.size:
        return
    if job.block_offsets is not None:
        rows = job.query.rows._replace(offsets=_token_offsets(program, job.block_offsets, job.block_size))
        job = job._replace(query=job.query._replace(rows=rows))
    for piece, blocks in _block_choices(program, job):
        best_columns(program, blocks, Columns.WHOLE_BLOCKS)
        program.run(EXPAND, Expansion(blocks.indices, piece.query.rows, job.keys, job.block_size, piece.indices))
