"""DeepGEMM's index scores."""

import torch
from torch import Tensor

import keysift
from keysift.compat._shared import FP8, cache_bytes, counting, expect_axes, leading, refuse


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    ks: Tensor,
    ke: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Float32 `[M, N]` for `q` of `[M, H, D]`, and `kv` of `[N, D]` codes and `[N]` scales.

    Row `m` scores columns `[ks[m], ke[m])`. The others are `-inf` with `clean_logits`, and unspecified without.
    """
    refuse(max_seqlen_k=max_seqlen_k != 0)
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise TypeError(f"kv is a {type(kv).__name__}; it must be a pair of codes and scales")
    expect_axes("kv[0]", kv[0], "N", "D")
    expect_axes("kv[1]", kv[1], len(kv[0]))
    keys = keysift.Store(kv[0][:, None], kv[1][:, None, None])
    return keysift.index_scores(q, keys, keysift.Rows(ke, starts=ks), weights=weights, fill=clean_logits)[:, 0]


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Float32 `[B * next_n, max_context_len]` for `q` of `[B, next_n, H, D]`.

    Args:
        kv_cache: bytes, `[pages, page_size, 1, D + 4]`. A page holds its keys' codes, and then their float32 scales.
        context_lens: `[B, next_n]`, each row's length; or `[B]`, that of each sequence's last row.
        schedule_meta: not used.
    """
    refuse(indices=indices is not None)
    expect_axes("q", q, "B", "next_n", "H", "D")
    batch, steps, _, dim = q.shape
    pages, page_size = cache_bytes("kv_cache", kv_cache, dim + 4).flatten(1), kv_cache.shape[1]
    codes = pages[:, : page_size * dim].view(FP8).unflatten(1, (page_size, 1, dim))
    scales = pages[:, page_size * dim :].view(torch.float32).unflatten(1, (page_size, 1, 1))
    per_row = isinstance(context_lens, Tensor) and context_lens.ndim == 2
    expect_axes("context_lens", context_lens, *((batch, steps) if per_row else (batch,)))
    if not per_row and steps > 1:
        context_lens = context_lens[:, None] + torch.arange(1 - steps, 1, device=q.device)
    expect_axes("block_table", block_table, "B", "pages")
    rows = keysift.Rows(
        context_lens.flatten(),
        sequences=counting(batch * steps, q.device, steps) if steps > 1 else None,
        page_table=leading("block_table", block_table, batch),
        max_length=max_context_len,
        max_query_length=steps,
    )
    keys = keysift.Store(codes, scales)
    return keysift.index_scores(q.flatten(0, 1), keys, rows, weights=weights, fill=clean_logits)[:, 0]


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A tensor of the original's shape, for engines that copy it. Nothing reads its contents."""
    refuse(indices=indices is not None)
    return torch.empty((num_sms + 1, 2), dtype=torch.int32, device=context_lens.device)


def get_num_sms() -> int:
    """The current GPU's multiprocessors; 1 without a GPU."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1
