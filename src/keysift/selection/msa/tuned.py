"""Blocks' best scores in CUDA, for blocks of 128 keys that fill one or two rows of a tensor-core tile."""

from dataclasses import dataclass

from keysift.device.stretches import Stretches
from keysift.device.struct_args import RowsConfig, rows_struct, strided_struct
from keysift.runtime.backend import L2_BYTES
from keysift.runtime.nvrtc import Config, FromAmpere
from keysift.runtime.program import Program, Struct, require
from keysift.scoring.tuned import OPERANDS, require_covered
from keysift.selection.msa.job import Maxima
from keysift.sizes import ceil_div

_BLOCK_SIZE = 128
_SET_QUERIES = 64
_MOST_WAVES = 8
_DECODE_QUERIES = 8
_MOST_GRID_ROWS = 65535


@dataclass(frozen=True)
class MaximaConfig(Config):
    source = "selection/msa/block_maxima.cu"
    rows: RowsConfig
    operand: str
    key_bytes: int
    scaled: bool
    scorers: int  # warpgroups
    sets: int  # of queries, for each
    stages: int
    resident: int  # blocks on one multiprocessor
    read_once: bool


@dataclass(frozen=True)
class DecodeConfig(FromAmpere):
    source = "selection/msa/decode_maxima.cu"
    rows: RowsConfig
    operand: str
    key_bytes: int
    scaled: bool
    resident: int


def _maxima_struct(job: Maxima) -> Struct:
    """The `Maxima` of maxima.cuh."""
    query, keys, q, size = job.query, job.keys, job.query.q, job.query.q.dtype.itemsize
    stores = (*strided_struct(keys.data), *strided_struct(keys.scale))
    queries = (q, q.stride(0) * size, q.stride(1) * size, q.shape[1] // keys.heads)
    return *stores, *queries, query.keep_first, query.keep_last, job.out, job.out.shape[2], job.ranges


def _form(job: Maxima) -> tuple[RowsConfig, str, int, bool]:
    require(job.block_size == _BLOCK_SIZE, f"block_size is {job.block_size}, and the tuned kernel needs {_BLOCK_SIZE}")
    require_covered(job.query, job.keys)
    form = job.keys.format
    return RowsConfig.of(job.query.rows), OPERANDS[form.dtype], form.vector_bytes, job.keys.scale is not None


def score_decode(program: Program, job: Maxima) -> None:
    rows, keys, (count, heads, width) = job.query.rows, job.keys, job.out.shape
    # Its products round differently from wgmma's.
    require((rows.one_per_sequence or rows.query_length == 1) and not job.query.batch_invariant)
    require(heads // keys.heads <= _DECODE_QUERIES and max(count, keys.heads) <= _MOST_GRID_ROWS)
    form, resident = _form(job), 8 if keys.format.vector_bytes == 128 else 4
    parts = min(max(_MOST_WAVES * resident * program.gpu.multiprocessors // (count * keys.heads), 1), width)
    config = DecodeConfig(*form, resident)
    program.launch(
        config, (parts, keys.heads, count), _BLOCK_SIZE, 256, rows=rows_struct(rows, keys), job=_maxima_struct(job)
    )


def score(program: Program, job: Maxima) -> None:
    query, keys, (count, heads, width), form = job.query, job.keys, job.out.shape, _form(job)
    rows, group, key_bytes = query.rows, heads // keys.heads, keys.format.vector_bytes
    query_length = 1 if rows.one_per_sequence else rows.query_length
    if group * query_length <= _SET_QUERIES:  # bound by memory
        scorers, sets, resident, least_blocks = 1, 1, 2, 32
    else:
        scorers, sets, resident, least_blocks = 3, 2 if key_bytes == 128 and group * query_length > 192 else 1, 1, 128
    stretch, stages = min(scorers * sets * _SET_QUERIES // group, query_length), 1536 // key_bytes // resident
    # More loads in flight only slow a long stream from memory down.
    streams = scorers == 1 and ceil_div(count, stretch) * keys.heads * width * _BLOCK_SIZE * key_bytes > L2_BYTES
    stages = max(stages // 2, 2) if streams else stages
    require(stretch * heads * width < 1 << 31, "neighbouring rows have 2^31 scores or more")
    slots, units = resident * program.gpu.multiprocessors, ceil_div(count, stretch) * keys.heads
    # Several waves even out ragged rows, if each part stays long enough to repay its start.
    waves = min(max(units * width // (slots * least_blocks), 1), _MOST_WAVES)
    stretches = Stretches.of(program.gpu, rows, keys.heads, stretch, max(min(waves * slots // units, width), 1))
    config = MaximaConfig(*form, scorers, sets, stages, resident, read_once=streams)
    program.launch(
        config,
        (stretches.blocks,),
        128 * (scorers + 1),
        stages * _BLOCK_SIZE * (key_bytes + 4) + 2048,
        runs=stretches.struct(rows, keys),
        job=_maxima_struct(job),
    )
