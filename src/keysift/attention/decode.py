"""Sparse GQA attention and dense GQA decode on Hopper, over 16-bit, fp8 and int8 stores."""

import torch

from keysift.arguments import FP8
from keysift.attention.job import Attention
from keysift.attention.plan import plan_decode, plan_splits, invariant_span
from keysift.attention.splits import can_write, destination, floats_struct
from keysift.device.backend import gpu
from keysift.device.layout import ceil_div, is_aligned
from keysift.device.lookup import pieces
from keysift.device.nvrtc import ints, kernel
from keysift.device.paging import rows_struct, strided_struct
from keysift.store import Tokens

# As in decode_stream.cuh and decode_math.cuh.
_STORED = {torch.float16: 0, torch.bfloat16: 0, torch.int8: 1, FP8: 2}
_THREADS = 128
_HEADS = 16
_LEAST_SPAN = 64
TUNE = {}


def _format(store: Tokens) -> tuple[object, ...]:
    return store.data.dtype, store.dim, store.groups, None if store.scale is None else store.scale.dtype


def _is_readable(store: Tokens) -> bool:
    size, scale = store.data.element_size(), store.scale
    if size == 4 or store.dim > 256 or store.dim * size % 128 or not 0 < store.data.shape[0] < 1 << 31:
        return False
    scales_fit = scale is None or (
        size == 1 and (store.groups == 1 or (store.groups in (2, 4) and scale.stride(-1) == 1))
    )
    return scales_fit and is_aligned(store.data)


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
        and is_aligned(job.q)
        and can_write(job.result)
    )


def attend(job: Attention) -> bool:
    k, v, indices = job.k, job.v, job.indices
    if v is None or not _is_covered(job, v):
        return False
    facts, (count, heads, dim) = gpu(job.q.device), job.q.shape
    plan = plan_decode(facts, dim, k.data.element_size(), **TUNE)
    q = floats_struct(job.q)
    decode = kernel(
        "attention/decode.cu",
        job.q.device,
        DIM=dim,
        STORED=_STORED[k.data.dtype],
        OPERAND="Operand::bf16" if k.data.dtype == torch.bfloat16 else "Operand::f16",
        QUERY_FORMAT=q[1],
        GROUPS=k.groups,
        HALF_SCALES=k.scale is not None and k.scale.dtype == torch.float16,
        SPARSE=indices is not None,
        SOFTCAP=job.softcap is not None,
        STAGES=plan.stages,
        BLOCKS=plan.blocks,
        SHARED_BYTES=plan.shared_bytes,
    )
    group = heads // k.heads
    programs = k.heads * ceil_div(group, _HEADS)
    length = job.rows.limit if indices is None else indices.shape[2]
    span = invariant_span(indices is not None) if job.batch_invariant else 0
    slots = plan.blocks * facts.multiprocessors
    splits = plan_splits(slots, count, count * programs, length, _LEAST_SPAN, heads * (dim + 1) * 4, span)
    parts = max(splits.count, 2) if splits.merged else 1
    for part in pieces(count, splits.rows):
        piece = job if splits.rows == count else job.cut(part)
        with destination(piece.result, parts) as result:
            decode.launch(
                (piece.rows.size * programs * parts,),
                _THREADS,
                plan.shared_bytes,
                1,
                True,
                rows=rows_struct(piece.rows, k),
                keys=strided_struct(k.data) + strided_struct(k.scale),
                values=strided_struct(v.data) + strided_struct(v.scale),
                q=q if piece is job else floats_struct(piece.q),
                indices=ints(piece.indices),
                index_row_stride=0 if indices is None else indices.stride(0),
                index_head_stride=0 if indices is None or indices.shape[1] == 1 else indices.stride(1),
                width=length,
                kv_heads=k.heads,
                group=group,
                head_tiles=programs // k.heads,
                splits=parts,
                span=splits.span,
                scale=job.scale,
                softcap=job.softcap or 0.0,
                result=result,
            )
    return True
