"""The launches of the MLA kernels. tuned.py chooses among them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from keysift.attention.job import Attention
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.plan import (
    BAND_TOKENS,
    MOST_FIXED_HEADS,
    TILE,
    WEIGHTS_BYTES,
    WIDE,
    Passes,
    Plan,
    Reading,
    ampere_bytes,
    codes_bytes,
    first_pass_bytes,
    narrow_bytes,
    narrow_resident,
    own_queries,
)
from keysift.attention.mla.sections import NO_SECTIONS, sections
from keysift.attention.mla.sources import LatentsConfig, latents_macros, latents_struct
from keysift.attention.mla.staging import Leftovers
from keysift.attention.segments import SegmentsConfig, is_read_once, segments
from keysift.attention.softmax import scaling_struct
from keysift.attention.splits import FORMATS, floats_struct, result_struct
from keysift.buffer import Buffer
from keysift.runtime.driver import TensorMap
from keysift.runtime.nvrtc import FromAmpere
from keysift.runtime.program import Program, Struct, Word
from keysift.sizes import ceil_div

_WHOLE_ROWS = SegmentsConfig(balanced=False, run_rows=1)


@dataclass(frozen=True)
class WideConfig(LatentsConfig):
    source = "attention/mla/mla_wide.cu"
    paired: bool
    half_parts: bool
    leftovers: bool
    overtakes: bool
    boxed: bool
    long_windows: bool


@dataclass(frozen=True)
class PersistentConfig(LatentsConfig):
    source = "attention/mla/mla_persistent.cu"
    allotted: bool


@dataclass(frozen=True)
class NarrowConfig(LatentsConfig):
    source = "attention/mla/mla_narrow.cu"
    heads: int
    stages: int
    resident: int
    out_format: int
    shared_bytes: int
    adds_parts: bool
    attenders: int = 1


@dataclass(frozen=True)
class CodesConfig(LatentsConfig):
    source = "attention/mla/mla_codes.cu"
    heads: int
    attenders: int
    out_format: int
    shared_bytes: int
    adds_parts: bool


@dataclass(frozen=True)
class AmpereConfig(LatentsConfig, FromAmpere):
    source = "attention/mla/mla_ampere.cu"
    heads: int


class Fp8Config(PersistentConfig):
    source = "attention/mla/mla_fp8.cu"


@dataclass(frozen=True)
class SlicesConfig(LatentsConfig):
    own_queries: int


@dataclass(frozen=True)
class WeightsConfig(SlicesConfig):
    source = "attention/mla/mla_weights.cu"
    shared_bytes: int


@dataclass(frozen=True)
class SumsConfig(SlicesConfig):
    source = "attention/mla/mla_sums.cu"
    slice: int


class ChainConfig(SlicesConfig):
    source = "attention/mla/mla_chain.cu"


def suits_fixed_parts(job: Attention) -> bool:
    return job.q.shape[1] <= MOST_FIXED_HEADS and job.indices is not None


def reading(job: Attention) -> Reading:
    if job.k.scale is None:
        return Reading.VALUES
    keeps_tile_order = job.batch_invariant and not suits_fixed_parts(job)
    return Reading.WIDENED if job.rope_in_values or keeps_tile_order else Reading.CODES


def _operands(job: Attention, parts: int, part_tiles: int = 0) -> dict[str, Struct]:
    latents = latents_struct(job.source, parts, job.extra, part_tiles if parts > 1 else 0)
    return {"latents": latents, "q": floats_struct(job.q), "scaling": (scaling_struct(job),)}


def _tensor_maps(job: Attention) -> tuple[TensorMap, ...]:
    """Of the latents and their rope, if the tiles of a row are boxes of them."""
    rows, stores = job.rows, [x.data for x in (job.k, job.rope) if x is not None]
    is_plain = job.indices is None and job.extra is None and job.k.scale is None and rows.starts is None
    if not (is_plain and job.k.paged and rows.page_size % TILE == 0 and all(min(x.strides[:2]) for x in stores)):
        return ()
    return tuple(TensorMap(x[:, :, 0], (1, TILE, 64)) for x in stores)


@contextlib.contextmanager
def _destinations(program: Program, job: Attention, plan: Plan, half_parts: bool) -> Iterator[tuple[Struct, Struct]]:
    """The `Segments` and `Sections` structs."""
    if plan.sections:
        with sections(program, job.result, plan) as both:
            yield both
    else:
        cutting = plan.parts // plan.cluster, plan.balance, plan.run_rows
        with segments(program, job.result, *cutting, half_parts, plan.part_tiles > 0) as destinations:
            yield destinations, NO_SECTIONS


def attend_by(
    program: Program, job: Attention, plan: Plan, leftovers: Leftovers | None = None, *, long_windows: bool = False
) -> None:
    (count, heads, _), (block, parts, cluster, balance, run_rows, stages, part_tiles, _) = job.q.shape, plan
    form = FormConfig.of(job.source, job.q.dtype)
    query_blocks = ceil_div(run_rows * heads, block)
    read_once = block == WIDE and not form.quantised and is_read_once(program.gpu, job, run_rows, query_blocks)
    cutting = SegmentsConfig(bool(balance), run_rows, read_once, band_tokens=BAND_TOKENS * bool(plan.sections))
    shared = latents_macros(job, cutting, form, part_tiles)
    # Parts in a scaled float16 move half the bytes, and are still eight times as exact as a result in bfloat16.
    half_parts = program.gpu.has_wgmma and block == WIDE and job.result.out.dtype == torch.bfloat16 and not part_tiles
    out_format = FORMATS[job.result.out.dtype if parts == 1 else torch.float32]
    grid = (query_blocks, balance.shares) if balance else (count * parts * query_blocks,)
    in_order = part_tiles > 0
    adds_parts = in_order and parts == 1
    with _destinations(program, job, plan, half_parts) as (destinations, own_sections):
        fields: dict[str, Word | Struct] = {**_operands(job, parts, part_tiles), "segments": destinations}
        if not program.gpu.has_wgmma:
            program.launch(AmpereConfig(*shared, heads=block), grid, 256, ampere_bytes(block), **fields)  # type: ignore[misc]
        elif block < WIDE and reading(job) is Reading.CODES:
            own = block, stages, out_format, codes_bytes(block, stages), adds_parts
            codes = CodesConfig(*shared, *own)  # type: ignore[call-arg]
            program.launch(codes, grid, 128 * (1 + stages), codes.shared_bytes, **fields)
        elif block < WIDE:
            resident = narrow_resident(form.latent_dim) // stages
            shared_bytes = narrow_bytes(block, form.latent_dim, stages, job.batch_invariant and not in_order)
            narrow = NarrowConfig(*shared, block, stages, resident, out_format, shared_bytes, adds_parts)  # type: ignore[call-arg]
            program.launch(narrow, grid, 128 * (1 + stages), shared_bytes, **fields)
        else:
            # Boxes gain where several blocks share the latents, and so are bound by their products.
            maps, wave = _tensor_maps(job) if query_blocks > 1 else (), program.gpu.multiprocessors
            next_rows, round_rows, head_start, overtakes = leftovers or (None, None, None, long_windows)
            macros = cluster == 2, half_parts, bool(next_rows), overtakes, bool(maps), long_windows
            config = WideConfig(*shared, *macros)  # type: ignore[call-arg]
            fields = {"maps": maps or None, **fields, "wave": wave}
            fields |= {"next_rows": next_rows, "round_rows": round_rows, "head_start": head_start}
            program.launch(config, grid, 384, 227 << 10, cluster, overtakes, **fields, sections=own_sections)


def attend_in_two_passes(program: Program, job: Attention, passes: Passes) -> None:
    (count, heads, _), (parts, slices, tiles), form = job.q.shape, passes, FormConfig.of(job.source, job.q.dtype)
    shared, blocks = latents_macros(job, _WHOLE_ROWS, form), (ceil_div(heads, WIDE), count)
    queries = own_queries(heads)
    handover = program.scratch((*blocks, tiles, queries, WEIGHTS_BYTES), torch.uint8), tiles
    fields: dict[str, Word | Struct] = {**_operands(job, 1), "handover": handover, "heads": heads}
    weights = WeightsConfig(*shared, queries, first_pass_bytes(form.quantised))  # type: ignore[call-arg]
    program.launch(weights, (parts, *blocks), 384, weights.shared_bytes, **fields)
    fields = {"latents": fields["latents"], "handover": handover, "result": result_struct(job.result)}
    sums = SumsConfig(*shared, queries, 512 // slices)  # type: ignore[call-arg]
    program.launch(sums, (slices, *blocks), 640, 227 << 10, **fields)
    if job.extra is not None and job.extra.indices is None:
        attend_by(program, job, Plan(WIDE, 1), long_windows=True)


def attend_in_chains(program: Program, job: Attention) -> None:
    (count, heads, _), half = job.q.shape, replace(FormConfig.of(job.source, job.q.dtype), latent_dim=256)
    fields = _operands(job, 1) | {"result": result_struct(job.result)}
    config = ChainConfig(*latents_macros(job, _WHOLE_ROWS, half), own_queries(heads))  # type: ignore[call-arg]
    program.launch(config, (2, ceil_div(heads, WIDE), count), 512, 227 << 10, 2, **fields)


def attend_in_turns(
    program: Program, job: Attention, at_once: int, listed_rows: Buffer | None = None, *, fp8: bool = False
) -> None:
    """To all rows or to those that staging has listed. With `fp8`, the latents are its codes."""
    (count, heads, _), form = job.q.shape, FormConfig() if fp8 else FormConfig.of(job.source, job.q.dtype)
    kernel, threads = (Fp8Config, 512) if fp8 else (PersistentConfig, 384)
    config = kernel(*latents_macros(job, _WHOLE_ROWS, form), listed_rows is not None)  # type: ignore[call-arg]
    grid = (ceil_div(heads, WIDE), min(at_once, count))
    fields = _operands(job, 1) | {"result": result_struct(job.result)}
    program.launch(config, grid, threads, 227 << 10, **fields, listed_rows=listed_rows)
