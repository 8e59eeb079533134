"""The three selections, as compositions of scoring and ranking."""

import torch
from torch import Tensor

from keysift.device.backend import attempt, dispatch
from keysift.device.layout import ceil_div
from keysift.device.lookup import pieces
from keysift.quant.pooling import new_pooled, pool
from keysift.recording import new_tensor
from keysift.scoring.job import Columns, Query
from keysift.selection.matrix import best_columns
from keysift.store import Tokens


def flat(query: Query, keys: Tokens, scratch_bytes: int, indices: Tensor, values: Tensor | None) -> None:
    if not attempt("selection", "flat", indices.device, query, keys, scratch_bytes, indices, values):
        best_columns(query, keys, scratch_bytes, indices, values)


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
        best_columns(piece, pooled, scratch_bytes, blocks, None, Columns.TOUCHED_BLOCKS, block_size)
        best_values = None if values is None else values[part]
        best_columns(piece, keys, scratch_bytes, indices[part], best_values, Columns.LISTED_TOKENS, block_size, blocks)


def whole_blocks(
    query: Query, block_keys: Tokens, block_size: int, block_topk: int, scratch_bytes: int, indices: Tensor
) -> None:
    parts, lists, scratch_bytes = _block_lists(query, block_keys.heads, block_topk, scratch_bytes)
    for part in parts:
        piece, blocks = query.cut(part) if len(parts) > 1 else query, lists[: part.stop - part.start]
        best_columns(piece, block_keys, scratch_bytes, blocks, None, Columns.WHOLE_BLOCKS, block_size)
        dispatch("selection", "expand_blocks", blocks.device, blocks, piece.rows, block_keys, block_size, indices[part])
