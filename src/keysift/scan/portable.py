"""Prefix sums in Triton, in one pass. Tiles of a long row exchange sums through a fixed tree, so floats repeat."""

import torch
import triton
import triton.language as tl

from keysift.device.triton_args import FUSED
from keysift.runtime.program import Program
from keysift.scan.job import Scan
from keysift.scan.plan import tree_nodes
from keysift.sizes import ceil_div

_TILE = 8192
_WARPS = 8
_TILE_WIDTHS = (32, 512, _TILE)

# One node per thread: every thread then takes part in deciding whether to go on waiting.
_FAN_IN = tl.constexpr(32 * _WARPS)
_READY = tl.constexpr(1 << 32)


@triton.jit
def _load(at: tl.tensor, mask: tl.tensor, BFLOAT: tl.constexpr) -> tl.tensor:
    x = tl.load(at, mask, 0)
    if BFLOAT:
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def _round_to_bfloat_bits(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def _publish(nodes: tl.tensor, node: tl.tensor, total: tl.tensor) -> None:
    """Each word carries 32 bits of the sum and its own ready flag, so no fence is needed."""
    if total.dtype == tl.int64:
        tl.atomic_xchg(nodes + 2 * node, (total & 0xFFFFFFFF) | _READY, sem="relaxed")
        tl.atomic_xchg(nodes + 2 * node + 1, ((total >> 32) & 0xFFFFFFFF) | _READY, sem="relaxed")
    else:
        tl.atomic_xchg(nodes + node, total.to(tl.uint32, bitcast=True).to(tl.int64) | _READY, sem="relaxed")


@triton.jit
def _await_words(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    words = tl.load(at, mask, _READY, volatile=True)
    while tl.min(words) < _READY:
        words = tl.load(at, mask, _READY, volatile=True)
    return words - _READY


@triton.jit
def _sum_before(nodes: tl.tensor, tile: tl.tensor, tiles: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The sum of a row's earlier tiles. A tile that completes a node of the tree publishes it on the way up."""
    before = tl.zeros_like(total)
    completes = tile >= 0
    level = tile * 0
    while tiles > 1:
        if completes:
            _publish(nodes, level + tile, total + before)
        sibling, place = tl.arange(0, _FAN_IN), tile % _FAN_IN
        node = level + tile - place + sibling
        if total.dtype == tl.int64:
            sums = _await_words(nodes + 2 * node, sibling < place)
            sums |= _await_words(nodes + 2 * node + 1, sibling < place) << 32
        else:
            sums = _await_words(nodes + node, sibling < place).to(tl.int32).to(total.dtype, bitcast=True)
        before += tl.sum(sums)
        completes &= place == _FAN_IN - 1
        level += tiles
        tile, tiles = tile // _FAN_IN, tl.cdiv(tiles, _FAN_IN)
    return before


@triton.jit(do_not_specialize=["x_stride", "out_stride", "rows", "length", "tiles", "row_words"])
def _cumsum(
    x: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    tiles: tl.tensor,
    row_words: tl.tensor,
    EXCLUSIVE: tl.constexpr,
    BFLOAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ticket = tl.program_id(0).to(tl.int64)
    if scratch is not None:
        # Tiles go to programs in the order that they start, so a program only waits for ones that are running.
        ticket = tl.atomic_add(scratch, 1, sem="relaxed")
    first_row, tile = ticket // tiles * ROWS, ticket % tiles
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < tl.minimum(length - tile * COLUMNS, COLUMNS).to(tl.int32))
    x += row * x_stride + tile * COLUMNS + column
    terms = _load(x, inside, BFLOAT)
    total = tl.sum(terms)
    if EXCLUSIVE:
        terms = _load(x - 1, inside & (column > 0), BFLOAT)
    sums = tl.cumsum(terms, 1)
    if scratch is not None:
        sums += _sum_before(scratch + 1 + first_row * row_words, tile, tiles.to(tl.int64), total)
    if BFLOAT:
        sums = _round_to_bfloat_bits(sums)
    tl.debug_barrier()  # `out` may be `x`
    tl.store(out + row * out_stride + tile * COLUMNS + column, sums, inside)


def cumsum(program: Program, job: Scan) -> None:
    x, exclusive, out = job
    rows, length = x.shape
    columns = next((width for width in _TILE_WIDTHS if not program.length.exceeds(width)), _TILE)
    tiles, tile_rows, scratch = ceil_div(length, columns), _TILE // columns, None
    row_words = tree_nodes(tiles, _FAN_IN.value) * (2 if x.dtype == torch.int64 else 1)
    if program.length.exceeds(_TILE):
        scratch = program.scratch((1 + rows * row_words,), torch.int64)
        program.call(torch.Tensor.zero_, scratch)
    bfloat = x.dtype == torch.bfloat16
    if bfloat:
        x, out = x.view(torch.int16), out.view(torch.int16)
    program.launch_triton(
        _cumsum, ceil_div(rows, tile_rows) * tiles,
        x, out, scratch, x.stride(0), out.stride(0), rows, length, tiles, row_words,
        exclusive, bfloat, tile_rows, columns, num_warps=_WARPS, **FUSED,
    )  # fmt: skip
