"""The three selections, as compositions of scoring and ranking."""

import math

import torch
from torch import Tensor

from keysift.device.backend import attempt, dispatch
from keysift.device.layout import ceil_div
from keysift.device.lookup import pieces
from keysift.quant.pooling import new_pooled, pool
from keysift.ranking.job import discards, rank
from keysift.ranking.merge import merge
from keysift.recording import new_tensor
from keysift.scoring.job import COLUMN_ALIGNMENT, Columns, Query, Scoring, score
from keysift.selection.job import ranking_of, with_ranges
from keysift.selection.plan import plan_pieces
from keysift.store import Tokens


def _score_and_rank(job: Scoring, indices: Tensor, values: Tensor | None) -> None:
    job = with_ranges(job)
    ranking = ranking_of(job, indices, values)
    score(job._replace(discarded=discards(ranking)))
    rank(ranking)


def _score_and_rank_in_windows(job: Scoring, width: int, indices: Tensor, values: Tensor | None) -> None:
    """For a row too long for the scratch: each window's winners are merged with the best so far."""
    k = indices.shape[1]
    pair = indices.new_full((indices.shape[0], 2 * k), -1)
    pair_values = torch.zeros_like(pair, dtype=torch.float32)
    for first in range(0, width, job.out.shape[2]):
        _score_and_rank(job._replace(first_column=first), pair[:, k:], pair_values[:, k:])
        merge(pair, pair_values, pair[:, :k], pair_values[:, :k])
    indices.copy_(pair[:, :k])
    if values is not None:
        values.copy_(pair_values[:, :k])


def _best_columns(
    query: Query,
    keys: Tokens,
    scratch_bytes: int,
    indices: Tensor,
    values: Tensor | None = None,
    columns: Columns = Columns.TOKENS,
    block_size: int = 1,
    blocks: Tensor | None = None,
) -> None:
    """Fills `indices`, which is `[T, G, k]`, with each row's best columns."""
    count, groups, k = indices.shape
    width = ceil_div(query.rows.limit, block_size) if blocks is None else blocks.shape[2] * block_size
    piece = plan_pieces(count, groups, width, k, scratch_bytes)
    if blocks is not None and piece.columns < width:
        step = math.lcm(COLUMN_ALIGNMENT, block_size)  # a window of listed tokens holds whole blocks
        piece = piece._replace(columns=max(piece.columns // step, 1) * step)
    scratch = new_tensor((piece.rows, groups, piece.columns), torch.float32, indices.device)
    whole = Scoring(query, keys, scratch, columns, block_size, blocks)
    for part in pieces(count, piece.rows):
        job, best, best_values = whole, indices, values
        if piece.rows < count:
            job = whole._replace(
                query=query.cut(part),
                out=scratch[: part.stop - part.start],
                blocks=None if blocks is None else blocks[part],
            )
            best, best_values = indices[part], None if values is None else values[part]
        best, best_values = best.flatten(0, 1), None if best_values is None else best_values.flatten(0, 1)
        if piece.columns >= width:
            _score_and_rank(job, best, best_values)
        else:
            _score_and_rank_in_windows(job, width, best, best_values)


def flat(query: Query, keys: Tokens, scratch_bytes: int, indices: Tensor, values: Tensor | None) -> None:
    if not attempt("selection", "flat", indices.device, query, keys, scratch_bytes, indices, values):
        _best_columns(query, keys, scratch_bytes, indices, values)


def _block_lists(query: Query, groups: int, length: int, scratch_bytes: int) -> tuple[list[slice], Tensor, int]:
    """Pieces of rows, room for one piece's lists of blocks, and the scratch that is left."""
    count = query.rows.size
    most = min(max(scratch_bytes // (8 * 4 * groups * length), 1), count)
    lists = new_tensor((most, groups, length), torch.int32, query.q.device)
    return list(pieces(count, most)), lists, scratch_bytes - lists.nbytes


def hierarchical(
    query: Query,
    keys: Tokens,
    pooled: Tokens | None,
    block_size: int,
    block_topk: int,
    scratch_bytes: int,
    indices: Tensor,
    values: Tensor | None,
) -> None:
    if ceil_div(query.rows.limit, block_size) <= block_topk:
        return flat(query, keys, scratch_bytes, indices, values)
    if pooled is None:
        pooled = new_pooled(keys, block_size, zeroed=False)
        pool(keys, query.rows, block_size, False, False, pooled)
    parts, lists, scratch_bytes = _block_lists(query, keys.heads, block_topk, scratch_bytes)
    for part in parts:
        piece, blocks = query.cut(part) if len(parts) > 1 else query, lists[: part.stop - part.start]
        _best_columns(piece, pooled, scratch_bytes, blocks, None, Columns.TOUCHED_BLOCKS, block_size)
        best_values = None if values is None else values[part]
        _best_columns(piece, keys, scratch_bytes, indices[part], best_values, Columns.LISTED_TOKENS, block_size, blocks)


def whole_blocks(
    query: Query, block_keys: Tokens, block_size: int, block_topk: int, scratch_bytes: int, indices: Tensor
) -> None:
    parts, lists, scratch_bytes = _block_lists(query, block_keys.heads, block_topk, scratch_bytes)
    for part in parts:
        piece, blocks = query.cut(part) if len(parts) > 1 else query, lists[: part.stop - part.start]
        _best_columns(piece, block_keys, scratch_bytes, blocks, None, Columns.WHOLE_BLOCKS, block_size)
        dispatch("selection", "expand_blocks", blocks.device, blocks, piece.rows, block_keys, block_size, indices[part])
