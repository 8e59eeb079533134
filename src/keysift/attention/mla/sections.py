"""The host's side of sections.cuh."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from keysift.attention.job import Result
from keysift.attention.mla.plan import SECTION_PARTS, SLOT_BYTES, Plan
from keysift.attention.splits import result_struct
from keysift.device.shares import balance_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program, Struct

NO_SECTIONS = (None, None, 0)
_RECORD_BYTES = 16


@dataclass(frozen=True)
class MergeSectionsConfig(Config):
    source = "attention/mla/merge_sections.cu"


@contextlib.contextmanager
def sections(program: Program, result: Result, plan: Plan) -> Iterator[tuple[Struct, Struct]]:
    """The `Segments` and `Sections` structs for one kernel. Leaving the block merges the rows of several parts."""
    assert plan.balance is not None
    (count, heads, _), whole = result.out.shape, result_struct(result)
    singles = plan.balance.shares * (SECTION_PARTS - 1) * plan.run_rows
    records = program.scratch((count, heads, plan.sections * SECTION_PARTS, _RECORD_BYTES), torch.uint8)
    slots = program.scratch((count * plan.sections + singles, heads, SLOT_BYTES), torch.uint8)
    own = records, slots, plan.sections
    yield (*whole, *(0,) * len(whole), None, *balance_struct(plan.balance)), own
    shared_bytes = SECTION_PARTS**2 * _RECORD_BYTES
    program.launch(MergeSectionsConfig(), (heads, count), 128, shared_bytes, sections=own, result=whole)
