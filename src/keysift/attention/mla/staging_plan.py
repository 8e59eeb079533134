"""Whether a copy of a prefill's latents pays, and how large it is. staging.py makes it."""

from typing import NamedTuple

from keysift.attention.job import Attention, Source
from keysift.attention.mla.plan import TILE, WIDE
from keysift.attention.plan import pages_of_each
from keysift.attention.segments import MOST_DRAFT_ROWS, can_balance
from keysift.runtime.program import Length, Program
from keysift.sizes import ceil_div

_MOST_BYTES = 512 << 20
# Reads of a token by a block of heads, on average, for its copy to pay, by `forms`.
_LEAST_READS = {(True, False): 12, (True, True): 5, (False, True): 12}
# The same where the GPU chooses. Rows that it leaves over are slower than those of a call that makes no copy.
_LEAST_ALLOTTED_READS = {(True, False): 9, (True, True): 4.5, (False, True): 11}
# The waves of blocks that a chunk must pass for a copy to pay, and a batch for the GPU's choosing to pay.
_FEW_WAVES = {(True, False): 0.24, (True, True): 0.5, (False, True): 1}
_FEW_ALLOTTED_WAVES = {(True, False): 3, (True, True): 1, (False, True): 3}
_USUAL_WIDTH = 2048  # of the rows in those waves
_ROW_TOKENS = 10 * TILE  # a copy speeds up a row's start by as much as it does so many tokens
_LEAST_WAVE_TOKENS = 8 * TILE  # for each multiprocessor
_LEAST_DENSE_ROWS = 32  # of a sequence
_FEW_TOKENS = 8  # for each row: copying them takes less time than choosing among them
_MOST_TABLE_ENTRIES = 1 << 22
_MOST_ALLOTTED_ROWS = 65536  # each block that takes the leftovers looks at all of them
MOST_ALLOTTED_SEQUENCES = 1024  # the threads of allot_pages.cu


class Extent(NamedTuple):
    pages: int
    each: int = 0  # pages of one sequence in the copy's table, or 0 if it is of the whole store


class StagingPlan(NamedTuple):
    program: Program
    job: Attention
    to_codes: bool

    @property
    def forms(self) -> tuple[bool, bool]:
        """Whether the cache and the copy hold codes."""
        return self.job.k.scale is not None, self.to_codes

    @property
    def waves(self) -> float:
        count, heads, _ = self.job.q.shape
        return count * ceil_div(heads, WIDE) / self.program.gpu.multiprocessors

    @property
    def is_tuned_prefill(self) -> bool:
        """Only on Hopper, and with one cache, is a small chunk copied or the choice left to the GPU."""
        return self.program.gpu.has_wgmma and self.job.extra is None and self.job.rows.query_length > MOST_DRAFT_ROWS

    def repays_a_launch(self) -> bool:
        """Any call that fills the GPU does, and a smaller sparse chunk if its rows are long enough."""
        program, job, _ = self
        if job.rows.size >= program.gpu.multiprocessors:
            return True
        if not (self.is_tuned_prefill and self.waves > _FEW_WAVES[self.forms]):
            return False
        least = int(_LEAST_WAVE_TOKENS / self.waves)
        return job.source.width >= least and program.length.exceeds(least - 1)

    def repays_allotting(self) -> bool:
        """If its contexts turn out long, that costs a call 13 to 36 us."""
        if self.job.indices is None:
            return True
        row = (self.job.source.width + _ROW_TOKENS) / (_USUAL_WIDTH + _ROW_TOKENS)
        return self.waves * row > _FEW_ALLOTTED_WAVES[self.forms]

    def least_reads(self, *, allotted: bool) -> float:
        reads = (_LEAST_ALLOTTED_READS if allotted else _LEAST_READS)[self.forms]
        return reads / ceil_div(self.job.q.shape[1], WIDE)

    def most_pages(self, source: Source, *, allotted: bool) -> int:
        """That fit in the scratch, and may be read often enough to repay their conversion."""
        rows, most = source.rows, _MOST_BYTES // (644 if self.to_codes else 1152)
        if source.indices is not None:
            most = min(most, int(rows.size * source.width / self.least_reads(allotted=allotted)))
        return most // max(rows.page_size, 1)

    def extent(self, source: Source, length: Length | None) -> Extent | None:
        """Of a copy of all that the rows may see, if that pays."""
        rows, pages, most = source.rows, source.k.data.shape[0], self.most_pages(source, allotted=False)
        if source.indices is None and rows.size < _LEAST_DENSE_ROWS * rows.sequence_count:
            return None
        if length is not None and source.k.paged:
            fitting = min(most, pages - 1) // rows.sequence_count
            if (each := pages_of_each(length, rows.page_size, fitting)) <= fitting:
                return Extent(rows.sequence_count * each, each)
        return Extent(pages) if pages <= most else None

    def allotted_extent(self, whole: Extent | None) -> Extent | None:
        """Of a copy for the sequences that the GPU chooses, if that can do better than the `whole`."""
        (program, job, _), rows = self, self.job.rows
        if not (self.is_tuned_prefill and job.k.paged):
            return None
        if not (1 < rows.sequence_count <= MOST_ALLOTTED_SEQUENCES and self.repays_allotting()):
            return None
        if whole and whole.pages * rows.page_size <= _FEW_TOKENS * max(rows.size, 2048):
            return None
        most = self.most_pages(job.source, allotted=True)
        if not (most and can_balance(rows.size, program.length, _MOST_ALLOTTED_ROWS)):
            return None
        each = pages_of_each(program.length, rows.page_size, most)
        fits = rows.sequence_count * each <= _MOST_TABLE_ENTRIES
        return Extent(min(most, rows.sequence_count * each), each) if fits else None
