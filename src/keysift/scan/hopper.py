"""Launches the Hopper prefix sum."""

import torch
from torch import Tensor

from keysift.device import nvrtc
from keysift.device.layout import ceil_div
from keysift.recording import new_tensor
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
_NODE_WORDS = 4  # as in tree.cuh
_SHARED_BYTES = 512


def _zeros(count: int, device: torch.device) -> Tensor:
    words = new_tensor((count,), torch.int64, device)
    nvrtc.kernel("scan/clear.cu", device).launch((ceil_div(count, 256),), 256, 0, 1, True, words=words, count=count)
    return words


def launch(x: Tensor, exclusive: bool, out: Tensor, plan: Plan) -> None:
    (rows, length), size = x.shape, x.element_size()
    tiles = ceil_div(length, plan.tile)
    chained = tiles > plan.cluster
    kernel = nvrtc.kernel(
        "scan/cumsum.cu",
        x.device,
        THREADS=plan.threads,
        ITEMS=plan.items,
        RESIDENT=plan.resident,
        CLUSTERED=plan.cluster > 1,
        CHAINED=chained,
        **_TYPES[x.dtype],
    )
    row_words = tree_nodes(tiles, _FAN_IN) * _NODE_WORDS
    scratch = _zeros(_TICKET_WORDS + rows * row_words, x.device) if chained else None
    kernel.launch(
        (rows * tiles,),
        plan.threads,
        _SHARED_BYTES,
        plan.cluster,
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
    plan = plan_scan(x.shape[0], x.shape[1], x.element_size())
    if plan is not None:
        launch(x, exclusive, out, plan)
    return plan is not None
