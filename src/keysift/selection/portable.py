"""From chosen blocks to their tokens, in Triton."""

import triton
import triton.language as tl

from keysift.device.triton_args import FUSED, rows_arg, store_arg
from keysift.device.triton_paging import locate, visible_range
from keysift.runtime.program import Program
from keysift.selection.job import Expansion
from keysift.sizes import ceil_div

_TILE = 1024


@triton.jit(do_not_specialize=["length"])
def _expand(
    blocks: tl.tensor,
    out: tl.tensor,
    rows: tl.tuple,
    block_keys: tl.tuple,
    length: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    width = length * SIZE + SIZE - 1
    tiles = tl.cdiv(width, TILE)
    flat_row, at = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    place = at // SIZE
    block = tl.load(blocks + flat_row * length + place, place < length, -1)
    before = tl.load(blocks + flat_row * length + place - 1, (place > 0) & (place <= length), 0)

    start, end, sequence = visible_range(rows, flat_row // GROUPS)
    tail = tl.maximum(start, end - end % SIZE)
    has_tail = tail < end
    if rows.page_table is not None:
        _, _, has_tail = locate(rows, block_keys, sequence, tail, has_tail, 1)
    # The tail takes the place of the first block that is missing from the list.
    in_tail = (before >= 0) & (tail + at % SIZE < tl.where(has_tail, end, 0))
    token = tl.where(block >= 0, block * SIZE + at % SIZE, tl.where(in_tail, tail + at % SIZE, -1))
    tl.store(out + flat_row * width + at, token, at < width)


def expand_blocks(program: Program, job: Expansion) -> None:
    count, groups, width = job.out.shape
    arguments = (job.blocks, job.out, rows_arg(job.rows), store_arg(job.block_keys), job.blocks.shape[2])
    program.launch_triton(
        _expand, count * groups * ceil_div(width, _TILE), *arguments, groups, job.block_size, _TILE, **FUSED
    )
