"""The host's side of segments.cuh: the decode kernels split rows either by a fixed plan or by their real lengths."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from keysift.attention.job import Attention, Result
from keysift.attention.splits import SUM_BYTES, destination, partials, result_struct, vectors_per_head
from keysift.device.shares import MOST_STEPS, Balance, balance_struct
from keysift.runtime.backend import Gpu
from keysift.runtime.nvrtc import Config, FromAmpere
from keysift.runtime.program import Length, Program, Struct
from keysift.sizes import ceil_div

STEP = 64  # tokens in the least step of a share
MOST_DRAFT_ROWS = 8  # a batch with more rows to a sequence is a prefill
_MOST_ROWS = 8192  # every block reads the ends of all
_FEW_STEPS = 4  # for a share, or in a row
_MERGE_THREADS = 128
_MERGE_VECTORS = 2 * _MERGE_THREADS  # for one block, of a run in two parts


@dataclass(frozen=True)
class SegmentsConfig(Config):
    balanced: bool
    run_rows: int
    read_once: bool = False
    step_tokens: int = STEP  # what a block takes in one round
    band_tokens: int = 0  # for runs.cuh


@dataclass(frozen=True)
class MergeSharesConfig(FromAmpere):
    source = "attention/merge_shares.cu"
    vectors_per_head: int
    half_parts: bool


def can_balance(rows: int, length: Length, most_rows: int = _MOST_ROWS) -> bool:
    return rows <= most_rows and not length.exceeds(MOST_STEPS // rows * STEP)


def repays_balancing(rows: int, shares: int, length: Length) -> bool:
    """With few steps in all, no division of them is slow, and a fixed one starts and merges sooner."""
    return length.exceeds(max(_FEW_STEPS * shares // rows, _FEW_STEPS) * STEP) and can_balance(rows, length)


def draft_rows(job: Attention) -> int:
    """How many adjacent rows may read their keys together."""
    shares_keys = job.indices is None and not job.batch_invariant and not job.rows.one_per_sequence
    return job.rows.query_length if shares_keys else 1


def is_read_once(gpu: Gpu, job: Attention, run_rows: int, query_blocks: int) -> bool:
    """For copier.cuh. `query_blocks` share out the queries that a run has for one KV head."""
    has_one_reader = query_blocks == 1 and job.rows.query_length <= run_rows
    return gpu.has_wgmma and job.k.paged and job.extra is None and has_one_reader


@contextlib.contextmanager
def segments(
    program: Program,
    result: Result,
    parts: int,
    balance: Balance | None,
    run_rows: int,
    half_parts: bool = False,
    in_order: bool = False,
) -> Iterator[Struct]:
    """The `Segments` struct for one kernel. Leaving the block merges the rows that it has split."""
    if balance is None:
        with destination(program, result, parts, half_parts, in_order) as whole:
            yield *whole, *(0,) * len(whole), None, *balance_struct(None)
        return
    heads, vectors = result.out.shape[1], vectors_per_head(result, half_parts)
    partial = partials(program, result, 2 * balance.shares * run_rows, half_parts)
    continued = program.scratch((balance.shares, 4), torch.int32)
    yield *result_struct(result), *result_struct(partial), continued, *balance_struct(balance)
    program.launch(
        MergeSharesConfig(vectors, half_parts),
        (ceil_div(run_rows * heads * vectors, _MERGE_VECTORS), balance.shares),
        _MERGE_THREADS,
        _MERGE_THREADS * SUM_BYTES,
        partials=partial[:2],
        continued=continued,
        run_rows=run_rows,
        result=result_struct(result),
    )
