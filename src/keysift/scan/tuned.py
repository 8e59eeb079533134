"""The Hopper prefix sum."""

from dataclasses import dataclass

import torch

from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Declined, Program
from keysift.scan.job import Scan
from keysift.scan.plan import plan_scan, tree_nodes
from keysift.sizes import ceil_div

_TYPES = {
    torch.float32: ("FLOAT32", "float", "float"),
    torch.bfloat16: ("BFLOAT16", "u16", "float"),
    torch.float16: ("FLOAT16", "u16", "float"),
    torch.int32: ("INT32", "u32", "u32"),
    torch.int64: ("INT64", "u64", "u64"),
}
_FAN_IN = 32
_TICKET_WORDS = 32  # the counter has its cache lines to itself
_NODE_WORDS = 4  # as in tree.cuh
_SHARED_BYTES = 512


class ClearConfig(FromAmpere):
    source = "scan/clear.cu"


@dataclass(frozen=True)
class CumsumConfig(FromAmpere):
    source = "scan/cumsum.cu"
    format: str
    element: str
    sum: str
    threads: int
    items: int
    resident: int
    clustered: bool
    chained: bool


def cumsum(program: Program, job: Scan) -> None:
    x, exclusive, out = job
    (rows, length), size = x.shape, x.dtype.itemsize
    plan = plan_scan(program.gpu, rows, program.length, size)
    if plan is None:
        raise Declined(f"x has {rows} rows of {length}, which is too many for a block each")
    tiles, scratch = ceil_div(length, plan.tile), None
    row_words = tree_nodes(tiles, _FAN_IN) * _NODE_WORDS
    if plan.chained:
        scratch = program.scratch((_TICKET_WORDS + rows * row_words,), torch.int64)
        program.launch(ClearConfig(), (ceil_div(scratch.numel(), 256),), 256, words=scratch, count=scratch.numel())
    program.launch(
        CumsumConfig(*_TYPES[x.dtype], plan.threads, plan.items, plan.resident, plan.cluster > 1, plan.chained),
        (rows * tiles,),
        plan.threads,
        _SHARED_BYTES,
        plan.cluster,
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
