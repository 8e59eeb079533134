"""Launches the Hopper prefix sum."""

import torch
from torch import Tensor

from keysift.device import nvrtc
from keysift.device.layout import ceil_div
from keysift.scan.plan import Plan, plan_scan
from keysift.scan.tree import tree_nodes

_TYPES = {
    torch.float32: {"FORMAT": "FLOAT32", "ELEMENT": "float", "SUM": "float"},
    torch.bfloat16: {"FORMAT": "BFLOAT16", "ELEMENT": "u16", "SUM": "float"},
    torch.float16: {"FORMAT": "FLOAT16", "ELEMENT": "u16", "SUM": "float"},
    torch.int32: {"FORMAT": "INT32", "ELEMENT": "u32", "SUM": "u32"},
    torch.int64: {"FORMAT": "INT64", "ELEMENT": "u64", "SUM": "u64"},
}
_FAN_IN = 32
_TICKET_WORDS = 32  # the counter has its cache lines to itself
_SHARED_BYTES = 320
TUNE = {"LOAD": "__ldcs", "STORE": "__stcs"}


def _zeros(count: int, device: torch.device) -> Tensor:
    words = torch.empty(count, dtype=torch.int64, device=device)
    nvrtc.kernel("scan/clear.cu", device).launch((ceil_div(count, 256),), 256, 0, 1, True, words=words, count=count)
    return words


def launch(x: Tensor, exclusive: bool, out: Tensor, plan: Plan) -> None:
    (rows, length), size = x.shape, x.element_size()
    tiles = ceil_div(length, plan.tile)
    kernel = nvrtc.kernel(
        "scan/cumsum_ring.cu" if plan.stages else "scan/cumsum.cu",
        x.device,
        THREADS=plan.threads,
        ITEMS=plan.items,
        RESIDENT=plan.resident or min(1024 // plan.threads, 32),
        MODE=plan.mode,
        PAD=plan.pad,
        SLEEP=plan.sleep,
        STAGES=plan.stages,
        CHAINED=tiles > 1,
        **_TYPES[x.dtype],
        **TUNE,
    )
    row_words = tree_nodes(tiles, _FAN_IN) * ceil_div(size, 4) * plan.pad
    scratch = _zeros(_TICKET_WORDS + rows * row_words, x.device) if tiles > 1 else None
    kernel.launch(
        (min(rows * tiles, 132 * plan.resident) if plan.mode & 1 and tiles > 1 else rows * tiles,),
        plan.threads + 32 * plan.stages,
        _SHARED_BYTES + plan.stages * (plan.tile * size + 48 + plan.threads // 4),
        1,
        True,
        x=x,
        out=out,
        x_stride=x.stride(0) * size,
        out_stride=out.stride(0) * size,
        length=length,
        tiles=tiles,
        scratch=scratch,
        tickets=rows * tiles,
        row_words=row_words,
        exclusive=exclusive,
        lookahead=plan.lookahead,
    )


def cumsum(x: Tensor, exclusive: bool, out: Tensor) -> bool:
    plan = plan_scan(*x.shape, x.element_size())
    if plan is not None:
        launch(x, exclusive, out, plan)
    return plan is not None
