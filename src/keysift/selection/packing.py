"""Scores that take room by their rows' real lengths, where `max_length` would call for several pieces of scratch."""

from dataclasses import dataclass

import torch

from keysift.buffer import Buffer
from keysift.device.packing import Packing
from keysift.device.struct_args import RowsConfig, rows_struct
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Program
from keysift.scoring.job import COLUMN_ALIGNMENT
from keysift.selection.job import Selection

MOST_SCORES = 1 << 28  # pack_rows.cu counts in 32 bits
_MOST_ROWS = 1 << 16  # for its one block
_ROW_BYTES = 16  # for an origin and a range, which may take a 64th of the scratch


@dataclass(frozen=True)
class PackConfig(FromAmpere):
    source = "selection/pack_rows.cu"
    batch: RowsConfig


def may_pay(job: Selection, piece_rows: int) -> bool:
    """The rows of one sequence are about as long as `max_length`."""
    rows, most = job.query.rows, min(job.scratch_bytes // (64 * _ROW_BYTES * job.keys.heads), _MOST_ROWS)
    return piece_rows < rows.size <= most and (rows.sequence_count > 1 or rows.starts is not None)


def pack(program: Program, job: Selection, columns: int, most: int = MOST_SCORES) -> tuple[Selection, Selection]:
    """The job as it is done if its rows fit in `columns` and have at most `most` in all, and as it is done if not."""
    rows, (count, groups, _) = job.query.rows, job.indices.shape
    columns = min(columns, MOST_SCORES // groups) // COLUMN_ALIGNMENT * COLUMN_ALIGNMENT
    fits, origins = (program.scratch((size,), torch.int32) for size in (1, count * groups))
    program.launch(
        PackConfig(RowsConfig.of(rows)),
        (1,),
        1024,
        256,
        rows=rows_struct(rows, job.keys),
        groups=groups,
        columns=columns,
        most_chunks=min(columns, most) // COLUMN_ALIGNMENT,
        fits=fits,
        origins=origins,
    )
    return job._replace(packing=Packing(fits, origins, columns)), job._replace(packing=Packing(fits))


def new_scores(program: Program, job: Selection, width: int) -> Buffer:
    """Float32 `[T, G, width]`, which is packed if the job is."""
    shape = (*job.indices.shape[:2], width)
    if job.packing is None or job.packing.origins is None:
        return program.scratch(shape, torch.float32)
    return program.scratch((shape[1], job.packing.columns), torch.float32).as_strided(shape, (0, 0, 1))
