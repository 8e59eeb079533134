"""MLA in CUDA: latents that are both keys and values, with or without rope dimensions."""

from dataclasses import dataclass

import torch

from keysift.attention.job import Attention
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import (
    TILE,
    WEIGHTS_BYTES,
    WIDE,
    Passes,
    Plan,
    ampere_bytes,
    narrow_bytes,
    narrow_resident,
    plan_leftovers,
    plan_mla,
    plan_passes,
    plan_small,
    rows_at_once,
    rows_in_last_wave,
    rows_past_half_wave,
)
from keysift.attention.mla.sources import LatentsConfig, latents_macros, latents_struct
from keysift.attention.mla.staging import staged
from keysift.attention.plan import EXTRA_LENGTH
from keysift.attention.segments import MOST_DRAFT_ROWS, SegmentsConfig, draft_rows, segments
from keysift.attention.softmax import SoftmaxConfig, scaling_struct
from keysift.attention.splits import FORMATS, floats_struct, require_operands, result_struct
from keysift.buffer import Buffer
from keysift.runtime.driver import TensorMap
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Length, Program, Struct, Word, require
from keysift.sizes import ceil_div, pieces

_WHOLE_ROWS = SegmentsConfig(balanced=False, run_rows=1)


@dataclass(frozen=True)
class WideConfig(LatentsConfig):
    source = "attention/mla/mla_wide.cu"
    paired: bool
    half_parts: bool
    leftovers: bool
    boxed: bool


class PersistentConfig(LatentsConfig):
    source = "attention/mla/mla_persistent.cu"


@dataclass(frozen=True)
class NarrowConfig(LatentsConfig):
    source = "attention/mla/mla_narrow.cu"
    heads: int
    stages: int
    resident: int
    out_format: int


@dataclass(frozen=True)
class AmpereConfig(LatentsConfig, FromAmpere):
    source = "attention/mla/mla_ampere.cu"
    heads: int


class Fp8Config(LatentsConfig):
    source = "attention/mla/mla_fp8.cu"


class WeightsConfig(LatentsConfig):
    source = "attention/mla/mla_weights.cu"


@dataclass(frozen=True)
class SumsConfig(LatentsConfig):
    source = "attention/mla/mla_sums.cu"
    slice: int


def _covered_form(job: Attention) -> FormConfig:
    """Declines a job that no kernel here takes."""
    require(job.v is None or job.rope is not None)
    SoftmaxConfig.of(job)
    form = FormConfig.of(job.source, job.q.dtype)
    require_operands(job.over(job.source))
    if job.extra is not None:
        is_alike = FormConfig.of(job.extra, job.q.dtype, "extra kv") == form
        require(is_alike, "extra and kv differ in their formats, and the tuned MLA needs one")
        require_operands(job.over(job.extra))
    return form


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
    return not (form.quantised or job.result.out.dtype == torch.float32 or (job.extra and form.rope_dim))


def _tensor_maps(job: Attention) -> tuple[TensorMap, ...]:
    """Of the latents and their rope, if the tiles of a row are boxes of them."""
    rows, stores = job.rows, [x.data for x in (job.k, job.rope) if x is not None]
    is_plain = job.indices is None and job.extra is None and job.k.scale is None and rows.starts is None
    if not (is_plain and job.k.paged and rows.page_size % TILE == 0 and all(min(x.strides[:2]) for x in stores)):
        return ()
    return tuple(TensorMap(x[:, :, 0], (1, TILE, 64)) for x in stores)


