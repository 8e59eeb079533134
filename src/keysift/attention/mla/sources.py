"""What every MLA kernel is told about its latents: the macros of latents.cuh, and the structs of sources.cuh."""

from dataclasses import dataclass
from typing import Any

from keysift.attention.job import Attention, Source
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import TILE
from keysift.attention.segments import SegmentsConfig
from keysift.attention.softmax import SoftmaxConfig
from keysift.device.struct_args import RowsConfig, element_bytes, matrix_struct, rows_struct, strided_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Struct
from keysift.sizes import ceil_div

_NO_ROWS = RowsConfig(0, 0, 0, 0, 0)


@dataclass(frozen=True)
class ExtraConfig(Config):
    """The macros of a second cache: EXTRA, and those of the first with that before their names."""

    extra: bool = False
    rows: RowsConfig = _NO_ROWS
    index_bytes: int = 0

    def macros(self) -> dict[str, int | str]:
        own = {**self.rows.macros(), "INDEX_BYTES": self.index_bytes}
        return {"EXTRA": int(self.extra)} | {f"EXTRA_{name}": value for name, value in own.items()}


@dataclass(frozen=True)
class LatentsConfig(Config):
    rows: RowsConfig
    softmax: SoftmaxConfig
    segments: SegmentsConfig
    index_bytes: int  # 0 for dense attention
    index_block: int
    form: FormConfig
    extra: ExtraConfig
    invariant: bool


def latents_macros(job: Attention, cutting: SegmentsConfig, form: FormConfig) -> tuple[Any, ...]:
    """The fields of `LatentsConfig`."""
    extra = ExtraConfig()
    if job.extra is not None:
        extra = ExtraConfig(True, RowsConfig.of(job.extra.rows), element_bytes(job.extra.indices))
    listing = element_bytes(job.indices), job.block_size
    return RowsConfig.of(job.rows), SoftmaxConfig.of(job), cutting, *listing, form, extra, job.batch_invariant


def _source_struct(source: Source) -> Struct:
    stores = (source.k.data, source.k.scale, source.rope and source.rope.data)
    listing = (*matrix_struct(source.indices), source.width)
    return *rows_struct(source.rows, source.k), *listing, *[word for x in stores for word in strided_struct(x)]


def latents_struct(source: Source, parts: int = 1, extra: Source | None = None) -> Struct:
    own = _source_struct(source)
    width = source.width if extra is None else 0  # any other row is shared out by its own length
    part_columns = max(ceil_div(ceil_div(width, TILE), parts) * TILE, 1)
    return *own, parts, part_columns, *((0,) * len(own) if extra is None else _source_struct(extra))
