"""Dense attention on Hopper for rows that come many to a sequence, over 16-bit keys and values."""

import functools
from typing import NamedTuple

from keysift.attention.job import Attention
from keysift.attention.softmax import build_options, scaling_struct
from keysift.attention.splits import destination, floats_struct
from keysift.device.backend import Gpu, gpu
from keysift.device.layout import ceil_div, is_aligned
from keysift.device.nvrtc import kernel
from keysift.device.struct_args import is_addressable, rows_form, rows_struct, strided_struct

_DIMS = (64, 128, 256)
_QUERIES = 128  # in one block
_THREADS = 384
_LEAST_QUERIES = 48  # of one sequence and KV head; with fewer, most of a block is padding
_LEAST_SPAN = 1024  # tokens in one part


class Plan(NamedTuple):
    stretch: int  # rows in one block
    parts: int  # into which each row's tokens are split
    spare: int  # blocks, for each KV head and part, that take the sequences which begin inside a stretch
    blocks: int


@functools.lru_cache(1024)
def plan(device: Gpu, rows: int, kv_heads: int, group: int, sequences: int, length: int) -> Plan:
    """`sequences` is how many the rows may name, or 0 if they cannot name any."""
    stretch = _QUERIES // group
    stretches = ceil_div(rows, stretch)
    parts = max(min(device.multiprocessors // (stretches * kv_heads), length // _LEAST_SPAN), 1)
    # Spare blocks take every `spare`-th row. An odd number spreads sequences that begin at round rows.
    spare = min(sequences, ceil_div(2 * device.multiprocessors, kv_heads * parts), rows) | 1 if sequences else 0
    return Plan(stretch, parts, spare, (stretches + spare) * parts * kv_heads)


def _takes(job: Attention) -> bool:
    q, k, v = job.q, job.k, job.v
    if v is None or job.rope is not None or job.indices is not None or job.mask is not None or job.batch_invariant:
        return False
    group = q.shape[1] // k.heads
    if job.rows.one_per_sequence or group > _QUERIES or group * job.rows.query_length < _LEAST_QUERIES:
        return False
    plain = k.scale is None and v.scale is None and k.data.dtype == v.data.dtype == q.dtype
    readable = is_addressable(job.rows, k, v) and is_aligned(k.data) and is_aligned(v.data)
    return plain and readable and k.dim == v.dim and k.dim in _DIMS


def attend(job: Attention) -> bool:
    if not _takes(job) or (options := build_options(job)) is None:
        return False
    q, k, rows = job.q, job.k, job.rows
    group = q.shape[1] // k.heads
    sequences = 0 if rows.sequences is None else max(rows.sequence_count, 1)
    stretch, parts, spare, blocks = plan(gpu(q.device), rows.size, k.heads, group, sequences, rows.limit)
    built = kernel("attention/prefill/prefill.cu", q.device, DIM=k.dim, **rows_form(rows), **options)
    with destination(job.result, parts) as result:
        built.launch(
            (blocks,),
            _THREADS,
            gpu(q.device).shared_bytes,
            1,
            True,
            runs=(*rows_struct(rows, k), stretch, k.heads, parts, spare),
            k=strided_struct(k.data),
            v=strided_struct(job.values.data),
            q=floats_struct(q),
            group=group,
            scaling=scaling_struct(job),
            result=result,
        )
    return True
