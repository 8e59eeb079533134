"""What every MLA kernel is told about its latents: the macros of latents.cuh, and the structs of sources.cuh."""

from dataclasses import dataclass
from typing import Any

from keysift.attention.job import Attention, Source
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import TILE
from keysift.attention.segments import SegmentsConfig
from keysift.attention.softmax import SoftmaxConfig
from keysift.buffer import Buffer
from keysift.device.struct_args import RowsConfig, element_bytes, matrix_struct, rows_struct, strided_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Struct
from keysift.sizes import ceil_div

_NO_ROWS = RowsConfig(0, 0, 0, 0, 0)


def _stores(source: Source) -> tuple[Buffer | None, ...]:
    return source.k.data, source.k.scale, source.rope and source.rope.data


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
class JoinedConfig(Config):
    """Which parts of a token lie at one distance from every latent. That spares working out their addresses."""

    scale_is_joined: bool
    rope_is_joined: bool

    @classmethod
    def of(cls, *sources: Source | None) -> "JoinedConfig":
        steps = [[strided_struct(x)[1:3] for x in _stores(source)] for source in sources if source is not None]
        return cls(all(scale == k for k, scale, _ in steps), all(rope == k for k, _, rope in steps))


@dataclass(frozen=True)
class LatentsConfig(Config):
    rows: RowsConfig
    softmax: SoftmaxConfig
    segments: SegmentsConfig
    index_bytes: int  # 0 for dense attention
    index_block: int
    form: FormConfig
    extra: ExtraConfig
    joined: JoinedConfig
    invariant: bool
    part_tiles: int


def latents_macros(job: Attention, cutting: SegmentsConfig, form: FormConfig, part_tiles: int = 0) -> tuple[Any, ...]:
    """The fields of `LatentsConfig`."""
    extra = ExtraConfig()
    if job.extra is not None:
        extra = ExtraConfig(True, RowsConfig.of(job.extra.rows), element_bytes(job.extra.indices))
    listing = element_bytes(job.indices), job.block_size
    joined = JoinedConfig.of(job.source, job.extra)
    order = job.batch_invariant and not part_tiles, part_tiles
    return RowsConfig.of(job.rows), SoftmaxConfig.of(job), cutting, *listing, form, extra, joined, *order


def _source_struct(source: Source) -> Struct:
    stores = [word for x in _stores(source) for word in strided_struct(x)]
    return *rows_struct(source.rows, source.k), *matrix_struct(source.indices), source.width, *stores


def latents_struct(source: Source, parts: int = 1, extra: Source | None = None, part_tiles: int = 0) -> Struct:
    own = _source_struct(source)
    is_cut_here = source.indices is not None and extra is None  # any other row is shared out by its own length
    part_columns = max((part_tiles or ceil_div(ceil_div(source.width, TILE), parts)) * TILE * is_cut_here, 1)
    return *own, parts, part_columns, *((0,) * len(own) if extra is None else _source_struct(extra))
