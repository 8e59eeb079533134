"""FastDeploy's top-k."""

from functools import partial

from torch import Tensor

import keysift
from keysift.arguments import MAX_LENGTH, expect_int
from keysift.compat._shared import counting, expect_axes, leading

_PAGE_SIZE = 64


def _first(name: str, values: Tensor | None, count: int) -> Tensor:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} is a {type(values).__name__}; it must be a torch.Tensor")
    return leading(name, values.flatten(), count)


def radix_topk_ragged_transform(
    input: Tensor,
    output_indices: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    seq_len_decoder: Tensor | None,
    batch_id_per_token: Tensor | None,
    block_tables: Tensor | None,
    row_states: Tensor | None,
    max_block_num: int,
    top_k: int,
    q_num_heads: int,
) -> None:
    """Writes each row's best `top_k` columns to `output_indices`, padded with `-1`.

    In prefill, when `seq_len_decoder` is None, row `r` has `lengths[r // q_num_heads]` candidates and gets
    `offsets[r]` added. In decode, row `b` has `seq_len_decoder[b]`, goes through `block_tables` if there are any, and
    is written to row `offsets[b]` unless it is empty. `batch_id_per_token` and `row_states` are not used.
    """
    expect_axes("input", input, "rows", "max_len")
    expect_axes("output_indices", output_indices, "rows", top_k)
    if q_num_heads < 0 or (q_num_heads > 1 and seq_len_decoder is not None):
        raise ValueError(f"q_num_heads is {q_num_heads}; it must not be negative, or above 1 in decode")
    count, heads = len(input), max(q_num_heads, 1)
    offsets = _first("offsets", offsets, count)
    if seq_len_decoder is None:
        lengths = _first("lengths", lengths, -(-count // heads))
        lengths = lengths if heads == 1 else lengths[counting(count, input.device, heads)]
        keysift.topk(input, top_k, lengths=lengths, offsets=offsets, out=output_indices[:count])
        return

    # An idle sequence shares its offset with the next one, and writes nothing.
    select = partial(keysift.topk, input, top_k, out=output_indices, out_rows=offsets)
    lengths = _first("seq_len_decoder", seq_len_decoder, count)
    if block_tables is None:
        select(lengths=lengths, offsets=offsets)
    else:
        expect_int("max_block_num", max_block_num, 1, MAX_LENGTH)
        if isinstance(block_tables, Tensor) and block_tables.ndim == 2:
            expect_axes("block_tables", block_tables, "batch", max_block_num)
        table = _first("block_tables", block_tables, count * max_block_num).view(count, max_block_num)
        select(lengths=lengths, page_table=table, page_size=_PAGE_SIZE)
