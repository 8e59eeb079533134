"""A call that cannot have the gradients asked of it says so, and never drops one in silence."""

import pytest
import torch

import keysift
from scenes import FP8

ROWS, INDICES = keysift.Rows(torch.tensor([3, 8])), torch.tensor([[[0, 2]], [[1, 7]]])


def learnt(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def attend(q=None, kv=None, **options):
    q, kv = learnt(2, 2, 16) if q is None else q, learnt(8, 1, 16) if kv is None else kv
    return keysift.sparse_attention(q, kv, ROWS, INDICES, **options)


REFUSED = {
    "kv.k is quantised": lambda: attend(kv=learnt(8, 1, 16, dtype=FP8)),
    "kv.v is quantised": lambda: attend(
        kv=keysift.KVCache(learnt(8, 1, 16), keysift.Store(torch.ones(8, 1, 16, dtype=torch.int8), learnt(8, 1, 1)))
    ),
    "keys is quantised": lambda: keysift.index_scores(learnt(2, 2, 16), learnt(8, 1, 16, dtype=FP8), ROWS),
    "q is quantised": lambda: keysift.index_scores(learnt(2, 2, 16, dtype=FP8), torch.ones(8, 1, 16), ROWS),
    "out is given": lambda: attend(out=torch.empty(2, 2, 16)),
    "precision is given": lambda: attend(precision="fp8"),
    "mask is given": lambda: keysift.paged_attention(torch.ones(2, 2, 16), torch.ones(8, 1, 16), ROWS, mask=learnt(8)),
    r"q has shape \[3, 2, 16\]": lambda: attend(q=learnt(3, 2, 16)),
    "outs requires a gradient": lambda: keysift.merge_attention(learnt(2, 2, 2, 16), torch.ones(2, 2, 2)),
    "x requires a gradient": lambda: keysift.append(torch.ones(8, 1, 16), learnt(2, 1, 16), ROWS),
    "store requires a gradient": lambda: keysift.append(learnt(8, 1, 16), torch.ones(2, 1, 16), ROWS),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_gradient_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "mistake",
    [
        {"index_q": torch.ones(3, 2, 16)},
        {"index_q": None},
        {"index_keys": torch.ones(8, 2, 16)},
        {"index_keys": torch.ones(9, 1, 16)},
        {"q": torch.ones(2, 4, 16)},
        {"kv": None},
        {"rows": None},
        {"indices": INDICES.expand(2, 2, 2)},
        {"weights": torch.ones(2, 3)},
        {"scale": "1"},
        {"sink": torch.ones(3)},
        {"lse": torch.ones(2, 4).half()},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_mistakes_in_the_loss_are_named(mistake, requires_grad):
    student = {"index_q": torch.ones(2, 2, 16), "index_keys": torch.ones(8, 1, 16), "weights": torch.ones(2, 2)}
    arguments = {name: x.requires_grad_(requires_grad) for name, x in student.items()}
    arguments |= {"q": torch.ones(2, 4, 8), "kv": torch.ones(8, 2, 8), "rows": ROWS, "indices": INDICES}
    assert keysift.indexer_loss(**arguments).shape == (2,)
    with pytest.raises((TypeError, ValueError), match=rf"^{next(iter(mistake))}\b"):
        keysift.indexer_loss(**arguments | mistake)


def test_rows_that_move_before_the_backward():
    rows = keysift.Rows(torch.tensor([3, 8]))
    out = keysift.sparse_attention(learnt(2, 2, 16), learnt(8, 1, 16), rows, INDICES)
    rows.ends -= 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative():
    q = learnt(2, 2, 16)
    (gradient,) = torch.autograd.grad(attend(q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_a_store_that_begins_to_require_a_gradient_gets_one():
    q, store = torch.randn(2, 2, 16), keysift.Store(torch.randn(8, 1, 16))
    assert not attend(q, store).requires_grad
    store.data.requires_grad_()
    attend(q, store).sum().backward()
    assert store.data.grad.any()
