"""A sparse prefill on Hopper, in which neighbouring rows read what they have chosen together.

Only the device knows how much they share. It decides for each stretch of rows, and the decode kernel takes the rest.
"""

from dataclasses import dataclass

import torch

from keysift.attention.gqa import tuned as gqa
from keysift.attention.gqa.plan import MOST_ROWS
from keysift.attention.job import Attention
from keysift.attention.prefill import tuned as prefill
from keysift.attention.prefill.widening import widened
from keysift.device.stretches import Stretches
from keysift.device.struct_args import RowsConfig, element_bytes
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Declined, Program, require
from keysift.sizes import ceil_div, ceil_pow2, pieces

_MOST_ROWS = 32  # in a stretch, as in unite.cu
_FEW_INDICES = 512  # in a stretch, as when they name blocks

_WORTH = 0.47  # what a token costs 16 heads in the decode kernel, in units of its cost in a union
_LEAST_STRETCHES = 4  # in a sequence
_MOST_BYTES = 128 << 20  # of the unions of one launch


@dataclass(frozen=True)
class UniteConfig(Config):
    source = "attention/prefill/unite.cu"
    rows: RowsConfig
    index_bytes: int
    index_block: int
    threads: int
    batch: int


def _attend(program: Program, job: Attention, stretch: int, words: int, worth: float, capacity: int) -> None:
    assert job.indices is not None
    (count, lists, width), k = job.indices.shape, job.k
    stretches = Stretches(stretch, 1, 0, (units := ceil_div(count, stretch)) * k.heads)
    counts, done = (program.scratch((units, heads), torch.int32) for heads in (lists, k.heads))
    unions = (program.scratch((units, lists, capacity), torch.int64), counts, done, lists, capacity)
    threads, batch = (128, 1) if stretch * width <= _FEW_INDICES else (512, 8)
    program.launch(
        UniteConfig(RowsConfig.of(job.rows), element_bytes(job.indices), job.block_size, threads, batch),
        (units * lists,),
        threads,
        8 * words + 4 * capacity + 512,
        runs=stretches.struct(job.rows, k),
        indices=job.indices,
        row_stride=job.indices.stride(0),
        list_stride=job.indices.stride(1),
        width=width,
        words=words,
        worth=worth,
        unions=unions,
    )
    wide = widened(program, job, counts) if k.data.dtype.itemsize == 1 else job
    prefill.require_covered(wide)
    prefill.launch(program, wide, stretches, unions)
    gqa.attend(program, job, gqa.Done(done, stretch))


def attend(program: Program, job: Attention) -> None:
    """It gives no reason for declining, as the decode kernel takes all that it does."""
    if job.indices is None:
        raise Declined
    (count, lists, width), group = job.indices.shape, job.q.shape[1] // job.k.heads
    stretch, worth = min(prefill.QUERIES // group, _MOST_ROWS), _WORTH * ceil_div(group, 16)
    require(job.v is not None and stretch * worth > 1.5 and job.rows.query_length >= _LEAST_STRETCHES * stretch)
    require(2 * ceil_div(count, stretch) * job.k.heads >= program.gpu.multiprocessors)
    # Past what shared memory holds, the launch declines.
    words = program.length.ask(lambda n: min(ceil_pow2(ceil_div(n, 32 * job.block_size)), 1 << 15))
    capacity = max(min(int(worth * stretch * width), 32 * words), 1)
    most = min(_MOST_BYTES // (8 * lists * capacity), MOST_ROWS // stretch)
    try:
        for part in pieces(
            count, ceil_div(ceil_div(count, stretch), ceil_div(count, max(most, 1) * stretch)) * stretch
        ):
            _attend(program, job.cut(part), stretch, words, worth, capacity)
    except Declined:
        raise Declined from None
