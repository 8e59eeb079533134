"""MLA in CUDA: latents of 512 values that are both keys and values, with or without 64 rope dimensions."""

from dataclasses import dataclass
from typing import Any

import torch

from keysift.attention.job import Attention, Source
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import (
    TILE,
    VECTOR_BYTES,
    WIDE,
    Plan,
    ampere_bytes,
    plan_mla,
    rows_at_once,
    rows_in_last_wave,
)
from keysift.attention.mla.staging import staged
from keysift.attention.plan import EXTRA_LENGTH
from keysift.attention.segments import MOST_DRAFT_ROWS, SegmentsConfig, draft_rows, segments
from keysift.attention.softmax import SoftmaxConfig, scaling_struct
from keysift.attention.splits import floats_struct, require_operands, result_struct
from keysift.device.struct_args import (
    RowsConfig,
    element_bytes,
    matrix_struct,
    rows_struct,
    strided_struct,
)
from keysift.runtime.nvrtc import Config, FromAmpere
from keysift.runtime.program import Length, Program, Struct, require
from keysift.sizes import ceil_div, pieces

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


@dataclass(frozen=True)
class WideConfig(LatentsConfig):
    source = "attention/mla/mla_wide.cu"
    paired: bool
    half_parts: bool


class PersistentConfig(LatentsConfig):
    source = "attention/mla/mla_persistent.cu"


@dataclass(frozen=True)
class NarrowConfig(LatentsConfig):
    source = "attention/mla/mla_narrow.cu"
    heads: int


@dataclass(frozen=True)
class AmpereConfig(LatentsConfig, FromAmpere):
    source = "attention/mla/mla_ampere.cu"
    heads: int


class Fp8Config(LatentsConfig):
    source = "attention/mla/mla_fp8.cu"


def _require_covered(job: Attention) -> None:
    require(job.v is None or job.rope is not None)
    SoftmaxConfig.of(job)
    form = FormConfig.of(job.source, job.q.dtype)
    require_operands(job.over(job.source))
    if job.extra is not None:
        is_alike = FormConfig.of(job.extra, job.q.dtype, "extra kv") == form
        require(is_alike, "extra and kv differ in their formats, and the tuned MLA needs one")
        require_operands(job.over(job.extra))


def _macros(job: Attention, cutting: SegmentsConfig, form: FormConfig) -> tuple[Any, ...]:
    """The fields of `LatentsConfig`."""
    extra = ExtraConfig()
    if job.extra is not None:
        extra = ExtraConfig(True, RowsConfig.of(job.extra.rows), element_bytes(job.extra.indices))
    listing = element_bytes(job.indices), job.block_size
    return RowsConfig.of(job.rows), SoftmaxConfig.of(job), cutting, *listing, form, extra


def _source_struct(source: Source) -> Struct:
    stores = (source.k.data, source.k.scale, source.rope and source.rope.data)
    listing = (*matrix_struct(source.indices), source.width)
    return *rows_struct(source.rows, source.k), *listing, *[word for x in stores for word in strided_struct(x)]


def latents_struct(source: Source, parts: int = 1, extra: Source | None = None) -> Struct:
    own = _source_struct(source)
    width = source.width if extra is None else 0  # any other row is shared out by its own length
    part_columns = max(ceil_div(ceil_div(width, TILE), parts) * TILE, 1)
    return *own, parts, part_columns, *((0,) * len(own) if extra is None else _source_struct(extra))


def _operands(job: Attention, parts: int) -> dict[str, Struct]:
    latents = latents_struct(job.source, parts, job.extra)
    return {"latents": latents, "q": floats_struct(job.q), "scaling": (scaling_struct(job),)}


def _listed_width(job: Attention) -> int:
    """About the most tokens that a sparse row attends to, and 0 for a dense one."""
    if job.indices is None or job.extra is None:
        return job.source.width
    return ceil_div(job.source.width, TILE) * TILE + (job.extra.width or EXTRA_LENGTH)


