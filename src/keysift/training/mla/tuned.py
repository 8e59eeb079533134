"""Training with MLA on Hopper, for latents of 512 values and 64 rope dimensions, in 16 bits."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from keysift.attention.job import Source
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import TILE, WIDE
from keysift.attention.mla.sources import ExtraConfig, JoinedConfig, LatentsConfig, latents_struct
from keysift.attention.segments import SegmentsConfig
from keysift.attention.softmax import OPERANDS, SoftmaxConfig
from keysift.attention.splits import floats_struct
from keysift.buffer import Buffer
from keysift.device.struct_args import RowsConfig, element_bytes, require_addressable
from keysift.formats import Format
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program, Struct, require
from keysift.sizes import ceil_div, pieces, round_length
from keysift.training.job import AttentionGradients, HeadSums

# Of pairs: 16 rows of 64 heads x 2,048 tokens for each of an H100's multiprocessors.
# A larger `q` allows up to twice that.
_PAIRS_BYTES = 1056 << 20
_MOST_ROWS = 4096  # in a piece. Each rounds what it adds to a token, so this bounds the error.
_TOKENS_IN_L2 = 8192  # with their sums. With more, the two halves compete for L2, and are faster apart.
_PART_TOKENS = 16384  # of which L2 holds one slice
_LEAST_PART_TILES = 16  # to repay carrying the queries' gradient over
_SHARED_BYTES = 227 << 10

# As in pairs.cuh, fixed_point.cuh and renew_units.cu.
_PAIR_TILE_BYTES = 2 * WIDE * TILE * 2
_SLICES, _SLICE_DIM, _BINS = 2, 288, 8
_RENEWING_LANES = 16


@dataclass(frozen=True)
class BackwardConfig(Config):
    source = "training/mla/mla_backward.cu"
    latents: LatentsConfig
    scatters: bool  # whether the cache gets a gradient


class RenewConfig(Config):
    source = "training/mla/renew_units.cu"


@dataclass(frozen=True)
class MassConfig(Config):
    source = "training/mla/mla_mass.cu"
    latents: LatentsConfig
    scorers: int


class _Piece(NamedTuple):
    """As in mla_backward.cu."""

    first_row: int = 0
    units: int = 0
    pairs: Buffer | None = None


def _latents(job: AttentionGradients | HeadSums) -> tuple[LatentsConfig, Source]:
    """It declines those that these kernels cannot read."""
    assert job.rope is not None
    require(job.q.dtype in OPERANDS, "q is float32, and the tuned kernel needs 16 bits")
    require(job.k.heads == 1, f"kv has {job.k.heads} heads, and the tuned MLA takes 1")
    require(job.indices is None or job.indices.shape[2], "indices has a width of 0")
    for name, store, dim in (("kv.k", job.k, 512), ("kv.rope", job.rope, 64)):
        wanted = Format(job.q.dtype, dim)
        require(store.format == wanted, f"{name} holds {store.format}, and training's tuned kernels need {wanted}")
        require_addressable(job.rows, name, store)
    softmax, cutting = SoftmaxConfig(OPERANDS[job.q.dtype], softcap=False), SegmentsConfig(False, 1)
    source, index_bytes = Source(job.k, None, job.rope, job.rows, job.indices, False, 1), element_bytes(job.indices)
    rows, joined = RowsConfig.of(job.rows), JoinedConfig.of(source)
    return LatentsConfig(rows, softmax, cutting, index_bytes, 1, FormConfig(), ExtraConfig(), joined, False, 0), source


def _fixed_point(program: Program, tokens: int) -> Struct:
    require(tokens < 1 << 31, "kv has 2^31 slots or more")
    bins, scales = program.scratch((_BINS, tokens), torch.int64), program.scratch((tokens,), torch.float32)
    sums = program.scratch((_SLICES, tokens, _SLICE_DIM), torch.int32)
    for each in (bins, scales, sums):
        program.call(Tensor.zero_, each)
    return bins, scales, sums, tokens


class _Step(NamedTuple):
    """A launch finishes one part of the piece `behind`, and begins the piece `ahead`."""

    behind: _Piece
    ahead: _Piece
    part: int = 0


def _pieces(program: Program, q: Buffer, tiles: int, buffer_count: int) -> list[_Piece]:
    """They take turns with the buffers of pairs."""
    count, units_in_row = q.shape[0], ceil_div(q.shape[1], WIDE)
    room = min(max(q.numel() * q.dtype.itemsize, _PAIRS_BYTES), 2 * _PAIRS_BYTES) // buffer_count
    rows = min(max(room // (units_in_row * tiles * _PAIR_TILE_BYTES), 1), _MOST_ROWS, count)
    shape = (rows * units_in_row, tiles, _PAIR_TILE_BYTES)
    buffers = itertools.cycle([program.scratch(shape, torch.uint8) for _ in range(buffer_count)])
    return [_Piece(x.start, (x.stop - x.start) * units_in_row, next(buffers)) for x in pieces(count, rows)]


def _parts(tokens: int, tiles: int) -> int:
    """Selections come in ascending order, so the rows' first tiles add to the first of the store's tokens."""
    return max(min(ceil_div(tokens, _PART_TOKENS), tiles // _LEAST_PART_TILES), 1)


def _steps(whole: list[_Piece], overlap: bool, parts: int) -> list[_Step]:
    if overlap:
        return [_Step(*pair) for pair in itertools.pairwise([_Piece(), *whole, _Piece()])]
    return [x for piece in whole for x in (_Step(_Piece(), piece), *[_Step(piece, _Piece(), n) for n in range(parts)])]


def attention_gradients(program: Program, job: AttentionGradients) -> None:
    require(job.v is None and job.rope is not None)
    require(job.softcap is None, "softcap is given, and the tuned backward takes none")
    (config, source), heads = _latents(job), job.q.shape[1]
    tokens, scatters = math.prod(job.k.data.shape[:-2]), job.k_sums is not None or job.rope_sums is not None
    fixed = _fixed_point(program, tokens) if scatters else (None, None, None, 0)
    vectors = [word for x in (job.q, job.d_mix, job.d_q) for word in floats_struct(program.aligned(x))]
    width = program.length.ask(round_length) if job.indices is None else job.indices.shape[2]
    tiles, fits_in_l2 = max(ceil_div(width, TILE), 1), tokens <= _TOKENS_IN_L2
    parts = _parts(tokens, tiles) if scatters and not fits_in_l2 else 1
    whole = _pieces(program, job.q, tiles, buffer_count=1 + fits_in_l2)
    carried = program.scratch((whole[0].units, _SLICES, WIDE, _SLICE_DIM), torch.float32) if parts > 1 else None
    for number, (behind, ahead, part) in enumerate(steps := _steps(whole, fits_in_l2, parts), 1):
        latents = latents_struct(source, 1 if ahead.units else parts)
        program.launch(
            BackwardConfig(config, scatters),
            (ahead.units + _SLICES * behind.units,),
            384,
            _SHARED_BYTES,
            job=(*latents, *vectors, heads, job.lse, job.delta, job.scale, *fixed),
            ahead=ahead,
            behind=behind,
            tiles=tiles,
            slice_by_slice=int(not fits_in_l2),
            wave=program.gpu.multiprocessors,
            part=part,
            carried=carried,
        )
        if scatters and (ahead.units or number == len(steps)):
            grid = (ceil_div(tokens * _RENEWING_LANES, 256),)
            program.launch(RenewConfig(), grid, 256, fixed=fixed, k_sums=job.k_sums, rope_sums=job.rope_sums)


def attention_mass(program: Program, job: HeadSums) -> None:
    require(job.lse is not None and job.rope is not None)
    (config, source), (count, heads, _) = _latents(job), job.q.shape
    require(heads <= 2 * WIDE, f"q has {heads} heads, and the tuned loss takes up to {2 * WIDE}")
    scorers = ceil_div(heads, WIDE)
    program.launch(
        MassConfig(config, scorers),
        (count,),
        128 * (1 + scorers),
        _SHARED_BYTES,
        latents=latents_struct(source),
        q=floats_struct(program.aligned(job.q)),
        heads=heads,
        lse=job.lse,
        scale=job.scale,
        out=job.out,
        out_stride=job.out.stride(0),
    )
