"""Launches the Hopper top-k kernels."""

import torch
from torch import Tensor

from keysift.device import nvrtc
from keysift.device.backend import gpu
from keysift.device.layout import ceil_div, is_aligned
from keysift.device.struct_args import matrix_struct
from keysift.ranking.job import ABSENT_BITS, Ranking
from keysift.ranking.plan import CAPACITY, Plan, plan_ranking, sample_depth

_FORMATS = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}
_LINE_BYTES = 128


def _ints(x: Tensor | None) -> nvrtc.Struct:
    """The `Ints` of row.cuh."""
    return x, x is not None and x.element_size() == 8


def _job_struct(job: Ranking) -> nvrtc.Struct:
    """The `Job` of row.cuh."""
    (rows, width), table = job.scores.shape, job.page_table
    return (
        *matrix_struct(job.scores),
        ((rows - 1) * job.scores.stride(0) + width) * job.scores.element_size(),
        width,
        *matrix_struct(job.indices),
        job.indices.shape[1],
        *matrix_struct(job.values),
        *_ints(job.lengths),
        *_ints(job.starts),
        *_ints(job.offsets),
        *_ints(job.sequences),
        *_ints(table),
        *((0, 0, 0, 0) if table is None else (table.stride(0), *table.shape, job.page_size)),
        *_ints(job.out_rows),
        job.indices.shape[0],
        ABSENT_BITS if job.skip_absent else 0,
    )


def _defines(dtype: torch.dtype, plan: Plan, discard: bool = False) -> dict[str, int | str]:
    return {
        "DISCARD": discard,
        "FORMAT": _FORMATS[dtype],
        "SCORE_BYTES": dtype.itemsize,
        "THREADS": plan.threads,
        "ITEMS": plan.items,
        "RESIDENT": plan.resident,
        "DIGIT_BITS": plan.digit_bits,
    }


def _may_discard(job: Ranking) -> bool:
    """L2 discards whole lines, so a row must share none with other data."""
    return job.discardable and is_aligned(job.scores, _LINE_BYTES)


def launch(job: Ranking, plan: Plan, wanted: Tensor | None = None) -> None:
    """With a long plan, rows that have 0 in `wanted` are left as they are."""
    scores, rows = job.scores, job.scores.shape[0]
    defines = _defines(scores.dtype, plan, _may_discard(job))
    grid = (plan.cluster, rows) if plan.cluster > 1 else (rows,)
    shape = (grid, plan.threads, plan.shared_bytes, plan.cluster, True)
    if plan.long:
        defines |= {"CAPACITY": CAPACITY, "CLUSTERED": plan.cluster > 1}
        kernel = nvrtc.kernel("ranking/topk_long.cu", scores.device, **defines)
        depth, share = sample_depth(job.indices.shape[1]), ceil_div(1 << 32, plan.cluster)
        kernel.launch(*shape, job=_job_struct(job), depth=depth, share=share, wanted=wanted)
    else:
        nvrtc.kernel("ranking/topk_short.cu", scores.device, **defines).launch(*shape, job=_job_struct(job))


def _plan(job: Ranking) -> Plan | None:
    scores = job.scores
    width = scores.shape[1] + (0 if is_aligned(scores, 4 * scores.element_size()) else 3)
    return plan_ranking(scores.shape[0], width, job.indices.shape[1], gpu(scores.device).multiprocessors)


def discards(job: Ranking) -> bool:
    return _plan(job) is not None and _may_discard(job)


def rank(job: Ranking, wanted: Tensor | None = None) -> bool:
    plan = _plan(job)
    if plan is not None:
        launch(job, plan, wanted)
    return plan is not None


def rank_lists(job: Ranking, lists: Tensor, sizes: Tensor, retry_ends: Tensor) -> None:
    """Ranks the lists that scoring has sifted, in the place of `job.scores`, for `k` up to a quarter of their capacity.

    A row whose list overflowed or came short is not written. `retry_ends` gets its end, and 0 for the other rows. All
    tensors are contiguous.
    """
    plan = Plan(True, 512, CAPACITY // 512, 2)
    nvrtc.kernel("ranking/topk_list.cu", lists.device, **_defines(torch.float32, plan)).launch(
        (len(sizes),),
        plan.threads,
        plan.shared_bytes,
        1,
        True,
        lists=lists,
        sizes=sizes,
        starts=job.starts,
        lengths=job.lengths,
        indices=job.indices,
        values=job.values,
        k=job.indices.shape[1],
        retry_ends=retry_ends,
    )