def _rows_are_alike(job: Attention) -> bool:
    """As in a prefill, unless they are dense and some long rows of other sequences may be among them."""
    return job.rows.query_length > MOST_DRAFT_ROWS and (job.indices is not None or job.rows.sequence_count == 1)


def _suits_turns(job: Attention, form: FormConfig) -> bool:
    """Codes are faster in mla_wide.cu. Shared memory has no room for a float32 result, or for the columns of two
    caches beside the queries' rope."""
    return not (form.quantised or job.result.out.dtype == torch.float32 or (job.extra and form.rope))


def _attend_in_16_bits(program: Program, job: Attention) -> None:
    (count, heads, _), form = job.q.shape, FormConfig.of(job.source, job.q.dtype)
    length = program.length if job.indices is None else Length(_listed_width(job))
    drafts = draft_rows(job) if job.indices is None and job.extra is None else None
    plan = plan_mla(program.gpu, count, heads, length, form.quantised, job.batch_invariant, drafts)
    block, parts, cluster, balance, run_rows = plan
    shared = _macros(job, SegmentsConfig(balance is not None, run_rows), form)
    at_once = rows_at_once(program.gpu, count, heads, _rows_are_alike(job))
    if program.gpu.has_wgmma and plan == Plan(WIDE, 1) and at_once < count and _suits_turns(job, form):
        fields = _operands(job, 1) | {"result": result_struct(job.result)}
        return program.launch(PersistentConfig(*shared), (ceil_div(heads, WIDE), at_once), 384, 227 << 10, **fields)
    # Parts in a scaled float16 move half the bytes, and are still eight times as exact as a result in bfloat16.
    half_parts = program.gpu.has_wgmma and block == WIDE and job.result.out.dtype == torch.bfloat16
    config: Config
    own: dict[str, int] = {}  # fields that only one kernel takes
    if not program.gpu.has_wgmma:
        config, threads, shared_bytes = AmpereConfig(*shared, heads=block), 256, ampere_bytes(block)  # type: ignore[misc]
    elif block == WIDE:
        config = WideConfig(*shared, paired=cluster == 2, half_parts=half_parts)  # type: ignore[misc]
        threads, shared_bytes, own = 384, 227 << 10, {"wave": program.gpu.multiprocessors}
    else:
        config, threads = NarrowConfig(*shared, heads=block), 256  # type: ignore[misc]
        shared_bytes = (TILE + block) * VECTOR_BYTES + 1024
    query_blocks = ceil_div(run_rows * heads, block)
    grid = (query_blocks, balance.shares) if balance else (count * parts * query_blocks,)
    with segments(program, job.result, parts // cluster, balance, run_rows, half_parts) as destinations:
        operands = _operands(job, parts)
        program.launch(config, grid, threads, shared_bytes, cluster, **operands, segments=destinations, **own)


def _attend_in_fp8(program: Program, job: Attention) -> None:
    count, heads, _ = job.q.shape
    config = Fp8Config(*_macros(job, SegmentsConfig(False, 1), FormConfig(rope=True, quantised=False, mixed=False)))
    grid = (count * ceil_div(heads, WIDE),)
    program.launch(config, grid, 384, 227 << 10, **_operands(job, 1), result=result_struct(job.result))


def attend(program: Program, job: Attention) -> None:
    _require_covered(job)
    count, heads, dim = job.q.shape
    # Up to 16 heads are bound by their reads, which codes halve.
    is_prefill = heads > 16 and count >= program.gpu.multiprocessors
    is_plain = job.softcap is None and job.result.gate is None and job.result.out.dtype == job.q.dtype
    may_round = job.allows_fp8 and program.gpu.has_wgmma and is_plain and dim == 576 and job.extra is None
    if is_prefill and may_round and (coded := staged(program, job, to_codes=True)):
        return _attend_in_fp8(program, coded)
    if is_prefill and job.k.scale is not None:
        job = staged(program, job, to_codes=False) or job
    width = 0 if job.batch_invariant else _listed_width(job)
    last = rows_in_last_wave(program.gpu, count, heads, width, job.k.scale is not None)
    for part in pieces(count, count - last):
        _attend_in_16_bits(program, job.cut(part))
