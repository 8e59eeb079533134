"""Calls into other libraries. Each function imports its library, does the set-up, and returns the call to time.

Those that take a `library` call that in the original's place.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from keysift import KVCache, Rows
from keysift_bench.inputs import LATENT_DIM, PAGE, Indexer
from keysift_bench.workload import Call


def lengths_of(rows: Rows) -> Tensor:
    return rows.ends if rows.starts is None else rows.ends - rows.starts


def _drafts(rows: Rows) -> int:
    """The rows of each sequence in a decode batch."""
    assert rows.page_table is not None
    return len(rows.ends) // len(rows.page_table)


def flashinfer_topk(scores: Tensor, lengths: Tensor, k: int, library: ModuleType | None = None, **mode: Any) -> Call:
    flashinfer = library or import_module("flashinfer")
    offsets = torch.zeros_like(lengths)
    return lambda: flashinfer.top_k_ragged_transform(scores, offsets, lengths, k, **mode)


def deep_gemm_scores(x: Indexer, library: ModuleType | None = None) -> Call:
    deep_gemm = library or import_module("deep_gemm")
    assert x.keys.scale is not None
    ends, table = x.rows.ends, x.rows.page_table
    if table is None:
        keys = (x.keys.data[:, 0], x.keys.scale.flatten())
        starts = torch.zeros_like(ends) if x.rows.starts is None else x.rows.starts
        return lambda: deep_gemm.fp8_mqa_logits(x.q, keys, x.weights, starts, ends, clean_logits=False)
    together = 1 if _drafts(x.rows) % 2 else 2  # on Hopper, one or two rows share a pass over the keys
    table = table.repeat_interleave(_drafts(x.rows) // together, 0)
    q, lengths, context = x.q.unflatten(0, (-1, together)), ends.view(-1, together), table.shape[1] * PAGE
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
    return lambda: deep_gemm.fp8_paged_mqa_logits(
        q, x.cache, x.weights, lengths, table, plan, context, clean_logits=False
    )


def exact_pair(x: Indexer, k: int, *, slots: bool = False) -> Call:
    """DeepGEMM's scores, then FlashInfer's top-k: positions or, with `slots`, places in the paged cache."""
    import flashinfer

    scores, lengths, starts = deep_gemm_scores(x), lengths_of(x.rows), x.rows.starts
    if slots:
        return lambda: flashinfer.top_k_page_table_transform(scores(), x.rows.page_table, lengths, k, page_size=PAGE)
    # FlashInfer refuses padded rows. It reads those from a copy made now, so that the pair does not pay for one.
    sample, offsets = scores(), torch.zeros_like(lengths)
    unpadded = None if sample.is_contiguous() else sample.contiguous()

    def call() -> Tensor:
        fresh = scores()
        ranked = fresh if unpadded is None else unpadded
        return flashinfer.top_k_ragged_transform(ranked, offsets, lengths, k, row_starts=starts)

    return call


def flash_mla(q: Tensor, cache: Tensor, library: ModuleType | None = None) -> Callable[[Tensor], Any]:
    """Attention over `[T, 1, k]` slots. Fewer than 64 heads are padded to that, which is the least it takes."""
    flash_mla = library or import_module("flash_mla")
    q = torch.nn.functional.pad(q, (0, 0, 0, max(64 - q.shape[1], 0)))
    if cache.dtype == torch.bfloat16:
        return lambda slots: flash_mla.flash_mla_sparse_fwd(q, cache, slots, q.shape[-1] ** -0.5, use_legacy=True)
    plan, _ = flash_mla.get_mla_metadata()
    return lambda slots: flash_mla.flash_mla_with_kvcache(
        q[:, None], cache, None, None, LATENT_DIM, plan, is_fp8_kvcache=True, indices=slots, use_legacy=True
    )


def flash_mla_dense(q: Tensor, cache: Tensor, rows: Rows) -> Call:
    """Over bfloat16 pages of 64. The first call plans."""
    import flash_mla

    drafts, (plan, _) = _drafts(rows), flash_mla.get_mla_metadata()
    q, lengths = (
        q.unflatten(0, (-1, drafts)),
        rows.ends[drafts - 1 :: drafts].clone(memory_format=torch.contiguous_format),
    )
    return lambda: flash_mla.flash_mla_with_kvcache(
        q, cache, rows.page_table, lengths, LATENT_DIM, plan, causal=drafts > 1, use_legacy=True
    )


def flashinfer_mla(q: Tensor, cache: Tensor, slots: Tensor) -> Call:
    """Sparse decode of up to 64 rows with 8 heads, over 2,048 slots of an fp8 cache."""
    mla = import_module("flashinfer.mla")
    workspace = cache.new_empty(mla.get_sparse_mla_sm90_workspace_size_bytes(len(q), 1))
    lengths, out = (slots >= 0).sum((1, 2), dtype=torch.int32), q.new_empty(len(q), 1, q.shape[1], LATENT_DIM)
    arguments = (q[:, None], cache[:, :, 0], slots, lengths, workspace)
    return lambda: mla.sparse_mla_decode_sm90(*arguments, sm_scale=q.shape[-1] ** -0.5, out=out, backend="specialized")


def _counted(indices: Tensor) -> Tensor:
    """`[T, 1, width]` as FlashInfer takes it, with the number of valid entries in a last column."""
    return torch.cat([indices[:, 0], (indices >= 0).sum(-1, dtype=torch.int32)], 1)


def flashinfer_qsa(
    q: Tensor, kv: KVCache, rows: Rows, indices: Tensor, gate: Tensor, prefill: bool, library: ModuleType | None = None
) -> Call:
    flashinfer = library or import_module("flashinfer")
    assert kv.v is not None
    arguments = (q, kv.k.data, kv.v.data, _counted(indices), rows.page_table, rows.sequences, prefill)
    return lambda: flashinfer.qsa_sparse_paged_attention(*arguments, k_scale=1.0, v_scale=1.0, output_gate=gate)


def flashinfer_decode(q: Tensor, cache: Tensor, rows: Rows) -> Call:
    """Dense attention over a `[pages, 2, page_size, heads, dim]` cache."""
    import flashinfer

    assert rows.page_table is not None
    (page_size, heads, dim), table, drafts = cache.shape[2:], rows.page_table, _drafts(rows)
    last_positions = rows.ends[drafts - 1 :: drafts] - 1
    counts, last_page = last_positions // page_size + 1, last_positions % page_size + 1
    firsts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    pages = table[torch.arange(table.shape[1]) < counts[:, None]]
    workspace = torch.zeros(256 << 20, dtype=torch.uint8)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True, backend="fa2")
    with torch.device("cpu"):
        geometry = (q.shape[1], heads, dim, page_size)
        wrapper.plan(
            firsts, pages, last_page, *geometry, q_data_type=q.dtype, kv_data_type=q.dtype, q_len_per_req=drafts
        )
    return lambda: wrapper.run(q, cache)


def sdpa_causal(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Call:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = (x.transpose(0, 1).contiguous()[None] for x in (q, k, v))

    def call() -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return call
