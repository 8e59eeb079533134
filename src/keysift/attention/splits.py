"""What the CUDA attention kernels write: a `Result` or, when they split rows, partials that merge.cu combines."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from keysift.attention.job import Result
from keysift.device.layout import ceil_div, ceil_pow2, is_aligned
from keysift.device.nvrtc import Struct, kernel
from keysift.recording import new_tensor

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# As in merge.cu.
_THREADS = 128
_CHUNK = 8
_SUM_BYTES = 32
_MOST_CHUNKS = 16


def can_write(result: Result) -> bool:
    """Whether result.cuh can address `result`."""
    return result.out.shape[2] % 4 == 0 and is_aligned(result.out) and (result.gate is None or is_aligned(result.gate))


def floats_struct(x: Tensor | None) -> Struct:
    """`x`, which is `[T, H, dim]` or `[H]`, as the `Floats` of result.cuh."""
    if x is None:
        return None, 0, 0, 0
    return x, FORMATS[x.dtype], *(x.stride()[:2] if x.ndim == 3 else (0, 0))


def _result_struct(result: Result) -> Struct:
    out, lse, sink, gate = result
    return *floats_struct(out), *floats_struct(gate), *floats_struct(sink), lse, out.shape[1]


@contextlib.contextmanager
def destination(result: Result, parts: int) -> Iterator[Struct]:
    """The `Result` struct for one kernel that attends to each row in `parts` parts. Leaving the block merges them.

    The kernel writes every part's lse. The values of a part whose lse is infinite are ignored.
    """
    if parts == 1:
        yield _result_struct(result)
        return
    count, heads, dim = result.out.shape
    chunks = min(ceil_pow2(ceil_div(parts, _CHUNK)), _MOST_CHUNKS)
    shape = {"CHUNKS": chunks, "CHUNK": min(ceil_pow2(parts), _CHUNK), "VECTORS_PER_HEAD": dim // 4}
    merge = kernel("attention/merge.cu", result.out.device, **shape)
    outs = new_tensor((parts * count, heads, dim), torch.float32, result.out.device)
    lses = new_tensor((parts * count, heads), torch.float32, result.out.device)
    yield _result_struct(Result(outs, lses))
    merge.launch(
        (ceil_div(count * heads * dim // 4, _THREADS // chunks),),
        _THREADS,
        _THREADS * _SUM_BYTES,
        1,
        True,
        outs=outs,
        lses=lses,
        parts=parts,
        softmaxes=count * heads,
        result=_result_struct(result),
    )
