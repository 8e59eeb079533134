"""Calls into SGLang's kernels. They are built beforehand as tvm-ffi modules, as docs/commands.md describes."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keysift_bench import peers
from keysift_bench.inputs import FP8, LATENT_DIM, PAGE, Indexer
from keysift_bench.workload import Call

FOLDER = "SGLANG_KERNELS"
MOST_K = 2048
MOST_CLUSTERED_ROWS = 512  # beyond, the decode entry gives a row one block, as the prefill entry does


@functools.cache
def _load(path: Path) -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(str(path))


def _module(name: str) -> Any:
    path = Path(os.environ.get(FOLDER, ""), f"{name}.so")
    if FOLDER not in os.environ or not path.is_file():
        raise ImportError(f"{FOLDER} names no folder that holds {path.name}")
    return _load(path)


def decode_topk(scores: Call, lengths: Tensor, k: int, table: Tensor | None = None, *, mode: int = 1) -> Call:
    """Positions or, with a `table`, slots. A server plans once for all layers, so the plan is not timed."""
    module = _module(f"topk_mode{mode}")
    out, plan = lengths.new_empty(len(lengths), k), lengths.new_zeros(len(lengths) + 1, 2)
    module.plan(lengths, plan, -1)  # -1 lets it choose which rows get a cluster

    def call() -> Tensor:
        module.paged(scores(), lengths, table, out, PAGE, plan, None)
        return out

    return call


def prefill_topk(scores: Call, lengths: Tensor, k: int, starts: Tensor | None = None, *, mode: int = 1) -> Call:
    module = _module(f"topk_mode{mode}")
    out, offsets = lengths.new_empty(len(lengths), k), torch.zeros_like(lengths)

    def call() -> Tensor:
        module.ragged(scores(), lengths, starts, offsets, out)
        return out

    return call


def deep_select(scores: Tensor, k: int) -> Call:
    """Of whole bfloat16 rows."""
    module, out = _module("deep_select_bf16"), scores.new_empty(len(scores), k, dtype=torch.int32)

    def call() -> Tensor:
        module.topk(scores, None, out, None, None, None, None, 0, k, scores.nbytes, -1, 0.0, False)
        return out

    return call


def exact_pair(x: Indexer, k: int, *, slots: bool = False) -> Call:
    """DeepGEMM's scores, as a dependent launch like SGLang's own, and then its top-k."""
    import deep_gemm

    plain, rows = peers.deep_gemm_scores(x), x.rows

    def scores() -> Tensor:
        deep_gemm.set_pdl(True)
        try:
            return plain()
        finally:
            deep_gemm.set_pdl(False)

    if rows.page_table is None:
        return prefill_topk(scores, peers.lengths_of(rows), k, rows.starts)
    return decode_topk(scores, rows.ends, k, rows.page_table if slots else None)


def fp8_mla_prefill(q: Tensor, latents: Tensor) -> Call:
    """Attention over `[T, 1, k]` slots, none of them -1, in fp8 products. Rounding the operands is not timed."""
    module, scale = _module("mla_fp8"), q.new_ones(1, dtype=torch.float32)
    out, (peaks, lse) = q.new_empty(*q.shape[:2], LATENT_DIM), scale.new_empty(2, *q.shape[:2])
    codes = q.to(FP8), latents.to(FP8)

    def call(slots: Tensor) -> Tensor:
        module.run(*codes, slots, scale, scale, out, peaks, lse, q.shape[-1] ** -0.5)
        return out

    return call
