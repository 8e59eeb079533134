"""MLA on Hopper: latents of 512 values that are both keys and values, and 64 rope dimensions."""

from dataclasses import dataclass

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention
from keysift.attention.mla.plan import TILE, WIDE, plan_mla, rows_in_last_wave
from keysift.attention.mla.staging import staged
from keysift.attention.segments import SegmentsConfig, draft_rows, segments
from keysift.attention.softmax import SoftmaxConfig, scaling_struct
from keysift.attention.splits import floats_struct, require_operands, result_struct
from keysift.device.struct_args import (
    RowsConfig,
    element_bytes,
    matrix_struct,
    require_aligned,
    rows_struct,
    strided_struct,
)
from keysift.formats import Format
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Length, Program, Struct, require
from keysift.sizes import ceil_div, pieces

_VECTOR_BYTES = 2 * (512 + 64)
_QUANTISED = Format(FP8, 512, 4, torch.float32)


@dataclass(frozen=True)
class _LatentsConfig(Config):
    rows: RowsConfig
    softmax: SoftmaxConfig
    segments: SegmentsConfig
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


class Fp8Config(_LatentsConfig):
    source = "attention/mla/mla_fp8.cu"


def _require_covered(job: Attention) -> None:
    q, k, rope = job.q, job.k, job.rope
    require(job.v is None or rope is not None)
    require(job.v is None and rope is not None, "kv must have either v or rope for a tuned kernel, and not both")
    assert rope is not None
    require(k.heads == 1, f"kv has {k.heads} heads, and the tuned MLA takes 1")
    SoftmaxConfig.of(job)
    plain = Format(q.dtype, 512)
    require(k.format in (plain, _QUANTISED), f"kv.k holds {k.format}, and the tuned MLA needs {plain} or {_QUANTISED}")
    wanted = plain._replace(dim=64)
    require(rope.format == wanted, f"kv.rope holds {rope.format}, and the tuned MLA needs {wanted}")
    require(k.scale is None or k.scale.stride(-1) == 1, "the four scales of a token in kv.k are not adjacent")
    require_aligned("kv.k.scale", k.scale)
    require_operands(job)


def _operands(job: Attention, parts: int) -> dict[str, Struct]:
    assert job.rope is not None
    width = 0 if job.indices is None else job.indices.shape[2]  # a dense row is shared out by its own length
    latents = (
        *rows_struct(job.rows, job.k),
        *matrix_struct(job.indices),
        width,
        parts,
        max(ceil_div(ceil_div(width, TILE), parts) * TILE, 1),
        *strided_struct(job.k.data),
        *strided_struct(job.k.scale),
        *strided_struct(job.rope.data),
    )
    return {"latents": latents, "q": floats_struct(job.q), "scaling": (scaling_struct(job),)}


def _attend_in_16_bits(program: Program, job: Attention) -> None:
    (count, heads, _), indices, quantised = job.q.shape, job.indices, job.k.scale is not None
    length, drafts = (program.length, draft_rows(job)) if indices is None else (Length(indices.shape[2]), None)
    plan = plan_mla(program.gpu, count, heads, length, quantised, job.batch_invariant, drafts)
    block, parts, cluster, balance, run_rows = plan
    cutting = SegmentsConfig(balance is not None, run_rows)
    shared = (RowsConfig.of(job.rows), SoftmaxConfig.of(job), cutting, element_bytes(indices), quantised)
    config: Config
    if block == WIDE:
        config, threads, shared_bytes = WideConfig(*shared, paired=cluster == 2), 384, 227 << 10
    else:
        config, threads, shared_bytes = NarrowConfig(*shared, heads=block), 256, (TILE + block) * _VECTOR_BYTES + 1024
    query_blocks = ceil_div(run_rows * heads, block)
    grid = (query_blocks, balance.shares) if balance else (count * parts * query_blocks,)
    with segments(program, job.result, parts // cluster, balance, run_rows) as destinations:
        program.launch(config, grid, threads, shared_bytes, cluster, **_operands(job, parts), segments=destinations)


def _attend_in_fp8(program: Program, job: Attention) -> None:
    count, heads, _ = job.q.shape
    shared = (RowsConfig.of(job.rows), SoftmaxConfig.of(job), SegmentsConfig(False, 1), element_bytes(job.indices))
    config, grid = Fp8Config(*shared, quantised=False), (count * ceil_div(heads, WIDE),)
    program.launch(config, grid, 384, 227 << 10, **_operands(job, 1), result=result_struct(job.result))


def attend(program: Program, job: Attention) -> None:
    _require_covered(job)
    count, heads, _ = job.q.shape
    # Up to 16 heads are bound by their reads, which codes halve.
    is_prefill = heads > 16 and count >= program.gpu.multiprocessors
    is_plain = job.softcap is None and job.result.gate is None and job.result.out.dtype == job.q.dtype
    if is_prefill and is_plain and job.allows_fp8 and (coded := staged(program, job, to_codes=True)):
        return _attend_in_fp8(program, coded)
    if is_prefill and job.k.scale is not None:
        job = staged(program, job, to_codes=False) or job
    width = 0 if job.indices is None or job.batch_invariant else job.indices.shape[2]
    last = rows_in_last_wave(program.gpu, count, heads, width, job.k.scale is not None)
    for part in pieces(count, count - last):
        _attend_in_16_bits(program, job.cut(part))
