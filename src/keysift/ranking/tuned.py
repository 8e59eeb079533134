"""The Hopper top-k kernels."""

from dataclasses import dataclass

import torch

from keysift.buffer import Buffer
from keysift.device.packing import PackingConfig, packing_struct
from keysift.device.struct_args import element_bytes, matrix_struct
from keysift.ranking.job import Ranking
from keysift.ranking.plan import CAPACITY, MOST_K, Plan, plan_ranking, planned_width, sample_depth
from keysift.runtime.nvrtc import Config, FromAmpere
from keysift.runtime.program import Declined, Program, Struct
from keysift.sizes import ceil_div

_FORMATS = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}
_LINE_BYTES = 128
_MOST_LISTS = 32  # of one block, as in topk_list.cu
_POST_HEAD = 16  # words, as in helpers.cuh


@dataclass(frozen=True)
class JobConfig(Config):
    """The macros of row.cuh. A tensor of 0 bytes is missing."""

    packing: PackingConfig
    lengths_bytes: int = 0
    starts_bytes: int = 0
    offsets_bytes: int = 0
    sequences_bytes: int = 0
    table_bytes: int = 0
    out_rows_bytes: int = 0
    wanted_bytes: int = 0
    values: bool = False
    skips_absent: bool = False
    aligned: bool = False
    writes_vectors: bool = False
    discard: bool = False
    asks_early: bool = False
    known_lengths: bool = False
    leaves_short: bool = False

    @classmethod
    def of(cls, job: Ranking, wanted: Buffer | None, asks_early: bool) -> "JobConfig":
        aligned, is_known = job.starts is None and _has_whole_vectors(job), job.known_rows is not None
        packing = PackingConfig.of(job.packing)
        return cls(
            packing,
            lengths_bytes=element_bytes(job.lengths),
            starts_bytes=element_bytes(job.starts),
            offsets_bytes=element_bytes(job.offsets),
            sequences_bytes=element_bytes(job.sequences),
            table_bytes=element_bytes(job.page_table),
            out_rows_bytes=element_bytes(job.out_rows),
            wanted_bytes=element_bytes(wanted),
            values=job.values is not None,
            skips_absent=job.skip_absent,
            aligned=aligned,
            writes_vectors=job.indices.is_aligned() and job.indices.shape[1] % 4 == 0,
            discard=_may_discard(job),
            asks_early=asks_early and aligned and job.lengths is not None and not is_known and not packing.packed,
            known_lengths=is_known,
            leaves_short=job.leaves_short,
        )


@dataclass(frozen=True)
class ShortConfig(FromAmpere):
    source = "ranking/topk_short.cu"
    format: str
    score_bytes: int
    threads: int
    items: int
    resident: int
    digit_bits: int
    job: JobConfig


@dataclass(frozen=True)
class LongConfig(ShortConfig):
    source = "ranking/topk_long.cu"
    capacity: int
    helped: bool


@dataclass(frozen=True)
class ClusterConfig(ShortConfig):
    source = "ranking/topk_cluster.cu"
    capacity: int
    dealt: bool  # a cluster may have several rows
    longest_alone: int  # a longer row gets a team


class ListConfig(ShortConfig):
    source = "ranking/topk_list.cu"


def _shape(dtype: torch.dtype, plan: Plan) -> tuple[str, int, int, int, int, int]:
    return _FORMATS[dtype], dtype.itemsize, plan.threads, plan.items, plan.resident, plan.digit_bits


def _job_struct(job: Ranking, wanted: Buffer | None) -> Struct:
    """The `Job` of row.cuh."""
    table, rows = job.page_table, job.known_rows
    table_sizes = (0, 0, 0, 0) if table is None else (table.stride(0), *table.shape, job.page_size)
    return (
        *matrix_struct(job.scores),
        job.scores.shape[1] if rows is None else rows.limit,
        *matrix_struct(job.indices),
        job.indices.shape[1],
        *matrix_struct(job.values),
        *(job.lengths, job.starts, job.offsets, job.sequences, table),
        *(table_sizes if rows is None else (0, rows.sequence_count, 0, 0)),
        job.out_rows,
        job.indices.shape[0],
        wanted,
        *packing_struct(job.packing),
    )


