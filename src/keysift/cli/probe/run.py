"""Runs the probe's case, and checks what it wrote."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import keysift
from keysift.cli import reference
from keysift.cli.probe.case import Case
from keysift.cli.timing import samples_us

TOLERANCE = 4e-3  # of a query's largest output; products may be rounded to 10 bits
_GUARD_WORDS = 4096
_GUARD, _POISON = 0x5AFE5AFE, 0x7FDEAD01  # the second is a NaN that no arithmetic makes


class Outcome(NamedTuple):
    output: Tensor
    checks: dict[str, bool]
    error: float
    times_us: list[float]


@contextlib.contextmanager
def _poisoned_scratch() -> Iterator[None]:
    """In its deterministic mode, torch fills every new tensor with NaN or with the largest integer."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Dd]eterminis")
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def run(case: Case, reps: int) -> Outcome:
    buffer = torch.full((case.q.numel() + 2 * _GUARD_WORDS,), _GUARD, dtype=torch.int32, device=case.q.device)
    words = buffer[_GUARD_WORDS:-_GUARD_WORDS].view(case.q.shape)
    out = words.view(torch.float32)

    def attend() -> None:
        keysift.sparse_attention(case.q, case.kv, case.rows, case.indices, gate=case.gate, out=out)

    def poisoned_run() -> Tensor:
        words.fill_(_POISON)
        with _poisoned_scratch():
            attend()
        return words.clone()

    first = poisoned_run()
    times = samples_us(case.q.device, attend, reps)
    last = poisoned_run()

    error = max(
        reference.relative_error(
            out[row], reference.attention(case.q, case.kv, case.rows, row, case.indices, case.gate)
        )
        for row in range(len(out))
    )
    checks = {
        "guard words intact": bool((torch.cat([buffer[:_GUARD_WORDS], buffer[-_GUARD_WORDS:]]) == _GUARD).all()),
        "all written": not ((first == _POISON) | (last == _POISON)).any(),
        "all finite": bool(out.isfinite().all()),
        "first and last runs identical": torch.equal(first, last),
        "close to float64": error <= TOLERANCE,
    }
    return Outcome(out.cpu(), checks, error, times)
