"""Blocks' best scores on Hopper, for blocks of 128 keys that fill one or two rows of a tensor-core tile."""

from dataclasses import dataclass

from keysift.device.stretches import Stretches
from keysift.device.struct_args import RowsConfig, strided_struct
from keysift.runtime.backend import L2_BYTES
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program, require
from keysift.scoring.tuned import OPERANDS, require_covered
from keysift.selection.msa.job import Maxima
from keysift.sizes import ceil_div

_BLOCK_SIZE = 128
_SET_QUERIES = 64
_MOST_WAVES = 8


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


def score(program: Program, job: Maxima) -> None:
    query, keys, (count, heads, width) = job.query, job.keys, job.out.shape
    require(job.block_size == _BLOCK_SIZE, f"block_size is {job.block_size}, and the tuned kernel needs {_BLOCK_SIZE}")
    require_covered(query, keys)
    q, rows, group, key_bytes = query.q, query.rows, heads // keys.heads, keys.format.vector_bytes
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
    form = (OPERANDS[q.dtype], key_bytes, keys.scale is not None)
    config = MaximaConfig(RowsConfig.of(rows), *form, scorers, sets, stages, resident, read_once=streams)
    program.launch(
        config,
        (stretches.blocks,),
        128 * (scorers + 1),
        stages * _BLOCK_SIZE * (key_bytes + 4) + 2048,
        runs=stretches.struct(rows, keys),
        keys=strided_struct(keys.data),
        scales=strided_struct(keys.scale),
        q=q,
        row_bytes=q.stride(0) * q.dtype.itemsize,
        head_bytes=q.stride(1) * q.dtype.itemsize,
        group=group,
        first_blocks=query.keep_first,
        last_blocks=query.keep_last,
        out=job.out,
        width=width,
        ranges=job.ranges,
    )
