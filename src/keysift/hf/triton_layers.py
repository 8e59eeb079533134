"""The kernels of fusions.py. They round to the tensors' dtype wherever PyTorch would store a result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysift.sizes import ceil_div, ceil_pow2

_TILE_WEIGHTS = 8192  # that a projection's program holds


@triton.jit
def _rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (row < count) & (column < DIM)
    values = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    weights = tl.load(weight + column, column < DIM, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] * (1 / DIM) + epsilon)
    tl.store(out + row * DIM + column, weights * _rounded(normed, out), inside)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    dim, width = x.shape[-1], ceil_pow2(x.shape[-1])
    flat, out, rows = x.reshape(-1, dim), x.new_empty(x.shape), max(1024 // width, 1)
    arguments = (flat, weight, out, len(flat), flat.stride(0), epsilon, dim, width, rows)
    _rms_norm[(ceil_div(len(flat), rows),)](*arguments, num_warps=8 if width > 2048 else 4, enable_fp_fusion=False)
    return out


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    head: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)[None, :]
    in_half = column < DIM // 2
    inside = (head < HEADS) & in_half
    x, out = x + head.to(tl.int64) * head_stride + column, out + head * DIM + column
    low, high = tl.load(x, inside, 0.0).to(tl.float32), tl.load(x + DIM // 2, inside, 0.0).to(tl.float32)
    for half in tl.static_range(2):
        straight = (high if half else low) * tl.load(cos + half * (DIM // 2) + column, in_half, 0.0).to(tl.float32)
        crossed = (low if half else -high) * tl.load(sin + half * (DIM // 2) + column, in_half, 0.0).to(tl.float32)
        tl.store(out + half * (DIM // 2), _rounded(straight, out) + _rounded(crossed, out), inside)


@triton.jit(do_not_specialize=["columns"])
def _rotate(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    columns: tl.tensor,
    q_batch_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_column_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_column_stride: tl.tensor,
    SHARED_ANGLES: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a tile of one token's heads: those of `q` first, and then those of `k`."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    batch, column = token // columns, token % columns
    angles, head = (column if SHARED_ANGLES else token) * DIM, tl.arange(0, TILE)[:, None]
    if first < Q_HEADS:
        q_token, q_target = q + batch * q_batch_stride + column * q_column_stride, q_out + token * (Q_HEADS * DIM)
        _rotate_heads(q_token, q_head_stride, q_target, first + head, cos + angles, sin + angles, Q_HEADS, DIM, WIDTH)
    else:
        k_token, k_target = k + batch * k_batch_stride + column * k_column_stride, k_out + token * (K_HEADS * DIM)
        k_head = first - (Q_HEADS + TILE - 1) // TILE * TILE + head
        _rotate_heads(k_token, k_head_stride, k_target, k_head, cos + angles, sin + angles, K_HEADS, DIM, WIDTH)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`q` and `k` are `[batch, heads, columns, dim]`, and the angles `[batch or 1, columns, dim]`."""
    (batch, heads, columns, dim), kv_heads, tile = q.shape, k.shape[1], 8
    q_out, k_out = (
        torch.empty_strided(x.shape, (columns * n * dim, dim, n * dim, 1), dtype=x.dtype, device=x.device)
        for x, n in ((q, heads), (k, kv_heads))
    )
    _rotate[batch * columns, ceil_div(heads, tile) + ceil_div(kv_heads, tile)](
        *(q, k, cos.contiguous(), sin.contiguous(), q_out, k_out, columns, *q.stride()[:3], *k.stride()[:3]),
        *(len(cos) == 1, heads, kv_heads, dim, ceil_pow2(dim // 2), tile),
        num_warps=2,
        enable_fp_fusion=False,
    )
    return q_out, k_out


@triton.jit
def _project_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    inside = (row[:, None] < count) & (column < DIM)
    weights = tl.load(weight + row[:, None].to(tl.int64) * DIM + column, inside, 0.0, eviction_policy="evict_first")
    for token in tl.static_range(TOKENS):
        total = tl.sum(weights.to(tl.float32) * tl.load(x + token * DIM + column, column < DIM, 0.0).to(tl.float32), 1)
        if bias is not None:
            total += tl.load(bias + row, row < count, 0.0).to(tl.float32)
        tl.store(out + token * count + row, total, row < count)


@triton.jit
def _project(
    x: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    outs: tl.tuple,
    counts: tl.tuple,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Programs take tiles of rows of the first matrix, and then those of the next."""
    tile = tl.program_id(0)
    for at in tl.static_range(len(weights)):
        if (tile >= 0) & (tile * ROWS < counts[at]):
            _project_rows(x, weights[at], biases[at], outs[at], tile, counts[at], TOKENS, DIM, WIDTH, ROWS)
        tile -= (counts[at] + ROWS - 1) // ROWS


def project(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> tuple[Tensor, ...]:
    """A few vectors through several linear layers, whose weights are contiguous."""
    (*outer, dim), counts = x.shape, [weight.shape[0] for weight in weights]
    rows, outs = max(_TILE_WEIGHTS // ceil_pow2(dim), 1), tuple(x.new_empty((*outer, count)) for count in counts)
    tensors, sizes = (tuple(weights), tuple(biases), outs), (x.numel() // dim, dim, ceil_pow2(dim), rows)
    _project[(sum(ceil_div(count, rows) for count in counts),)](x.contiguous(), *tensors, tuple(counts), *sizes)
    return outs
