"""MLA on Hopper: latents of 512 values that are both keys and values, and 64 rope dimensions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention
from keysift.attention.softmax import SoftmaxConfig, scaling_struct
from keysift.attention.splits import destination, floats_struct, require_operands
from keysift.device.struct_args import (
    RowsConfig,
    element_bytes,
    matrix_struct,
    require_aligned,
    rows_struct,
    strided_struct,
)
from keysift.formats import Format
from keysift.runtime.backend import Gpu
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Length, Program, require
from keysift.sizes import ceil_div, ceil_pow2

_TILE = 64
_WIDE = 64
_VECTOR_BYTES = 2 * (512 + 64)
_QUANTISED = Format(FP8, 512, 4, torch.float32)


@dataclass(frozen=True)
class _LatentsConfig(Config):
    rows: RowsConfig
    softmax: SoftmaxConfig
    index_bytes: int  # 0 for dense attention
    quantised: bool


@dataclass(frozen=True)
class WideConfig(_LatentsConfig):
    source = "attention/mla/mla_wide.cu"
    paired: bool


@dataclass(frozen=True)
class NarrowConfig(_LatentsConfig):
    source = "attention/mla/mla_narrow.cu"
    heads: int


class Plan(NamedTuple):
    heads: int  # in one block: 64 for mla_wide.cu, and 8, 16 or 32 for mla_narrow.cu
    parts: int  # into which each row's tokens are split
    cluster: int = 1  # 2 if pairs of parts merge inside mla_wide.cu


def plan(device: Gpu, rows: int, heads: int, width: Length, quantised: bool, batch_invariant: bool) -> Plan:
    """`width` is the most tokens that a row attends to."""
    # With 32 heads, the narrow kernel has no registers left for a tile of codes.
    block = max(ceil_pow2(heads), 8) if heads <= (16 if quantised else 32) else _WIDE
    if batch_invariant:
        return Plan(block, 1)

    def tiles_over(count: int, most: int) -> int:
        return width.ask(lambda n: min(max(ceil_div(n, _TILE * count), 1), most))

    narrow_tiles = device.multiprocessors // (rows * ceil_div(heads, 16))
    if block > 16 and tiles_over(1, narrow_tiles + 1) <= narrow_tiles:
        block = 16
    slots = device.multiprocessors * (1 if block == _WIDE else 2)
    parts = tiles_over(1, max(slots // (rows * ceil_div(heads, block)), 1))
    # Fewer parts may do with as many tiles in each. From `parts` tiles in each on, they never do.
    if (each := tiles_over(parts, parts)) < parts:
        parts = tiles_over(each, parts)
    return Plan(block, parts, min(2, device.largest_cluster) if block == _WIDE and parts % 2 == 0 else 1)


def attend(program: Program, job: Attention) -> None:
    q, k, rope, indices = job.q, job.k, job.rope, job.indices
    require(job.v is None or rope is not None)
    require(job.v is None and rope is not None, "kv must have either v or rope for a tuned kernel, and not both")
    assert rope is not None
    require(k.heads == 1, f"kv has {k.heads} heads, and the tuned MLA takes 1")
    softmax, plain = SoftmaxConfig.of(job), Format(q.dtype, 512)
    require(k.format in (plain, _QUANTISED), f"kv.k holds {k.format}, and the tuned MLA needs {plain} or {_QUANTISED}")
    wanted = plain._replace(dim=64)
    require(rope.format == wanted, f"kv.rope holds {rope.format}, and the tuned MLA needs {wanted}")
    require(k.scale is None or k.scale.stride(-1) == 1, "the four scales of a token in kv.k are not adjacent")
    require_aligned("kv.k.scale", k.scale)
    require_operands(job)

    count, heads, _ = q.shape
    length = program.length if indices is None else Length(indices.shape[2])
    block, parts, cluster = plan(program.gpu, count, heads, length, k.scale is not None, job.batch_invariant)
    shared = (RowsConfig.of(job.rows), softmax, element_bytes(indices), k.scale is not None)
    config: Config
    if block == _WIDE:
        config, threads, shared_bytes = WideConfig(*shared, paired=cluster == 2), 384, 227 << 10
    else:
        config, threads, shared_bytes = NarrowConfig(*shared, heads=block), 256, (_TILE + block) * _VECTOR_BYTES + 1024
    width = 0 if indices is None else indices.shape[2]  # a dense row is shared out by its own length
    latents = (
        *rows_struct(job.rows, k),
        *matrix_struct(indices),
        width,
        parts,
        ceil_div(ceil_div(width, _TILE), parts) * _TILE,
        *strided_struct(k.data),
        *strided_struct(k.scale),
        *strided_struct(rope.data),
    )
    grid = (count * parts * ceil_div(heads, block),)
    with destination(program, job.result, parts // cluster) as result:
        fields = {"latents": latents, "q": floats_struct(q), "scaling": (scaling_struct(job),), "result": result}
        program.launch(config, grid, threads, shared_bytes, cluster, **fields)
