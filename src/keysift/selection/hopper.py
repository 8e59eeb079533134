"""The steps of selection that have tuned kernels of their own on Hopper."""

from torch import Tensor

from keysift.device.layout import ceil_div
from keysift.device.nvrtc import kernel
from keysift.device.struct_args import is_addressable, rows_form, rows_struct
from keysift.rows import BoundRows
from keysift.selection.sifting import flat
from keysift.store import Tokens

__all__ = ["expand_blocks", "flat"]

_THREADS, _ITEMS = 256, 4


def expand_blocks(blocks: Tensor, rows: BoundRows, block_keys: Tokens, block_size: int, out: Tensor) -> bool:
    count, groups, width = out.shape
    tiles = ceil_div(width, _THREADS * _ITEMS)
    if not is_addressable(rows, block_keys) or count * groups >= 1 << 31 or tiles >= 1 << 16:
        return False
    defines = {"THREADS": _THREADS, "ITEMS": _ITEMS, "GROUPS": groups, "BLOCK_SIZE": block_size}
    kernel("selection/expand.cu", out.device, **rows_form(rows), **defines).launch(
        (count * groups, tiles),
        _THREADS,
        0,
        1,
        True,
        rows=rows_struct(rows, block_keys),
        blocks=blocks,
        length=blocks.shape[2],
        out=out,
    )
    return True
