"""Sparse GQA attention and dense GQA decode on Hopper, over 16-bit, fp8 and int8 stores."""

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention
from keysift.attention.plan import invariant_splits, plan_decode
from keysift.attention.splits import FORMATS, can_write, destination, floats_struct
from keysift.device.backend import gpu
from keysift.device.layout import ceil_div, is_aligned
from keysift.device.lookup import pieces
from keysift.device.nvrtc import kernel
from keysift.device.struct_args import is_addressable, rows_form, rows_struct, strided_struct
from keysift.store import Tokens

# As in stream.cuh and math.cuh.
_STORED = {torch.float16: 0, torch.bfloat16: 0, torch.int8: 1, FP8: 2}
_HEADS = 16


def _format(store: Tokens) -> tuple[object, ...]:
    return store.data.dtype, store.dim, store.groups, None if store.scale is None else store.scale.dtype


def _is_readable(store: Tokens) -> bool:
    size, scale = store.data.element_size(), store.scale
    if size == 4 or store.dim not in (64, 128, 256) or store.dim * size % 128:
        return False
    scales_fit = scale is None or (
        size == 1 and (store.groups == 1 or (store.groups in (2, 4) and scale.stride(-1) == 1))
    )
    return scales_fit and is_aligned(store.data)


def _has_one_scale(store: Tokens) -> bool:
    """Whether all tokens of a head share it, and not only those of a page."""
    return store.scale is not None and not any(store.scale.stride()[:-2])


def _can_copy_scales(store: Tokens) -> bool:
    """Whether a token's scales make one aligned piece that `cp.async` can take."""
    size = 0 if store.scale is None else store.groups * store.scale.element_size()
    return store.scale is not None and size >= 4 and is_aligned(store.scale, size) and not _has_one_scale(store)


def _is_covered(job: Attention, v: Tokens) -> bool:
    return (
        job.rope is None
        and job.mask is None
        and (job.indices is not None or job.rows.query_length == 1 or job.batch_invariant)
        # bfloat16 products would be coarser than any other q.
        and (v.data.dtype != torch.bfloat16 or job.q.dtype == torch.bfloat16)
        and _format(job.k) == _format(v)
        and _is_readable(job.k)
        and _is_readable(v)
        and is_addressable(job.rows, job.k, v)
        and (job.indices is None or job.indices.shape[2] > 0)
        and job.q.shape[1] < 1 << 16
        and is_aligned(job.q)
        and can_write(job.result)
    )


def attend(job: Attention) -> bool:
    k, v, indices = job.k, job.v, job.indices
    if v is None or not _is_covered(job, v):
        return False
    (count, heads, dim), device = job.q.shape, job.q.device
    group, length = heads // k.heads, job.rows.limit if indices is None else indices.shape[2]
    fixed_splits = invariant_splits(indices is not None) if job.batch_invariant else 0
    plan = plan_decode(gpu(device), count, k.heads, group, dim, k.data.element_size(), length, fixed_splits)
    parts, out, gate = plan.splits // plan.cluster, job.result.out, job.result.gate
    decode = kernel(
        "attention/gqa/decode.cu",
        device,
        **rows_form(job.rows),
        HEAD_MAJOR=plan.head_major,
        DIM=dim,
        GROUP=group,
        STORED=_STORED[k.data.dtype],
        OPERAND="Operand::bf16" if k.data.dtype == torch.bfloat16 else "Operand::f16",
        QUERY_FORMAT=FORMATS[job.q.dtype],
        OUT_FORMAT=FORMATS[out.dtype if parts == 1 else torch.float32],
        GATE_FORMAT=-1 if gate is None or parts > 1 else FORMATS[gate.dtype],
        GROUPS=k.groups,
        HALF_SCALES=k.scale is not None and k.scale.dtype == torch.float16,
        FIXED_SCALES=_has_one_scale(k) and _has_one_scale(v),
        COPIES_SCALES=_can_copy_scales(k) and _can_copy_scales(v),
        WARPS=plan.warps,
        INDEX_BYTES=0 if indices is None else indices.element_size(),
        SOFTCAP=job.softcap is not None,
        STAGES=plan.stages,
        PACED=indices is not None and plan.is_paced,
        BLOCKS=plan.blocks,
        CLUSTER=plan.cluster,
        SHARED_BYTES=plan.shared_bytes,
    )
    for part in pieces(count, plan.rows):
        piece = job if plan.rows == count else job.cut(part)
        gate, size, head_tiles = piece.result.gate, piece.rows.size, k.heads * ceil_div(group, _HEADS)
        gate_size = 0 if gate is None else gate.element_size()
        with destination(piece.result, parts) as result:
            decode.launch(
                (plan.splits, *((size, head_tiles) if plan.head_major else (head_tiles, size))),
                32 * plan.warps,
                plan.shared_bytes,
                plan.cluster,
                True,
                rows=rows_struct(piece.rows, k),
                indices=piece.indices,
                index_row_stride=0 if indices is None else indices.stride(0),
                index_head_stride=0 if indices is None or indices.shape[1] == 1 else indices.stride(1),
                width=length,
                q=floats_struct(piece.q),
                scale=job.scale,
                softcap=job.softcap or 0.0,
                keys=strided_struct(k.data) + strided_struct(k.scale),
                values=strided_struct(v.data) + strided_struct(v.scale),
                result=result,
                gate_ahead=gate,
                gate_row_bytes=0 if gate is None else gate.stride(0) * gate_size,
                gate_head_bytes=0 if gate is None else gate.stride(1) * gate_size,
                gate_bytes=dim * gate_size,
            )
    return True
