"""`indexer_loss`."""

from torch import Tensor

from keysift.rows import Rows
from keysift.store import KVCache, Store
from keysift.training.autograd import INDEXER_LOSS


def indexer_loss(
    index_q: Tensor,
    index_keys: Store | Tensor,
    q: Tensor,
    kv: KVCache,
    rows: Rows,
    indices: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    relu: bool = True,
    scale: float | None = None,
    sink: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Float32 `[T]`: each row's `KL(p || softmax(index scores))`, which teaches an indexer where attention goes.

    `p` is each query head's attention, summed over the heads and normalised to 1. Gradients reach only `index_q`,
    `index_keys` and `weights`. An empty row gives 0.

    Args:
        index_q, index_keys, weights, relu: as in `index_scores`, with one key head.
        q, kv, scale, sink: as in `sparse_attention`. `kv` has the tokens or pages of `index_keys`.
        indices: `[T, 1, width]`. Both distributions are over a row's valid ones or, with `None`, over all that it sees.
        lse: from the attention call over the same tokens. It only saves work.
    """
    return INDEXER_LOSS(index_q, index_keys, q, kv, rows, indices, weights, bool(relu), scale, sink, lse)[0]
