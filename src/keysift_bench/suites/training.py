"""The backward of sparse attention, and the indexer's loss with its gradients.

The calls are the operations that autograd would make, so that a graph holds nothing else.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import keysift
from keysift import KVCache, Rows
from keysift.cli import reference
from keysift.training.backward import ATTENTION_BACKWARD, SCORES_BACKWARD
from keysift.training.loss import DENSE_LOSS_BACKWARD, INDEXER_LOSS
from keysift_bench import inputs, megatron
from keysift_bench.inputs import INDEX_DIM, LATENT_DIM, ROPE_DIM
from keysift_bench.workload import Case, Ours, Peer, Sizes, Work, Workload, short

_TOLERANCE = 3e-2  # of a row's largest value; operands and results are rounded to bf16
_QWEN_ROWS = 2048  # Megatron's kernels tune themselves, and run many times to do so


def _batch(sizes: Sizes, count: int, tokens: int, is_sparse: bool = True) -> tuple[int, Rows, Tensor | None]:
    """Sparse rows each select `k` of all the tokens, as in cuDNN's benchmark. Dense ones are causal."""
    count, context = sizes.rows(count), sizes.tokens(tokens)
    if not is_sparse:
        return context, inputs.prefill(count, context).make_rows(), None
    chosen = [inputs.random_selection(len(x), context, sizes.budget(2048)) for x in torch.arange(count).split(4096)]
    return context, Rows(torch.full((count,), context, dtype=torch.int32)), torch.cat(chosen)[:, None]


def _cache(context: int, is_mla: bool) -> KVCache:
    if not is_mla:
        return KVCache(*inputs.normal(2, context, 2, 256))
    return KVCache(inputs.normal(context, 1, LATENT_DIM), rope=inputs.normal(context, 1, ROPE_DIM))


def _expect_close(actual: Tensor, expected: Tensor, row: int) -> None:
    if not (error := reference.relative_error(actual, expected)) <= _TOLERANCE:
        raise ValueError(f"wrong result in row {row}: the relative error is {error:.2g}, above {_TOLERANCE}")


def _expect_balance(left: list[tuple[Tensor, Tensor]], right: list[tuple[Tensor, Tensor]]) -> None:
    """Checks the gradient of a store, to which every row adds. Each side is pairs of a tensor and its gradient.

    Scaling all keys does what scaling all queries does, so the two sides have the same sum of products.
    """
    balance, squares = 0.0, 0.0
    for sign, pairs in ((1, left), (-1, right)):
        for x, gradient in pairs:
            for products in map(lambda a, b: a.float() * b, x.split(1024), gradient.split(1024)):
                balance, squares = balance + sign * float(products.sum()), squares + float(products.square().sum())
    if not abs(balance) <= _TOLERANCE * squares**0.5:
        raise ValueError("wrong result: the keys' gradient does not agree with the queries'")


