"""FlashInfer's top-k transforms and its sparse attention for Qwen."""

import torch
from torch import Tensor

import keysift
from keysift.arguments import INTEGERS, MAX_LENGTH, expect_int, expect_number, expect_optional, expect_tensor
from keysift.compat._shared import counting, expect_axes, filled, leading, refuse

_NO_TIE_RULE, _LOWEST_INDEX = 0, 1


def _expect_tie_rule(tie_break: int) -> None:
    if tie_break not in (_NO_TIE_RULE, _LOWEST_INDEX):
        raise ValueError(f"tie_break is {tie_break}; it must be 0 or 1, as ties always go to the lowest index")


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = _NO_TIE_RULE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """Int32 `[rows, k]`: each row's best candidates plus its offset. It is always deterministic and safe in graphs."""
    _expect_tie_rule(tie_break)
    return keysift.topk(input, k, lengths=lengths, starts=row_starts, offsets=offsets)


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = _NO_TIE_RULE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """Int32 `[rows, k]`: the slots of each row's best candidates. It is always deterministic and safe in graphs.

    With `row_starts`, `page_table_row_starts` or `out_raw_indices`, the translation takes launches of its own.
    """
    _expect_tie_rule(tie_break)
    expect_axes("input", input, "rows", "max_len")
    expect_tensor("src_page_table", src_page_table, INTEGERS, ("batch", "pages"), input.device)
    table = src_page_table if row_to_batch is not None else leading("src_page_table", src_page_table, len(input))
    if row_starts is None and page_table_row_starts is None and out_raw_indices is None:
        return keysift.topk(
            input, k, lengths=lengths, page_table=table, page_size=page_size, sequences=row_to_batch, out=out
        )

    expect_int("page_size", page_size, 1, MAX_LENGTH)
    if page_size > 1 and row_starts is not None and page_table_row_starts is None:
        raise ValueError("page_table_row_starts is None; it must be given with row_starts when page_size is above 1")
    expect_optional("out", out, INTEGERS, (len(input), k), input.device)
    expect_optional("row_to_batch", row_to_batch, INTEGERS, (len(input),), input.device)
    expect_optional("page_table_row_starts", page_table_row_starts, INTEGERS, (len(input),), input.device)
    first_pages = row_starts if page_table_row_starts is None else page_table_row_starts
    owners = (counting(len(input), input.device) if row_to_batch is None else row_to_batch)[:, None]
    picks = keysift.topk(input, k, lengths=lengths, starts=row_starts, out=out_raw_indices)
    columns = picks // page_size if first_pages is None else picks // page_size + first_pages[:, None].long()
    # Padding, a place outside the table, an absent page and a slot past int32 all give -1.
    slots = torch.empty_like(picks) if out is None else out
    if not table.numel():
        return slots.fill_(-1)
    row, column = owners.clamp(0, len(table) - 1), columns.clamp(0, table.shape[1] - 1)
    found = table[row, column].long().clamp_(-1, 1 << 31).mul_(page_size).add_(picks % page_size)
    valid = (picks >= 0) & (row == owners) & (column == columns) & (found >= 0) & (found < 1 << 31)
    return slots.copy_(found.masked_fill_(~valid, -1))


def _store(name: str, cache: Tensor, scale: float | None) -> keysift.Store:
    expect_axes(f"{name}_cache", cache, "blocks", "page_size", "kv_heads", "D")
    if cache.dtype == torch.uint8:
        raise ValueError(f"{name}_cache is uint8, which means NVFP4; keysift.compat does not support that")
    if cache.itemsize > 1:
        return keysift.Store(cache)
    if scale is None:
        raise ValueError(f"{name}_scale is None; it must be given with an 8-bit cache")
    expect_number(f"{name}_scale", float(scale), positive=True)
    return keysift.Store(cache, filled(1, float(scale), torch.float32, cache.device).expand(*cache.shape[:-1], 1))


def qsa_sparse_paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    logical_indices: Tensor,
    block_table: Tensor,
    token_to_req: Tensor,
    use_prefill_config: bool,
    out: Tensor | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    *,
    output_gate: Tensor,
    k_sf: Tensor | None = None,
    v_sf: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Gated sparse attention over a bf16 or fp8 cache of `[blocks, page_size, kv_heads, D]`, shaped like `q`.

    `logical_indices` is `[rows, width + 1]`. Its last column counts the valid entries, and is not read: entries after
    those must be negative.
    """
    refuse(k_sf=k_sf is not None, v_sf=v_sf is not None, backend=backend not in ("auto", "default"))
    expect_axes("q", q, "rows", "heads", "D")
    expect_axes("logical_indices", logical_indices, len(q), "width + 1")
    kv = keysift.KVCache(_store("k", k_cache, k_scale), _store("v", v_cache, v_scale))
    ends = filled(len(q), 1 << 30, torch.int32, q.device)  # reads clamp it to the table's capacity
    rows = keysift.Rows(ends, sequences=token_to_req, page_table=block_table)
    return keysift.sparse_attention(q, kv, rows, logical_indices[:, None, :-1], gate=output_gate, out=out)
