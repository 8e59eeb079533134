"""`select` through a matrix of scores, where the CUDA kernels take both steps and so can share out more of the work."""

from keysift.ranking import tuned as ranking
from keysift.runtime.program import Program, require
from keysift.scoring import tuned as scoring
from keysift.scoring.job import Scoring
from keysift.selection import packing
from keysift.selection.job import Selection, ranking_of, with_ranges
from keysift.selection.plan import Pieces, plan_pieces
from keysift.sizes import pieces, round_length


def _score_and_rank(program: Program, job: Selection, width: int, is_retry: bool = False) -> None:
    rows, out = job.query.rows, packing.new_scores(program, job, width)
    scores = with_ranges(program, Scoring(job.query, job.keys, out, width, unranked=job.unranked, packing=job.packing))
    best = ranking_of(scores, job.indices, job.values, job.ranking_bytes)
    if is_retry:
        best = best._replace(discardable=True)
    elif rows.starts is None and job.keys.heads == 1:
        best = best._replace(known_rows=rows)
    scoring.score(program, scores._replace(discarded=ranking.discards(program, best)), least_scores=int(is_retry))
    ranking.rank(program, best, wanted=rows.ends if is_retry else None)


def try_packed(program: Program, job: Selection, piece: Pieces, most: int = packing.MOST_SCORES) -> Selection:
    """All rows in the room of one piece, if they have at most `most` scores. Gives the job that is still to be done."""
    if not packing.may_pay(job, piece.rows):
        return job
    packed, spare = packing.pack(program, job, piece.rows * piece.columns, most)
    _score_and_rank(program, packed, piece.columns)
    return spare


def in_pieces(program: Program, job: Selection, piece: Pieces, *, is_retry: bool = False) -> None:
    """A retry leaves the rows whose end is 0 as they are. Nearly always, that is either all of them or none."""
    for part in pieces(job.query.rows.size, piece.rows):
        _score_and_rank(program, job.cut(part), piece.columns, is_retry)


def select(program: Program, job: Selection) -> None:
    (count, groups, k), width = job.indices.shape, program.length.ask(round_length)
    piece = plan_pieces(count, groups, width, k, job.scratch_bytes)
    require(piece.columns >= width)
    in_pieces(program, try_packed(program, job, piece), piece)
