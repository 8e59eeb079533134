"""What the CUDA attention kernels read, and what they write: a `Result`, or partials that merge.cu combines."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from keysift.attention.job import Attention, Result
from keysift.buffer import Buffer
from keysift.device.struct_args import require_addressable, require_aligned
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Program, Struct, require
from keysift.sizes import ceil_div, ceil_pow2

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# As in merge.cu.
_THREADS = 128
_CHUNK = 8
SUM_BYTES = 48
_MOST_CHUNKS = 16


@dataclass(frozen=True)
class MergeConfig(FromAmpere):
    source = "attention/merge.cu"
    chunks: int
    chunk: int
    vectors_per_head: int
    half_parts: bool
    in_order: bool


def require_operands(job: Attention) -> None:
    """What all the CUDA kernels need."""
    require(job.extra is None, "extra is given, and only the tuned MLA takes it")
    require(job.mask is None, "mask is given, and no tuned kernel takes one")
    require(job.indices is None or job.indices.shape[2], "indices has a width of 0")
    for name, store in (("kv.k", job.k), ("kv.v", job.v), ("kv.rope", job.rope)):
        if store is not None:
            require_addressable(job.rows, name, store)
    for name, x in (("q", job.q), ("out", job.result.out), ("gate", job.result.gate)):
        require_aligned(name, x)


def floats_struct(x: Buffer | None) -> Struct:
    """`x`, which is `[T, H, dim]` or `[H]`, as the `Floats` of result.cuh."""
    if x is None:
        return None, 0, 0, 0
    return x, FORMATS[x.dtype], *(x.strides[:2] if x.ndim == 3 else (0, 0))


def result_struct(result: Result) -> Struct:
    out, lse, sink, gate = result
    return *floats_struct(out), *floats_struct(gate), *floats_struct(sink), lse, out.shape[1]


def partials(program: Program, result: Result, count: int, half_parts: bool) -> Result:
    """Scratch for `count` rows' partial results: float32, or float16 with scales as in merge.cuh."""
    _, heads, dim = result.out.shape
    form = ((count, heads, dim + dim // 4), torch.float16) if half_parts else ((count, heads, dim), torch.float32)
    return Result(program.scratch(*form), program.scratch((count, heads), torch.float32))


def vectors_per_head(result: Result, half_parts: bool) -> int:
    """Of 16 bytes in a partial result, as merge.cuh counts them."""
    return result.out.shape[2] // (8 if half_parts else 4)


@contextlib.contextmanager
def destination(
    program: Program, result: Result, parts: int, half_parts: bool = False, in_order: bool = False
) -> Iterator[Struct]:
    """The `Result` struct for one kernel that attends to each row in `parts` parts. Leaving the block merges them.

    The kernel writes every part's lse. The values of a part whose lse is infinite are ignored, but must be zeros if
    parts are added `in_order`.
    """
    if parts == 1:
        yield result_struct(result)
        return
    count, heads, _ = result.out.shape
    yield result_struct(partial := partials(program, result, parts * count, half_parts))
    chunks = 1 if in_order else min(ceil_pow2(ceil_div(parts, _CHUNK)), _MOST_CHUNKS)
    vectors = vectors_per_head(result, half_parts)
    program.launch(
        MergeConfig(chunks, min(ceil_pow2(parts), _CHUNK), vectors, half_parts, in_order),
        (ceil_div(count * heads * vectors, _THREADS // chunks),),
        _THREADS,
        _THREADS * SUM_BYTES,
        partials=partial[:2],
        parts=parts,
        softmaxes=count * heads,
        result=result_struct(result),
    )
