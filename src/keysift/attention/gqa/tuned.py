"""Sparse GQA attention and dense GQA decode on Hopper, over 16-bit, fp8 and int8 stores."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from keysift.arguments import FP8
from keysift.attention.gqa.plan import SET_QUERIES, DecodePlan, kept_tokens, plan_balanced, plan_decode
from keysift.attention.job import Attention
from keysift.attention.plan import invariant_splits
from keysift.attention.segments import SegmentsConfig, draft_rows, is_read_once, segments
from keysift.attention.splits import FORMATS, floats_struct, require_operands
from keysift.buffer import Buffer
from keysift.device.struct_args import RowsConfig, element_bytes, rows_struct, strided_struct
from keysift.formats import UE8M0
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Length, Program, require
from keysift.sizes import ceil_div, pieces
from keysift.store import Tokens

# As in stream.cuh and math.cuh.
_STORED = {torch.float16: 0, torch.bfloat16: 0, torch.int8: 1, FP8: 2}
_MOST_RUN_QUERIES = 48  # of one KV head


@dataclass(frozen=True)
class DecodeConfig(FromAmpere):
    source = "attention/gqa/decode.cu"
    rows: RowsConfig
    segments: SegmentsConfig
    head_major: bool
    dim: int
    group: int  # query heads of one KV head
    stored: int
    operand: str
    query_format: int
    out_format: int
    gate_format: int  # -1 with no gate
    groups: int  # scales to a vector
    half_scales: bool
    fixed_scales: bool
    copies_scales: bool
    warps: int
    sets: int
    index_bytes: int  # 0 for dense attention
    index_block: int
    done_rows: int  # 0 unless some are `Done`
    softcap: bool
    stages: int
    paced: bool
    blocks: int
    cluster: int
    shared_bytes: int


class Done(NamedTuple):
    """What another kernel has attended to, among at most `MOST_ROWS` rows."""

    flags: Buffer  # contiguous int32 [stretches, KV heads]
    rows: int  # in a stretch


def _has_one_scale(store: Tokens) -> bool:
    """Whether all tokens of a head share it, and not only those of a page."""
    return store.scale is not None and not any(store.scale.strides[:-2])


def _can_copy_scales(store: Tokens) -> bool:
    """Whether a token's scales make one aligned piece that `cp.async` can take."""
    size = store.format.scale_bytes
    return store.scale is not None and size >= 4 and store.scale.is_aligned(size) and not _has_one_scale(store)


def _require_covered(job: Attention) -> None:
    require(job.v is not None and job.rope is None)
    shares_keys = job.k.data.dtype.itemsize == 2 and draft_rows(job) * job.q.shape[1] < _MOST_RUN_QUERIES * job.k.heads
    require(draft_rows(job) == 1 or shares_keys)
    form, size = job.k.format, job.k.data.dtype.itemsize
    require(form == job.values.format, f"kv.k holds {form} and kv.v {job.values.format}, but must agree")
    dims, groups = ((128, 256), (0, 1, 2, 4)) if size == 1 else ((64, 128, 256), (0,))
    require(
        size < 4 and form.dim in dims and form.groups in groups,
        f"kv holds {form}, and the tuned GQA needs a dim of 64, 128 or 256 in 16 bits, "
        "or of 128 or 256 in 8 bits with 1, 2 or 4 scales",
    )
    require(form.scale_dtype != UE8M0, "kv has e8m0 scales, and the tuned GQA needs float32 or float16 ones")
    adjacent = all(x.scale is None or x.scale.stride(-1) == 1 for x in (job.k, job.values))
    require(form.groups < 2 or adjacent, "the scales of a vector in kv are not adjacent")
    # bfloat16 products would be coarser than any other q.
    require(form.dtype != torch.bfloat16 or job.q.dtype == torch.bfloat16, "kv is bfloat16, and q is not")
    require(job.q.shape[1] < 1 << 16, "q has 65536 heads or more")
    require_operands(job)


