"""A sparse prefill on Hopper, in which neighbouring rows read what they have chosen together.

Only the device knows how much they share. It decides for each stretch of rows, and the decode kernel takes the rest.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from keysift.attention.gqa import tuned as gqa
from keysift.attention.gqa.plan import MOST_ROWS
from keysift.attention.job import Attention
from keysift.attention.prefill import tuned as prefill
from keysift.attention.prefill.widening import widened
from keysift.buffer import Buffer
from keysift.device.stretches import Stretches
from keysift.device.struct_args import RowsConfig, element_bytes
from keysift.runtime.backend import Gpu
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Declined, Program, Struct, require
from keysift.sizes import ceil_div, ceil_pow2, pieces

_MOST_ROWS = 32  # in a stretch: an entry of unions.cuh has a bit for each
_FEW_INDICES = 512  # in a stretch, as when they name blocks
_OWN_BYTES = 512  # of its shared memory, before the words

_WORTH = 0.47  # what a token costs 16 heads in the decode kernel, in units of its cost in a union
_WINGS_GAIN = 1.38  # on a union so large that it barely pays
_LEAST_STRETCHES = 4  # in a sequence
_LEAST_PART = 512  # tokens of a row
_MOST_WAVES = 16  # past which a last, short wave costs little
_MOST_BYTES = 128 << 20  # of the unions of one launch


@dataclass(frozen=True)
class UniteConfig(Config):
    source = "attention/prefill/unite.cu"
    rows: RowsConfig
    index_bytes: int
    index_block: int
    threads: int
    direct: bool
    tile: int
    wing: int


class _Unions(NamedTuple):
    """As in unions.cuh."""

    chosen: Buffer
    sizes: Buffer
    done: Buffer

    def struct(self, stretches: slice = slice(None)) -> Struct:
        return self.chosen[stretches], self.sizes[stretches], self.done[stretches], *self.chosen.shape[1:]


def _unite(program: Program, job: Attention, stretch: int, words: int, worth: float, capacity: int) -> _Unions:
    assert job.indices is not None
    (count, lists, width), k, group = job.indices.shape, job.k, job.q.shape[1] // job.k.heads
    units, split = ceil_div(count, stretch), prefill.split(group, stretch)
    chosen, sizes = (program.scratch(shape, torch.int64) for shape in ((units, lists, capacity), (units, lists)))
    unions = _Unions(chosen, sizes, program.scratch((units, k.heads), torch.int32))
    threads = 128 if stretch * width <= _FEW_INDICES else 512
    is_direct = words <= threads  # at most 32 indices for each thread
    form = (RowsConfig.of(job.rows), element_bytes(job.indices), job.block_size)
    program.launch(
        UniteConfig(*form, threads, is_direct, prefill.WINGED_TILE, prefill.wing(job)),
        (units * lists,),
        threads,
        _OWN_BYTES + (128 * words if is_direct else 8 * words + 4 * capacity),
        runs=Stretches(stretch, 1, 0, units * k.heads).struct(job.rows, k),
        indices=job.indices,
        row_stride=job.indices.stride(0),
        list_stride=job.indices.stride(1),
        width=width,
        words=words,
        worth=worth,
        first_rows=(1 << ceil_div(split, group)) - 1,
        second_rows=-1 << split // group,
        unions=unions.struct(),
    )
    return unions


def plan_waves(gpu: Gpu, stretches: int, heads: int, width: int) -> list[tuple[slice, int]]:
    """Ranges of stretches, each with the parts that it is split into. Those of a last, short wave are split.

    That wave has the first stretches, since blocks take them from the last.
    """
    waves, rest = divmod(stretches * heads, gpu.multiprocessors)
    split = ceil_div(rest, heads)
    parts = min(gpu.multiprocessors // max(split * heads, 1), width // _LEAST_PART)
    if not (split and 1 <= waves <= _MOST_WAVES and parts > 1):
        return [(slice(0, stretches), 1)]
    return [(slice(0, split), parts), (slice(split, stretches), 1)]


def _may_split(program: Program, job: Attention) -> bool:
    """With no past, the first rows are too short to matter. A caller's `out` may be `q`, which rows left still need."""
    return isinstance(job.result.out.root, Buffer) and program.length.exceeds(job.rows.size)


def _attend(program: Program, job: Attention, stretch: int, unions: _Unions) -> None:
    """A merge writes all its rows, those that are left too. So it comes before the launch that decode.cu overtakes."""
    wide = widened(program, job, unions.sizes) if job.k.data.dtype.itemsize == 1 else job
    prefill.require_covered(wide)
    width = job.source.width if _may_split(program, job) else 0
    for units, parts in plan_waves(program.gpu, unions.sizes.shape[0], job.k.heads, width):
        stretches = Stretches(stretch, parts, 0, (units.stop - units.start) * parts * job.k.heads)
        rows = slice(units.start * stretch, min(units.stop * stretch, job.rows.size))
        prefill.launch(program, wide.cut(rows), stretches, unions.struct(units))
    gqa.attend(program, job, gqa.Done(unions.done, stretch))


def attend(program: Program, job: Attention) -> None:
    """It gives no reason for declining, as the decode kernel takes all that it does."""
    if job.indices is None:
        raise Declined
    (count, lists, width), group = job.indices.shape, job.q.shape[1] // job.k.heads
    stretch, worth = min(prefill.QUERIES // group, _MOST_ROWS), _WORTH * ceil_div(group, 16)
    if prefill.wing(job) and job.k.data.dtype.itemsize == 2:  # on 8 bits the decode kernel is as much faster
        worth *= _WINGS_GAIN
    require(job.v is not None and stretch * worth > 1.5 and job.rows.query_length >= _LEAST_STRETCHES * stretch)
    require(2 * ceil_div(count, stretch) * job.k.heads >= program.gpu.multiprocessors)
    words = program.length.ask(lambda n: min(ceil_pow2(ceil_div(n, 32 * job.block_size)), 1 << 15))
    room = (program.gpu.shared_bytes - _OWN_BYTES - 8 * words) // 4  # with none, the launch declines
    capacity = max(min(int(worth * stretch * width), 32 * words, room), 1)
    most = min(_MOST_BYTES // (8 * lists * capacity), MOST_ROWS // stretch)
    try:
        for part in pieces(
            count, ceil_div(ceil_div(count, stretch), ceil_div(count, max(most, 1) * stretch)) * stretch
        ):
            piece = job.cut(part)
            _attend(program, piece, stretch, _unite(program, piece, stretch, words, worth, capacity))
    except Declined:
        raise Declined from None
