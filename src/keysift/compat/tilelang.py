"""The HISA indexer of TileLang's examples."""

from torch import Tensor

import keysift
from keysift.arguments import MAX_LENGTH
from keysift.compat._shared import expect_axes


def hisa_indexer(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    *,
    k_block_size: int,
    block_topk: int,
    topk_tokens: int,
) -> Tensor:
    """Int32 `[M, topk_tokens]`, counted from `cu_seqlen_ks[m]`: ascending, and then `-1`.

    `q` is `[M, H, D]`, `k` is `[N, D]` and `k_scale` is `[N]`. Blocks are aligned to `k`, not to each sequence.
    """
    expect_axes("k", k, "N", "D")
    expect_axes("k_scale", k_scale, len(k))
    keys, rows = keysift.Store(k[:, None], k_scale[:, None, None]), keysift.Rows(cu_seqlen_ke, starts=cu_seqlen_ks)
    picks = keysift.hisa_select(
        q, keys, rows, topk_tokens, block_size=k_block_size, block_topk=block_topk, weights=weights
    )
    # A start that is negative, or that wraps in int32, would turn padding into an index.
    return picks[:, 0].sub_(cu_seqlen_ks[:, None].clamp(0, MAX_LENGTH)).clamp_(min=-1)