def _plan(program: Program, job: Attention) -> DecodePlan:
    k, indices, (count, heads, dim) = job.k, job.indices, job.q.shape
    shape = (k.heads, heads // k.heads, dim, k.data.dtype.itemsize)
    length = program.length if indices is None else Length(job.source.width)
    if job.batch_invariant:
        return plan_decode(program.gpu, count, *shape, length, invariant_splits(indices is not None))
    if indices is None and (plan := plan_balanced(program.gpu, count, draft_rows(job), *shape, length)):
        return plan
    require(draft_rows(job) == 1)
    return plan_decode(program.gpu, count, *shape, length, 0)


def attend(program: Program, job: Attention, done: Done | None = None) -> None:
    _require_covered(job)
    k, v, indices, (count, heads, dim) = job.k, job.values, job.indices, job.q.shape
    form, group, run_rows, plan = k.format, heads // k.heads, draft_rows(job), _plan(program, job)
    parts, out, gate = plan.splits // plan.cluster, job.result.out, job.result.gate
    require(done is None or plan.splits == 1)  # a merge would write every row
    query_tiles, is_balanced = ceil_div(run_rows * group, SET_QUERIES * plan.sets), plan.balance is not None
    read_once = is_balanced and is_read_once(program.gpu, job, run_rows, query_tiles)
    config = DecodeConfig(
        RowsConfig.of(job.rows),
        SegmentsConfig(is_balanced, run_rows, read_once, plan.step_tokens),
        head_major=plan.head_major,
        dim=dim,
        group=group,
        stored=_STORED[form.dtype],
        operand="Operand::bf16" if form.dtype == torch.bfloat16 else "Operand::f16",
        query_format=FORMATS[job.q.dtype],
        out_format=FORMATS[out.dtype if parts == 1 else torch.float32],
        gate_format=-1 if gate is None or parts > 1 else FORMATS[gate.dtype],
        groups=form.groups,
        half_scales=form.scale_dtype == torch.float16,
        fixed_scales=_has_one_scale(k) and _has_one_scale(v),
        copies_scales=_can_copy_scales(k) and _can_copy_scales(v),
        warps=plan.warps,
        sets=plan.sets,
        index_bytes=element_bytes(indices),
        index_block=job.block_size,
        done_rows=0 if done is None else done.rows,
        softcap=job.softcap is not None,
        stages=plan.stages,
        paced=indices is not None and plan.is_paced,
        blocks=plan.blocks,
        cluster=plan.cluster,
        shared_bytes=plan.shared_bytes,
    )
    head_tiles, gate_size = k.heads * query_tiles, element_bytes(gate)
    for piece in map(job.cut, pieces(count, plan.rows)):
        gate, size = piece.result.gate, piece.rows.size
        grid = (plan.splits, *((size, head_tiles) if plan.head_major else (head_tiles, size)))
        with segments(program, piece.result, parts, plan.balance, run_rows) as destinations:
            program.launch(
                config,
                (head_tiles, plan.balance.shares) if plan.balance else grid,
                32 * plan.warps,
                plan.shared_bytes,
                plan.cluster,
                done is not None,
                rows=rows_struct(piece.rows, k),
                indices=piece.indices,
                index_row_stride=indices and indices.stride(0),
                index_head_stride=0 if indices is None or indices.shape[1] == 1 else indices.stride(1),
                width=job.rows.limit if indices is None else job.source.width,
                q=floats_struct(piece.q),
                scale=job.scale,
                softcap=job.softcap or 0.0,
                keys=strided_struct(k.data) + strided_struct(k.scale),
                values=strided_struct(v.data) + strided_struct(v.scale),
                segments=destinations,
                kept_steps=kept_tokens(k.heads, dim, k.data.dtype.itemsize) // plan.step_tokens,
                gate_ahead=gate,
                gate_row_bytes=gate and gate.stride(0) * gate_size,
                gate_head_bytes=gate and gate.stride(1) * gate_size,
                gate_bytes=dim * gate_size,
                done=done and done.flags,
            )