def _same_gradients(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    return all((a.float() - b).norm() <= _TOLERANCE * b.float().norm() for a, b in zip(ours, theirs, strict=True))


def _backward_case(sizes: Sizes, tokens: int, heads: int, is_mla: bool) -> Case:
    context, rows, indices = _batch(sizes, tokens if is_mla else _QWEN_ROWS, tokens)
    assert indices is not None
    kv = _cache(context, is_mla)
    stores = [x.data for x in (kv.k, kv.v, kv.rope) if x is not None]
    q = inputs.normal(len(indices), heads, LATENT_DIM + ROPE_DIM if is_mla else 256)
    out, lse = keysift.sparse_attention(q, kv, rows, indices, return_lse=True)
    d_out, d_lse = torch.randn_like(out), torch.zeros_like(lse)

    def call() -> tuple[Tensor, ...]:
        wants = (True, not is_mla, is_mla, False, False)
        found = ATTENTION_BACKWARD(q, kv, rows, indices, None, None, None, None, out, lse, d_out, d_lse, *wants)
        return tuple(x for x in found if x is not None)

    def check(found: tuple[Tensor, ...]) -> None:
        for row in (0, len(q) - 1):
            own = q[row : row + 1].double().requires_grad_()
            exact = reference.attention(own, kv, Rows(rows.ends[row : row + 1]), 0, indices[row : row + 1], None)
            _expect_close(found[0][row], torch.autograd.grad(exact, own, d_out[row].double())[0][0], row)
        _expect_balance(list(zip(stores, found[1:], strict=True)), [(q, found[0]), (out, d_out)])

    flops = 2 * indices.numel() * heads * (3 * q.shape[2] + 2 * out.shape[2])  # as cuDNN counts
    peer = Peer(
        "Megatron", lambda: megatron.attention_backward(q, stores[0], stores[1], indices, d_out), _same_gradients
    )
    return Case(Ours(call, check), [] if is_mla else [peer], Work(bf16_flops=flops))


def _loss_case(sizes: Sizes, tokens: int, is_sparse: bool, is_mla: bool = True) -> Case:
    """With the lse of the attention that a layer has run anyway.

    MLA has DeepSeek V3.2's geometry. Megatron's kernels take Qwen's, with an indexer of one head and no ReLU.
    """
    context, rows, indices = _batch(sizes, tokens if is_mla else _QWEN_ROWS, tokens, is_sparse)
    count, kv, keys = len(rows.ends), _cache(context, is_mla), inputs.normal(context, 1, INDEX_DIM)
    if is_mla:
        q, index_q = inputs.normal(count, 128, LATENT_DIM + ROPE_DIM), inputs.normal(count, 64, INDEX_DIM)
    else:
        q, index_q = inputs.normal(count, 24, 256), inputs.normal(count, 1, INDEX_DIM) / INDEX_DIM**0.5
    weights, d_loss = torch.randn(count, 64) / (64 * INDEX_DIM) ** 0.5 if is_mla else None, torch.ones(count)
    attend: Any = keysift.paged_attention if indices is None else partial(keysift.sparse_attention, indices=indices)
    lse, sides = attend(q, kv, rows, return_lse=True)[1], (index_q, keys, q, kv, rows)

    def call() -> tuple[Tensor, ...]:
        loss, _, d_scores = INDEXER_LOSS(*sides, indices, weights, is_mla, None, None, lse)
        wanted = (d_loss, True, True, is_mla)
        if indices is None:
            found = DENSE_LOSS_BACKWARD(*sides, weights, is_mla, None, None, lse, *wanted)
        else:
            found = SCORES_BACKWARD(index_q, keys, rows, indices, weights, is_mla, d_scores, *wanted)
        return loss, *(x for x in found if x is not None)

    def check(found: tuple[Tensor, ...]) -> None:
        loss, d_q, d_keys, *d_weights = found
        for row in (count // 2, count - 1):
            at = reference.visible(rows, row) if indices is None else indices[row, 0].long()
            chosen = torch.cat([reference.read(x, rows, row, at) for x in (kv.k, kv.rope) if x is not None], 2)
            logits = q[row].double().unflatten(0, (chosen.shape[1], -1)) @ chosen.permute(1, 2, 0)
            target = (logits / q.shape[2] ** 0.5).softmax(2).mean((0, 1))
            own = [x[row].double().requires_grad_() for x in (index_q, weights) if x is not None]
            dots = own[0] @ keys[at, 0].double().T
            exact = (target * (target.log() - (own[1] @ dots.relu() if is_mla else dots[0]).log_softmax(0))).sum()
            for actual, expected in zip(
                (d_q, *d_weights, loss), (*torch.autograd.grad(exact, own), exact), strict=True
            ):
                _expect_close(actual[row], expected.detach(), row)
        _expect_balance([(keys, d_keys)], [(index_q, d_q)])

    pairs = int(rows.ends.sum()) if indices is None else indices.numel()
    work = Work(bf16_flops=2 * pairs * (q[0].numel() + 3 * index_q[0].numel()))
    if is_mla or indices is None:
        return Case(Ours(call, check), work=work)
    peer = Peer("Megatron", partial(megatron.sparse_loss, index_q, keys, q, kv.k.data, indices), _same_gradients)
    return Case(Ours(call, check), [peer], work)


def training(sizes: Sizes) -> Iterator[Workload]:
    for tokens in (8192, 32768):
        size = short(sizes.tokens(tokens))
        for heads in (16, 64, 128):
            yield Workload(f"mla backward {size}, {heads} heads", partial(_backward_case, sizes, tokens, heads, True))
        yield Workload(f"gqa backward {size}", partial(_backward_case, sizes, tokens, 24, False))
        yield Workload(f"gqa sparse loss {size}", partial(_loss_case, sizes, tokens, True, False))
        yield Workload(f"mla sparse loss {size}", partial(_loss_case, sizes, tokens, True))
        yield Workload(f"mla dense loss {size}", partial(_loss_case, sizes, tokens, False))
    for tokens in (20000, 65536):  # which the kernels were not tuned on
        name = f"mla backward {short(sizes.tokens(tokens))}, 64 heads"
        yield Workload(name, partial(_backward_case, sizes, tokens, 64, True))