def _attend_by(program: Program, job: Attention, plan: Plan, next_rows: Buffer | None = None) -> None:
    """With `next_rows`, only to the rows that staging has left over."""
    (count, heads, _), (block, parts, cluster, balance, run_rows, stages) = job.q.shape, plan
    form = FormConfig.of(job.source, job.q.dtype)
    shared = latents_macros(job, SegmentsConfig(balance is not None, run_rows), form)
    # Parts in a scaled float16 move half the bytes, and are still eight times as exact as a result in bfloat16.
    half_parts = program.gpu.has_wgmma and block == WIDE and job.result.out.dtype == torch.bfloat16
    query_blocks = ceil_div(run_rows * heads, block)
    grid = (query_blocks, balance.shares) if balance else (count * parts * query_blocks,)
    with segments(program, job.result, parts // cluster, balance, run_rows, half_parts) as destinations:
        fields: dict[str, Word | Struct] = {**_operands(job, parts), "segments": destinations}
        if not program.gpu.has_wgmma:
            program.launch(AmpereConfig(*shared, heads=block), grid, 256, ampere_bytes(block), **fields)  # type: ignore[misc]
        elif block < WIDE:
            resident = narrow_resident(form.latent_dim) // stages
            out_format = FORMATS[job.result.out.dtype if parts == 1 else torch.float32]
            narrow = NarrowConfig(*shared, block, stages, resident, out_format)  # type: ignore[call-arg]
            program.launch(narrow, grid, 128 * (1 + stages), narrow_bytes(block, form.latent_dim, stages), **fields)
        else:
            # Boxes gain where several blocks share the latents, and so are bound by their products.
            maps, wave = _tensor_maps(job) if query_blocks > 1 else (), program.gpu.multiprocessors
            config = WideConfig(*shared, cluster == 2, half_parts, bool(next_rows), bool(maps))  # type: ignore[call-arg]
            program.launch(
                config, grid, 384, 227 << 10, cluster, maps=maps or None, **fields, wave=wave, next_rows=next_rows
            )


def _attend_in_two_passes(program: Program, job: Attention, form: FormConfig, passes: Passes) -> None:
    (count, heads, _), (parts, slices, tiles) = job.q.shape, passes
    shared, blocks = latents_macros(job, _WHOLE_ROWS, form), (ceil_div(heads, WIDE), count)
    handover = program.scratch((*blocks, tiles, WEIGHTS_BYTES), torch.uint8), tiles
    fields: dict[str, Word | Struct] = {**_operands(job, 1), "handover": handover, "heads": heads}
    program.launch(WeightsConfig(*shared), (parts, *blocks), 384, 227 << 10, **fields)
    fields = {"latents": latents_struct(job.source), "handover": handover, "result": result_struct(job.result)}
    program.launch(SumsConfig(*shared, slice=512 // slices), (slices, *blocks), 640, 227 << 10, **fields)  # type: ignore[misc]


def _attend_in_16_bits(program: Program, job: Attention) -> None:
    (count, heads, _), form = job.q.shape, FormConfig.of(job.source, job.q.dtype)
    length = program.length if job.indices is None else Length(_listed_width(job))
    may_take_passes = job.batch_invariant and program.gpu.has_wgmma and job.extra is None and not form.mixed
    if may_take_passes and (passes := plan_passes(program.gpu, count, heads, length)):
        return _attend_in_two_passes(program, job, form, passes)
    drafts = draft_rows(job) if job.indices is None and job.extra is None else None
    plan = plan_mla(program.gpu, count, heads, length, form.quantised, job.batch_invariant, drafts)
    at_once = rows_at_once(program.gpu, count, heads, _rows_are_alike(job))
    if program.gpu.has_wgmma and plan == Plan(WIDE, 1) and at_once < count and _suits_turns(job, form):
        config = PersistentConfig(*latents_macros(job, _WHOLE_ROWS, form))
        fields = _operands(job, 1) | {"result": result_struct(job.result)}
        return program.launch(config, (ceil_div(heads, WIDE), at_once), 384, 227 << 10, **fields)
    _attend_by(program, job, plan)


def _attend_in_waves(program: Program, job: Attention) -> None:
    (count, heads, _), width, quantised = job.q.shape, _listed_width(job), job.k.scale is not None
    last = rows_in_last_wave(program.gpu, count, heads, width, quantised)
    if quantised and not job.batch_invariant:
        last = last or rows_past_half_wave(program.gpu, count, heads, width)
    for part in pieces(count, count - last):
        _attend_in_16_bits(program, job.cut(part))


def _attend_in_fp8(program: Program, job: Attention) -> None:
    count, heads, _ = job.q.shape
    config = Fp8Config(*latents_macros(job, _WHOLE_ROWS, FormConfig()))
    grid = (ceil_div(heads, WIDE), rows_at_once(program.gpu, count, heads, _rows_are_alike(job)))
    program.launch(config, grid, 512, 227 << 10, **_operands(job, 1), result=result_struct(job.result))


def _attend_to_small_latents(program: Program, job: Attention) -> None:
    (count, heads, _), dim = job.q.shape, job.k.dim
    require(job.indices is not None, f"kv.k has a dim of {dim}, and the tuned dense MLA needs 512")
    require(program.gpu.has_wgmma, f"kv.k has a dim of {dim}, and the tuned MLA needs 512 except on Hopper")
    width = Length(_listed_width(job))
    _attend_by(program, job, plan_small(program.gpu, count, heads, width, dim, job.batch_invariant))


def attend(program: Program, job: Attention) -> None:
    if _covered_form(job).is_small:
        return _attend_to_small_latents(program, job)
    count, heads, dim = job.q.shape
    # Up to 16 heads are bound by their reads, which codes halve.
    is_prefill = heads > 16 and count >= program.gpu.multiprocessors
    is_plain = job.softcap is None and job.result.gate is None and job.result.out.dtype == job.q.dtype
    may_round = job.allows_fp8 and program.gpu.has_wgmma and is_plain and dim == 576 and job.extra is None
    if is_prefill and may_round and (copy := staged(program, job, to_codes=True)):
        _attend_in_fp8(program, copy.job)
    elif is_prefill and job.k.scale is not None and (copy := staged(program, job, to_codes=False)):
        _attend_in_waves(program, copy.job)
    else:
        return _attend_in_waves(program, job)
    if copy.next_rows:
        _attend_by(program, job, plan_leftovers(program.gpu, heads), copy.next_rows)
