"""`msa_select`."""

import torch
from torch import Tensor

from keysift.arguments import MAX_K, expect_int
from keysift.buffer import Buffer
from keysift.quant.pooling import MAX_BLOCK_SIZE
from keysift.ranking.kernels import rank
from keysift.rows import Rows
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.scoring.api import check_query
from keysift.scoring.job import COLUMN_ALIGNMENT, Query
from keysift.selection.job import Selection, ranking_in
from keysift.selection.msa.job import Maxima
from keysift.selection.msa.kernels import MAXIMA
from keysift.selection.plan import DEFAULT_SCRATCH_BYTES, MIN_SCRATCH_BYTES, plan_pieces
from keysift.sizes import ceil_div, pieces, round_length
from keysift.store import Store, Tokens


def msa_select(
    q: Tensor,
    keys: Store | Tensor,
    rows: Rows,
    *,
    block_size: int = 128,
    block_topk: int = 16,
    first_blocks: int = 0,
    last_blocks: int = 1,
    batch_invariant: bool = False,
    max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Tensor:
    """MiniMax's selector, as int32 `[T, H, block_topk]`: each head's best blocks in ascending order, then `-1`.

    A block scores the largest `q . key` among those of its tokens that the row sees. `sparse_attention` takes the
    result, with the same `block_size`.

    Args:
        first_blocks, last_blocks: this many blocks at each end of a row's range are always kept.

    The other arguments are as in `select`.
    """
    options = (block_size, block_topk, first_blocks, last_blocks, bool(batch_invariant), max_scratch_bytes)
    (blocks,) = _MSA_SELECT(q, keys, rows, *options)
    return blocks


def _check(
    q: Buffer,
    keys: Tokens,
    rows: Rows,
    block_size: int,
    block_topk: int,
    first_blocks: int,
    last_blocks: int,
    batch_invariant: bool,
    max_scratch_bytes: int,
) -> Checked[Selection]:
    expect_int("block_size", block_size, 1, MAX_BLOCK_SIZE)
    expect_int("block_topk", block_topk, 1, MAX_K)
    expect_int("first_blocks", first_blocks, 0, block_topk)
    expect_int("last_blocks", last_blocks, 0, block_topk - first_blocks)
    expect_int("max_scratch_bytes", max_scratch_bytes, MIN_SCRATCH_BYTES, 1 << 40)
    bound = check_query(q, None, "keys", keys, rows)
    blocks = Buffer.new((bound.size, q.shape[1], block_topk), torch.int32, q.device)
    query = Query(q, None, bound, False, batch_invariant, first_blocks, last_blocks)
    return Checked(Selection(query, keys, max_scratch_bytes, blocks, None, block_size), (blocks,), bound.limit)


def _prepare(program: Program, job: Selection) -> None:
    (count, heads, k), job = job.indices.shape, job._replace(query=job.query.readable(program))
    if not count:
        return
    width = program.length.ask(lambda n: round_length(ceil_div(n, job.block_size)))
    most = plan_pieces(count, heads, width, k, job.scratch_bytes).rows
    scores = program.scratch((most, heads, ceil_div(width, COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT), torch.float32)
    for piece in map(job.cut, pieces(count, most)):
        out = scores[: piece.query.rows.size]
        ranges = program.scratch((2, out.shape[0] * heads), torch.int32)
        program.run(MAXIMA, Maxima(piece.query, job.keys, job.block_size, out, ranges))
        ranking = ranking_in(out.flatten(2), ranges, piece.query.rows.starts is None, piece.indices, None)
        rank(program, ranking._replace(scratch_bytes=job.ranking_bytes))


_MSA_SELECT = Operation("msa_select", _check, _prepare, results=1, detaches=True)
