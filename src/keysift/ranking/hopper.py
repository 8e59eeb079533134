"""Launches the Hopper top-k kernels."""

import torch
from torch import Tensor

from keysift.device import nvrtc
from keysift.device.backend import gpu
from keysift.device.layout import ceil_div, is_aligned
from keysift.ranking.job import ABSENT_BITS, Ranking
from keysift.ranking.plan import CAPACITY, Plan, plan_ranking, sample_depth

_FORMATS = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}
_L2_BYTES = 32 << 20  # scores that are more than this have been written back already


def _matrix(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), x.stride(0))


def _job_struct(job: Ranking) -> tuple[int, ...]:
    """The `Job` of row.cuh."""
    (rows, width), (address, stride), table = job.scores.shape, _matrix(job.scores), job.page_table
    return (
        address,
        address + ((rows - 1) * stride + width) * job.scores.element_size(),
        stride,
        width,
        *_matrix(job.indices),
        job.indices.shape[1],
        *_matrix(job.values),
        *nvrtc.ints(job.lengths),
        *nvrtc.ints(job.starts),
        *nvrtc.ints(job.offsets),
        *nvrtc.ints(job.sequences),
        *nvrtc.ints(table),
        *((0, 0, 0, 0) if table is None else (table.stride(0), *table.shape, job.page_size)),
        ABSENT_BITS if job.skip_absent else 0,
    )


def launch(job: Ranking, plan: Plan) -> None:
    scores, rows = job.scores, job.scores.shape[0]
    defines: dict[str, int | str] = {
        "FORMAT": _FORMATS[scores.dtype],
        "SCORE_BYTES": scores.element_size(),
        "THREADS": plan.threads,
        "ITEMS": plan.items,
        "RESIDENT": plan.resident,
        "DIGIT_BITS": plan.digit_bits,
    }
    grid = (plan.cluster, rows) if plan.cluster > 1 else (rows,)
    shape = (grid, plan.threads, plan.shared_bytes, plan.cluster, True)
    if plan.long:
        discard = job.spent and job.values is None and scores.nbytes <= _L2_BYTES
        defines |= {"CAPACITY": CAPACITY, "CLUSTERED": plan.cluster > 1, "DISCARD": discard}
        kernel = nvrtc.kernel("ranking/topk_long.cu", scores.device, **defines)
        depth, share = sample_depth(job.indices.shape[1]), ceil_div(1 << 32, plan.cluster)
        kernel.launch(*shape, job=_job_struct(job), depth=depth, share=share)
    else:
        nvrtc.kernel("ranking/topk_short.cu", scores.device, **defines).launch(*shape, job=_job_struct(job))


def rank(job: Ranking) -> bool:
    scores = job.scores
    width = scores.shape[1] + (0 if is_aligned(scores, 4 * scores.element_size()) else 3)
    plan = plan_ranking(scores.shape[0], width, job.indices.shape[1], gpu(scores.device).multiprocessors)
    if plan is not None:
        launch(job, plan)
    return plan is not None
