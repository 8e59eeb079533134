"""The indexers' loss: `patch`'s options for it, and its way from the layers into a model's `loss`."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from keysift.arguments import expect_number

_IGNORED_LABEL = -100


@dataclass
class Losses:
    """Of one call of a model."""

    sums: list[Tensor] = field(default_factory=list)  # each layer's, over the tokens
    tokens: int = 0


COLLECTING: ContextVar[Losses | None] = ContextVar("collecting", default=None)


def _share_of_step(call: dict[str, Any]) -> Any:
    """To accumulate gradients, `Trainer` counts the labels of a whole step, and only adds up the calls' losses."""
    total, labels = call.get("num_items_in_batch"), call.get("shift_labels")
    if labels is None and call.get("labels") is not None:
        labels = call["labels"][..., 1:]
    return 1 if total is None or labels is None else (labels != _IGNORED_LABEL).sum() / total


class Objective(NamedTuple):
    indexer_loss: float = 0.0  # its weight
    dense_warm_up: bool = False

    def __str__(self) -> str:
        return f"indexer_loss={self.indexer_loss}, dense_warm_up={self.dense_warm_up}"

    def add_to_loss(self, config: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The forward of the model around the decoder."""
        returns_dict = kwargs.pop("return_dict", None)
        token = COLLECTING.set(losses := Losses())
        try:
            output = stock(*args, **kwargs, return_dict=True)
        finally:
            COLLECTING.reset(token)
        if losses.sums:
            device = output[0].device
            mean = sum(each.to(device) for each in losses.sums) / max(losses.tokens, 1)
            share = _share_of_step(kwargs)
            added = self.indexer_loss * mean * (share.to(device) if isinstance(share, Tensor) else share)
            output = type(output)(**{**output, "loss": added + output.get("loss", 0)})
        return output if (config.return_dict if returns_dict is None else returns_dict) else output.to_tuple()


def make_objective(indexer_loss: float, dense_warm_up: bool, scores_tokens: bool, has_head: bool) -> Objective:
    expect_number("indexer_loss", indexer_loss)
    if indexer_loss < 0:
        raise ValueError(f"indexer_loss is {indexer_loss}; it is a weight, and must not be negative")
    if dense_warm_up and not indexer_loss:
        raise ValueError("dense_warm_up is on, but indexer_loss is 0, so the indexers would learn nothing")
    if indexer_loss and not scores_tokens:
        raise ValueError("indexer_loss is given; it needs a model whose indexer scores tokens, as DeepSeek V3.2's does")
    if indexer_loss and not has_head:
        raise ValueError("indexer_loss is given, but model is a bare decoder, which has no loss; patch the whole model")
    return Objective(float(indexer_loss), bool(dense_warm_up))
