"""Dense attention on Hopper for rows that come many to a sequence, over 16-bit keys and values."""

from dataclasses import dataclass

from keysift.attention.job import Attention
from keysift.attention.segments import MOST_DRAFT_ROWS, SegmentsConfig, can_balance, is_read_once, segments
from keysift.attention.softmax import SoftmaxConfig, scaling_struct
from keysift.attention.splits import floats_struct, require_operands
from keysift.device.shares import Balance
from keysift.device.stretches import Stretches
from keysift.device.struct_args import RowsConfig, strided_struct
from keysift.formats import Format
from keysift.rows import BoundRows
from keysift.runtime.backend import Gpu
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Length, Program, Struct, require
from keysift.sizes import ceil_div

_DIMS = (64, 128, 256)
QUERIES = 128  # in one block
_THREADS = 384
WINGED_TILE, _WING = 64, 16  # tokens
_LEAST_QUERIES = 33  # of one sequence and KV head; a block of decode.cu takes fewer
_LEAST_SPAN = 1024  # tokens in one part
_FEW_BLOCKS = 8  # whose partial results are so small that shorter parts repay them
_LONGEST_UNSHARED = 8192  # of a lone sequence with draft rows. Past it, most fixed parts may be empty.
_STEP_TOKENS = 128  # of a share: one tile, or two. Starting on a run costs about as much.


@dataclass(frozen=True)
class PrefillConfig(Config):
    source = "attention/prefill/prefill.cu"
    rows: RowsConfig
    softmax: SoftmaxConfig
    segments: SegmentsConfig
    dim: int
    index_block: int  # 0 for dense attention
    wing: int
    stretch: int  # the most rows that a union has
    index_bytes: int = 0  # it reads unions, and never the lists


def _useful_parts(blocks: int, length: int) -> int:
    """Few blocks have a part for each of their first eight steps, and then one for every two."""
    steps = length // _STEP_TOKENS
    return max(min(steps, 8), steps // 2) if blocks <= _FEW_BLOCKS else length // _LEAST_SPAN


def plan(gpu: Gpu, rows: BoundRows, kv_heads: int, group: int, length: Length) -> Stretches:
    stretch = QUERIES // group
    blocks = ceil_div(rows.size, stretch) * kv_heads
    parts = length.ask(lambda n: max(min(gpu.multiprocessors // blocks, _useful_parts(blocks, n)), 1))
    return Stretches.of(gpu, rows, kv_heads, stretch, parts)


def plan_drafts(gpu: Gpu, rows: BoundRows, kv_heads: int, group: int, length: Length) -> Balance | None:
    """Sequences whose rows each fit in one block are shared out by their real lengths."""
    shares, fit = gpu.multiprocessors // kv_heads, rows.query_length <= min(MOST_DRAFT_ROWS, QUERIES // group)
    if not (fit and rows.sequences is not None and shares > 1):
        return None
    is_ragged = rows.sequence_count > 1 or length.exceeds(_LONGEST_UNSHARED)
    return Balance(shares, 1) if is_ragged and can_balance(rows.size, length) else None


def require_covered(job: Attention) -> None:
    q, k, v, rows = job.q, job.k, job.values, job.rows
    group = q.shape[1] // k.heads
    require(job.v is not None and job.rope is None and not job.batch_invariant)
    require(not rows.one_per_sequence, "rows has a max_query_length above 1, but no sequences")
    require(group <= QUERIES, f"q has {group} heads for each of kv, and the tuned prefill takes {QUERIES}")
    least = ceil_div(_LEAST_QUERIES, group)
    require(
        rows.query_length >= least, f"rows has {rows.query_length} to a sequence, and the tuned prefill needs {least}"
    )
    require(
        k.format == v.format == Format(q.dtype, k.dim) and k.dim in _DIMS,
        f"kv holds {k.format} and {v.format}, and the tuned prefill needs 64, 128 or 256 of the dtype of q in both",
    )
    require_operands(job)


def wing(job: Attention) -> int:
    """The tokens at each end of a union's tile that only one warpgroup reads. Smaller heads' stages have no room."""
    return _WING if job.indices is not None and job.k.dim == max(_DIMS) and job.block_size < WINGED_TILE else 0


def split(group: int, stretch: int) -> int:
    """The second warpgroup's first query, where there are wings. They are longest if it halves the rows."""
    return min(ceil_div(stretch, 2) * group, QUERIES // 2)


def launch(
    program: Program, job: Attention, stretches: Stretches, unions: Struct = (0,) * 5, balance: Balance | None = None
) -> None:
    k, listing = job.k, (0, 0, 1) if job.indices is None else (job.block_size, wing(job), stretches.rows)
    group, run_rows = job.q.shape[1] // k.heads, stretches.rows if balance else 1
    read_once = balance is not None and is_read_once(program.gpu, job, run_rows, 1)
    shape = SegmentsConfig(balance is not None, run_rows, read_once, _STEP_TOKENS)
    with segments(program, job.result, stretches.parts, balance, run_rows) as destinations:
        program.launch(
            PrefillConfig(RowsConfig.of(job.rows), SoftmaxConfig.of(job), shape, k.dim, *listing),
            (k.heads, balance.shares) if balance else (stretches.blocks,),
            _THREADS,
            program.gpu.shared_bytes,
            runs=stretches.struct(job.rows, k),
            k=strided_struct(k.data),
            v=strided_struct(job.values.data),
            queries=(*floats_struct(job.q), group, split(group, stretches.rows), scaling_struct(job)),
            segments=destinations,
            unions=unions,
        )


def attend(program: Program, job: Attention) -> None:
    require(job.indices is None)
    require_covered(job)
    shape = (program.gpu, job.rows, job.k.heads, job.q.shape[1] // job.k.heads, program.length)
    if balance := plan_drafts(*shape):
        launch(program, job, Stretches(job.rows.query_length, parts=1, spare=0, blocks=0), balance=balance)
    else:
        launch(program, job, plan(*shape))
