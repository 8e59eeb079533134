"""Runs each case twice on a device, and compares it with the CPU."""

import math
import os
from typing import Annotated, Any
from unittest import mock

import torch
import typer
from torch import Tensor

import keysift
from keysift.arguments import FP8
from keysift.cli.devices import choose_device, device_name
from keysift.cli.terminal import CommandError, JsonFlag, describe, print_json, print_table, progress
from keysift.cli.verify.cases import CASES, Case, Inputs
from keysift.runtime.backend import SWITCH


def _results(case: Case, device: torch.device, length: int) -> list[Tensor]:
    """On the CPU, and with floats widened."""
    result = case.run(Inputs(device, length))
    parts = [result.data, result.scale] if isinstance(result, keysift.Store) else result
    tensors = [x.detach().cpu() for x in ([parts] if isinstance(parts, Tensor) else parts) if x is not None]
    return [x.float() if x.is_floating_point() else x for x in tensors]


def _error(actual: Tensor, expected: Tensor) -> float:
    """Infinite for a wrong integer, infinity or NaN."""
    if torch.equal(actual, expected):
        return 0.0
    finite = expected.isfinite()
    if not expected.is_floating_point() or not torch.equal(actual[~finite], expected[~finite]):
        return math.inf
    return float(
        ((actual - expected)[finite].abs().max() / expected[finite].abs().max()).nan_to_num(math.inf, math.inf)
    )


def _verify(case: Case, device: torch.device, length: int) -> dict[str, Any]:
    with mock.patch.dict(os.environ, {SWITCH: "torch"}):
        expected = _results(case, torch.device("cpu"), length)
    try:
        with keysift.explain() as calls:
            actual, again = (_results(case, device, length) for _ in range(2))
    except Exception as failure:  # whatever the device lacks, the other cases should still run
        return {"backend": None, "error": None, "outcome": describe(failure)}
    error = max(map(_error, actual, expected))
    outcome = "wrong" if error > case.tolerance else "ok" if all(map(torch.equal, actual, again)) else "not repeatable"
    return {"backend": calls[-1].backend, "error": error if math.isfinite(error) else None, "outcome": outcome}


def _holds_fp8(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).to(FP8).float()
    except (TypeError, RuntimeError):
        return False
    return True


def verify(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:N, or an accelerator such as mps. By default the best there is.")
    ] = None,
    length: Annotated[int, typer.Option(min=256, max=1 << 17, help="Tokens in the longest sequence.")] = 5000,
    as_json: JsonFlag = False,
) -> None:
    """Check every operation on this device against the CPU."""
    other = torch.accelerator.current_accelerator(check_available=True)
    is_other = other is not None and other.type != "cuda" and device in (None, other.type)
    where = other if other and is_other else choose_device(device)
    rows, has_fp8 = [], _holds_fp8(where)
    with progress() as bar:
        for name, case in bar.track(CASES.items(), description="Verifying"):
            skipped = {"backend": None, "error": None, "outcome": "skipped"}
            rows.append({"case": name} | (_verify(case, where, length) if has_fp8 or "fp8" not in name else skipped))
    name = where.type if is_other else device_name(where)
    if as_json:
        print_json({"device": name, "cases": rows})
    else:
        errors = ["" if row["error"] is None else f"{row['error']:.1e}" for row in rows]
        cells = [[row["case"], row["backend"] or "", row["outcome"], x] for row, x in zip(rows, errors, strict=True)]
        print_table(
            f"{name}, against plain PyTorch on the CPU", ["case", "back end", "outcome", "error"], cells, labels=3
        )
    if failed := [str(row["case"]) for row in rows if row["outcome"] not in ("ok", "skipped")]:
        raise CommandError(f"{len(failed)} of {len(rows)} cases failed: {'; '.join(failed)}")
