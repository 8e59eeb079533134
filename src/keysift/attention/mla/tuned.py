"""MLA on Hopper: latents of 512 values that are both keys and values, and 64 rope dimensions."""

import functools
from typing import NamedTuple

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention
from keysift.attention.softmax import build_options, scaling_struct
from keysift.attention.splits import destination, floats_struct
from keysift.device.backend import Gpu, gpu
from keysift.device.layout import ceil_div, ceil_pow2, is_aligned
from keysift.device.nvrtc import kernel
from keysift.device.struct_args import is_addressable, matrix_struct, rows_form, rows_struct, strided_struct

_TILE = 64
_WIDE = 64
_VECTOR_BYTES = 2 * (512 + 64)


class Plan(NamedTuple):
    heads: int  # in one block: 64 for mla_wide.cu, and 8, 16 or 32 for mla_narrow.cu
    parts: int  # into which each row's tokens are split
    cluster: int = 1  # 2 if pairs of parts merge inside mla_wide.cu


@functools.lru_cache(1024)
def plan(device: Gpu, rows: int, heads: int, width: int, quantised: bool, batch_invariant: bool) -> Plan:
    """`width` is the most tokens that a row attends to."""
    # With 32 heads, the narrow kernel has no registers left for a tile of codes.
    block = max(ceil_pow2(heads), 8) if heads <= (16 if quantised else 32) else _WIDE
    if batch_invariant:
        return Plan(block, 1)
    tiles = max(ceil_div(width, _TILE), 1)
    if block > 16 and rows * ceil_div(heads, 16) * tiles <= device.multiprocessors:
        block = 16
    slots = device.multiprocessors * (1 if block == _WIDE else 2)
    parts = max(min(slots // (rows * ceil_div(heads, block)), tiles), 1)
    parts = ceil_div(tiles, ceil_div(tiles, parts))
    return Plan(block, parts, 2 if block == _WIDE and parts % 2 == 0 else 1)


def _takes(job: Attention) -> bool:
    q, k, rope = job.q, job.k, job.rope
    if job.v is not None or rope is None or job.mask is not None:
        return False
    if job.indices is not None and not job.indices.shape[2]:
        return False
    if (k.heads, k.dim, rope.dim, rope.groups, rope.data.dtype) != (1, 512, 64, 0, q.dtype):
        return False
    if k.scale is None:
        readable = k.data.dtype == q.dtype
    else:
        described = (k.data.dtype, k.scale.dtype, k.groups, k.scale.stride(-1))
        readable = described == (FP8, torch.float32, 4, 1) and is_aligned(k.scale)
    return readable and is_addressable(job.rows, k, rope) and is_aligned(k.data) and is_aligned(rope.data)


def attend(job: Attention) -> bool:
    if not _takes(job) or (options := build_options(job)) is None:
        return False
    assert job.rope is not None
    q, k, indices = job.q, job.k, job.indices
    count, heads, _ = q.shape
    width = job.rows.limit if indices is None else indices.shape[2]
    block, parts, cluster = plan(gpu(q.device), count, heads, width, k.scale is not None, job.batch_invariant)
    options |= rows_form(job.rows) | {
        "INDEX_BYTES": 0 if indices is None else indices.element_size(),
        "QUANTISED": k.scale is not None,
    }
    if block == _WIDE:
        built = kernel("attention/mla/mla_wide.cu", q.device, PAIRED=cluster == 2, **options)
        threads, shared_bytes = 384, 227 << 10
    else:
        built = kernel("attention/mla/mla_narrow.cu", q.device, HEADS=block, **options)
        threads, shared_bytes = 256, (_TILE + block) * _VECTOR_BYTES + 1024
    latents = (
        *rows_struct(job.rows, k),
        *matrix_struct(indices),
        width,
        parts,
        ceil_div(ceil_div(width, _TILE), parts) * _TILE,
        *strided_struct(k.data),
        *strided_struct(k.scale),
        *strided_struct(job.rope.data),
    )
    grid = (count * parts * ceil_div(heads, block),)
    with destination(job.result, parts // cluster) as result:
        fields = {"latents": latents, "q": floats_struct(q), "scaling": scaling_struct(job), "result": result}
        built.launch(grid, threads, shared_bytes, cluster, True, **fields)
    return True