def _has_whole_vectors(job: Ranking) -> bool:
    return job.scores.is_aligned(4 * job.scores.dtype.itemsize)


def _may_discard(job: Ranking) -> bool:
    """L2 discards whole lines, so a row must share none with other data."""
    return job.discardable and job.scores.is_aligned(_LINE_BYTES)


def _width(program: Program, job: Ranking) -> int:
    return planned_width(program, job, 0 if _has_whole_vectors(job) else 3)


def _plan(program: Program, job: Ranking) -> Plan | None:
    rows, k, packed = job.scores.shape[0], job.indices.shape[1], PackingConfig.of(job.packing).packed
    return plan_ranking(program.gpu, rows, _width(program, job), k, job.scores.dtype.itemsize, packed)


def discards(program: Program, job: Ranking) -> bool:
    """Whether `rank` will drop the scores from L2, so that they are never written back."""
    return "cuda" not in program.barred and _may_discard(job) and _plan(program, job) is not None


def rank(program: Program, job: Ranking, wanted: Buffer | None = None) -> None:
    """Rows that have 0 in `wanted` are left as they are, if the scores are too wide for topk_short.cu."""
    plan, rows, k = _plan(program, job), job.scores.shape[0], job.indices.shape[1]
    if plan is None:
        raise Declined(f"k is {k}, and the tuned top-k takes more than {MOST_K} only from up to 32768 scores")
    if job.known_rows is not None:
        job = job._replace(lengths=job.known_rows.ends, sequences=job.known_rows.sequences)
    shape = _shape(job.scores.dtype, plan)
    # Among more rows, asking early for scores that short ones lack costs more than it saves.
    is_few = rows <= program.gpu.multiprocessors and not plan.helpers
    form = JobConfig.of(job, wanted, is_few and _width(program, job) > k)
    post_words = _POST_HEAD + plan.capacity
    plan = plan._replace(helpers=min(plan.helpers, job.scratch_bytes // (8 * post_words)))
    block, depth = (plan.threads, plan.shared_bytes), sample_depth(k, plan.capacity)
    if plan.clusters:
        config = ClusterConfig(*shape, form, plan.capacity, rows > plan.clusters, plan.longest_alone)
        grid = (plan.cluster, plan.clusters)
        program.launch(config, grid, *block, plan.cluster, rows=rows, depth=depth, job=_job_struct(job, wanted))
    elif plan.long:
        program.launch(
            LongConfig(*shape, form, plan.capacity, helped=plan.helpers > 0),
            (plan.helpers + rows,),
            *block,
            depth=depth,
            helpers=plan.helpers,
            early_rows=plan.early_rows(program.gpu),
            posts=program.scratch((plan.helpers, post_words), torch.int64) if plan.helpers else None,
            job=_job_struct(job, wanted),
        )
    else:
        program.launch(ShortConfig(*shape, form), (rows,), *block, job=_job_struct(job, wanted))


def rank_lists(program: Program, job: Ranking, lists: Buffer, sizes: Buffer, retry_ends: Buffer) -> None:
    """Ranks the lists that scoring has sifted, in the place of `job.scores`, for `k` up to a quarter of their capacity.

    A row whose list overflowed or came short is not written. `retry_ends` gets its end, and 0 for the other rows. All
    buffers are contiguous.
    """
    plan, rows = Plan(True, 512, CAPACITY // 512, 2), sizes.shape[0]
    wave = plan.resident * program.gpu.multiprocessors
    program.launch(
        ListConfig(*_shape(torch.float32, plan), JobConfig(PackingConfig.of(job.packing))),
        (min(rows, ceil_div(rows, _MOST_LISTS * wave) * wave),),
        plan.threads,
        plan.shared_bytes,
        lists=lists,
        sizes=sizes,
        starts=job.starts,
        lengths=job.lengths,
        indices=job.indices,
        values=job.values,
        rows=rows,
        k=job.indices.shape[1],
        retry_ends=retry_ends,
        packing=packing_struct(job.packing),
    )
