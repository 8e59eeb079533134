"""From chosen blocks to their tokens, on Hopper."""

from dataclasses import dataclass

from keysift.device.struct_args import RowsConfig, require_addressable, rows_struct
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Program, require
from keysift.selection.job import Expansion
from keysift.sizes import ceil_div


@dataclass(frozen=True)
class ExpandConfig(FromAmpere):
    source = "selection/expand.cu"
    rows: RowsConfig
    groups: int
    block_size: int
    threads: int
    items: int


def expand_blocks(program: Program, job: Expansion) -> None:
    count, groups, width = job.out.shape
    # Many rows are bound by the instructions with which each warp starts.
    threads, most_items = (256, 4) if count * groups <= 2 * program.gpu.multiprocessors else (128, 20)
    items = min(ceil_div(width, threads), most_items)
    config = ExpandConfig(RowsConfig.of(job.rows), groups, job.block_size, threads, items)
    tiles = ceil_div(width, threads * items)
    require_addressable(job.rows, "block_keys", job.block_keys)
    require(count * groups < 1 << 31 and tiles < 1 << 16, "block_topk x block_size is too large for one grid")
    program.launch(
        config,
        (count * groups, tiles),
        threads,
        rows=rows_struct(job.rows, job.block_keys),
        blocks=job.blocks,
        length=job.blocks.shape[2],
        out=job.out,
    )
