"""The host's side of sections.cuh."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from keysift.attention.job import Result
from keysift.attention.mla.plan import RECORD_BYTES, SECTION_PARTS, SLOT_BYTES, Plan, single_slots
from keysift.attention.splits import result_struct
from keysift.device.shares import balance_struct
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Program, Struct

NO_SECTIONS = (None, None, 0)
_SUM_BYTES = 32
_FEW_BLOCKS = 2  # of the merge for each multiprocessor, with which it takes a row's sections side by side


@dataclass(frozen=True)
class MergeSectionsConfig(Config):
    source = "attention/mla/merge_sections.cu"
    teams: int


@contextlib.contextmanager
def sections(program: Program, result: Result, plan: Plan) -> Iterator[tuple[Struct, Struct]]:
    """The `Segments` and `Sections` structs for one kernel. Leaving the block merges the rows of several parts."""
    (count, heads, _), whole = result.out.shape, result_struct(result)
    records = program.scratch((count, heads, plan.sections * SECTION_PARTS, RECORD_BYTES), torch.uint8)
    slots = program.scratch((count * plan.sections + single_slots(plan), heads, SLOT_BYTES), torch.uint8)
    own = records, slots, plan.sections
    yield (*whole, *(0,) * len(whole), None, *balance_struct(plan.balance)), own
    teams = SECTION_PARTS if count * heads <= _FEW_BLOCKS * program.gpu.multiprocessors else 1
    shared_bytes = SECTION_PARTS**2 * RECORD_BYTES + teams * 128 * _SUM_BYTES
    program.launch(MergeSectionsConfig(teams), (heads, count), 128 * teams, shared_bytes, sections=own, result=whole)
