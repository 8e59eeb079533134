"""`cumsum`."""

import torch
from torch import Tensor

from keysift.arguments import FLOATS, INTEGERS, expect_tensor, output
from keysift.device.backend import dispatch
from keysift.device.operator import operator
from keysift.device.replay import replayed


def _scan(x: Tensor, exclusive: bool, out: Tensor) -> None:
    if not x.numel():
        return
    rows = x.reshape(-1, x.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    direct = out.ndim <= 2 or out.is_contiguous()
    result = out.view(rows.shape) if direct else torch.empty(rows.shape, dtype=x.dtype, device=x.device)
    dispatch("scan", "cumsum", x.device, rows, exclusive, result)
    if not direct:
        out.copy_(result.view(out.shape))


@operator("out")
def _cumsum(x: Tensor, exclusive: bool, out: Tensor) -> None:
    _scan(x, exclusive, out)


@operator("x")
def _cumsum_in_place(x: Tensor, exclusive: bool) -> None:
    _scan(x, exclusive, x)


@replayed
def cumsum(x: Tensor, *, exclusive: bool = False, out: Tensor | None = None) -> Tensor:
    """Prefix sums along the last axis, in `x`'s dtype, with the same bits on every run.

    Args:
        x: float32, float16, bfloat16, int32 or int64. Half types add up in float32; integers wrap around.
        exclusive: leave each element out of its own sum.
        out: where to write. It may be `x`, but must not overlap it otherwise.
    """
    expect_tensor("x", x, FLOATS + INTEGERS, None)
    if x.ndim == 0:
        raise ValueError("x has shape []; it must have at least one axis")
    out = output(out, (x.dtype,), x.shape, x.device)
    if out is x:
        _cumsum_in_place(x, bool(exclusive))
    else:
        _cumsum(x, bool(exclusive), out)
    return out
