"""How a selection is cut into pieces whose scores fit in bounded scratch memory."""

from typing import NamedTuple

from keysift.scoring.job import COLUMN_ALIGNMENT
from keysift.sizes import ceil_div

DEFAULT_SCRATCH_BYTES = 512 << 20
MIN_SCRATCH_BYTES = 1 << 20

# Rows are cut at multiples of this where they can be, so that every piece holds whole tiles of rows.
_ROW_ALIGNMENT = 32


class Pieces(NamedTuple):
    rows: int
    columns: int  # less than the width only if one row's scores do not fit


def plan_pieces(rows: int, groups: int, width: int, k: int, scratch_bytes: int) -> Pieces:
    """`scratch_bytes` is exceeded only if it cannot hold a few times `k` candidates of one row."""
    columns = max(ceil_div(width, COLUMN_ALIGNMENT), 1) * COLUMN_ALIGNMENT
    # The rest is for ranges, the ranking kernel's own scratch and the allocator's rounding.
    floats = (scratch_bytes - scratch_bytes // 16) // (4 * groups)
    if columns > floats:
        merging = 32 * k
        return Pieces(1, max(floats - merging, k, COLUMN_ALIGNMENT) // COLUMN_ALIGNMENT * COLUMN_ALIGNMENT)
    most = floats // columns
    if most >= rows:
        return Pieces(rows, columns)
    step = _ROW_ALIGNMENT if most >= _ROW_ALIGNMENT else 1
    count = ceil_div(rows, most // step * step)
    return Pieces(ceil_div(rows, count * step) * step, columns)
