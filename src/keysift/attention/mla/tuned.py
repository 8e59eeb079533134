"""MLA in CUDA: latents that are both keys and values, with or without rope dimensions."""

import torch

from keysift.attention.job import Attention
from keysift.attention.mla.forms import FormConfig
from keysift.attention.mla.launches import (
    attend_by,
    attend_in_chains,
    attend_in_turns,
    attend_in_two_passes,
    reading,
    suits_fixed_parts,
)
from keysift.attention.mla.plan import (
    TILE,
    WIDE,
    Plan,
    Reading,
    leftover_balance,
    plan_fixed_parts,
    plan_mla,
    plan_passes,
    plan_sections,
    plan_small,
    rows_at_once,
    rows_in_last_wave,
    rows_past_half_wave,
    sectioned_rows,
    suits_chains,
)
from keysift.attention.mla.staging import Staged, staged
from keysift.attention.plan import EXTRA_LENGTH
from keysift.attention.segments import MOST_DRAFT_ROWS, draft_rows
from keysift.attention.softmax import SoftmaxConfig
from keysift.attention.splits import require_operands
from keysift.runtime.program import Length, Program, require
from keysift.sizes import ceil_div, pieces

_LEAST_NARROW_READS = 20  # of a token by up to 32 heads, for its copy in 16 bits to pay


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


def _drafts(job: Attention) -> int | None:
    """For `plan_mla`. From 128 heads on, reading 16-bit latents together gains about 7%. That is lost if sequences
    lack some of their rows, as the blocks for those would idle."""
    if job.indices is not None or job.extra is not None:
        return None
    (count, heads, _), drafts = job.q.shape, draft_rows(job)
    gains = heads < 2 * WIDE or (job.k.scale is None and count >= drafts * job.rows.sequence_count)
    return drafts if gains or drafts > MOST_DRAFT_ROWS else 1


def _attend_invariantly(program: Program, job: Attention) -> bool:
    """In a way that can share a row among blocks, unless none suits."""
    shape, extra = (program.gpu, job.q.shape[0], job.q.shape[1]), job.extra and job.extra.width
    width = program.length if job.indices is None else Length(job.source.width)
    if suits_fixed_parts(job):
        attend_by(program, job, plan_fixed_parts(*shape, job.source.width, reading(job), extra))
    elif passes := plan_passes(*shape, width, reading(job), extra):
        attend_in_two_passes(program, job, passes)
    elif suits_chains(*shape, width, extra):
        attend_in_chains(program, job)
    else:
        return False
    return True


def _attend_in_sections(program: Program, job: Attention) -> None:
    count, heads, _ = job.q.shape
    plan = plan_sections(program.gpu, heads, program.length, 1 if job.rows.one_per_sequence else job.rows.query_length)
    for part in pieces(count, sectioned_rows(plan, heads, program.length)):
        attend_by(program, job.cut(part), plan)


def _attend_in_16_bits(program: Program, job: Attention) -> None:
    (count, heads, _), form = job.q.shape, FormConfig.of(job.source, job.q.dtype)
    if job.batch_invariant and program.gpu.has_wgmma and _attend_invariantly(program, job):
        return None
    length = program.length if job.indices is None else Length(_listed_width(job))
    plan = plan_mla(program.gpu, count, heads, length, reading(job), job.batch_invariant, _drafts(job))
    at_once = rows_at_once(program.gpu, count, heads, _rows_are_alike(job))
    if program.gpu.has_wgmma and plan == Plan(WIDE, 1) and at_once < count and _suits_turns(job, form):
        return attend_in_turns(program, job, at_once)
    attend_by(program, job, plan)


def _attend_in_waves(program: Program, job: Attention) -> None:
    (count, heads, _), width, quantised = job.q.shape, _listed_width(job), job.k.scale is not None
    last = rows_in_last_wave(program.gpu, count, heads, width, reading(job))
    if quantised and not job.batch_invariant:
        last = last or rows_past_half_wave(program.gpu, count, heads, width, reading(job))
    for part in pieces(count, count - last):
        _attend_in_16_bits(program, job.cut(part))


def _attend_to_codes(program: Program, job: Attention) -> Staged | None:
    """To a copy in fp8, if that pays. A last, short wave is faster in 16 bits, where its rows can be split."""
    (count, heads, _), gpu = job.q.shape, program.gpu
    at_once = rows_at_once(gpu, count, heads, _rows_are_alike(job))
    if not (copy := staged(program, job, to_codes=True, wave=at_once)):
        return None
    last = 0 if copy.listed_rows else rows_in_last_wave(gpu, count, heads, _listed_width(job), Reading.WIDENED)
    attend_in_turns(program, copy.job.cut(slice(count - last)), at_once, copy.listed_rows, fp8=True)
    if last:
        _attend_in_16_bits(program, job.cut(slice(count - last, count)))
    return copy


def _may_gain_by_widening(program: Program, job: Attention) -> bool:
    """Where mla_codes.cu can take the cache itself, only a long chunk repays a copy."""
    if job.q.shape[1] > 32 or reading(job) is not Reading.CODES or not program.gpu.has_wgmma or job.indices is None:
        return job.k.scale is not None
    return not program.length.exceeds(job.rows.query_length * job.source.width // _LEAST_NARROW_READS)


def _attend_to_widened(program: Program, job: Attention) -> Staged | None:
    """To a copy in 16 bits, if that pays."""
    count, heads, _ = job.q.shape
    takes_turns = heads > 32 and _rows_are_alike(job) and _suits_turns(job, FormConfig())
    at_once = rows_at_once(program.gpu, count, heads, True) if takes_turns else None
    if not (copy := staged(program, job, to_codes=False, wave=at_once)):
        return None
    if at_once and copy.listed_rows:
        attend_in_turns(program, copy.job, at_once, copy.listed_rows)
    else:
        _attend_in_waves(program, copy.job)
    return copy


def _attend_to_small_latents(program: Program, job: Attention) -> None:
    (count, heads, _), dim = job.q.shape, job.k.dim
    require(job.indices is not None, f"kv.k has a dim of {dim}, and the tuned dense MLA needs 512")
    require(program.gpu.has_wgmma, f"kv.k has a dim of {dim}, and the tuned MLA needs 512 except on Hopper")
    width = Length(_listed_width(job))
    attend_by(program, job, plan_small(program.gpu, count, heads, width, dim, job.batch_invariant))


def attend(program: Program, job: Attention) -> None:
    if _covered_form(job).is_small:
        return _attend_to_small_latents(program, job)
    if job.batch_invariant and program.gpu.has_wgmma and job.indices is None and job.extra is None:
        return _attend_in_sections(program, job)
    count, heads, dim = job.q.shape
    # Up to 16 heads are bound by their reads, which codes halve. Up to 32 gain little by a copy.
    may_copy = heads > 32 or (heads > 16 and count >= program.gpu.multiprocessors)
    is_plain = job.softcap is None and job.result.gate is None and job.result.out.dtype == job.q.dtype
    may_round = job.allows_fp8 and program.gpu.has_wgmma and is_plain and dim == 576 and job.extra is None
    copy = _attend_to_codes(program, job) if may_copy and may_round else None
    if may_copy and copy is None and _may_gain_by_widening(program, job):
        copy = _attend_to_widened(program, job)
    if copy is None:
        _attend_in_waves(program, job)
    elif copy.leftovers:
        attend_by(program, job, Plan(WIDE, 1, balance=leftover_balance(program.gpu, heads)), copy.leftovers)
