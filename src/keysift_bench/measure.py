"""Checks and times one case, and measures the ceilings that its floor comes from."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from keysift.cli.terminal import describe
from keysift.cli.timing import CpuTimer
from keysift.runtime.loader import FALLBACK_WARNING
from keysift_bench.launch import Record
from keysift_bench.workload import Call, Case, Ours, Peer, Work

Announce = Callable[[str | None], None]  # takes the peer whose first call is next


class _Ran(NamedTuple):
    call: Call
    result: Any


def ceilings(timer: CpuTimer) -> dict[str, float]:
    """What this GPU does in a us, by the fields of `Work`. Bytes move at the memory's peak, which no kernel passes."""
    gpu: Any = torch.cuda.get_device_properties()
    peak = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    tasks: dict[str, tuple[int, Call]] = {
        "bf16_flops": (2 * 8192**3, lambda: a @ b.T),
    }
    if torch.cuda.get_device_capability() >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        tasks["fp8_flops"] = (
            2 * 8192**3,
            lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
        )
    rates = {"read_bytes": peak, "copied_bytes": peak}
    for name, (amount, call) in tasks.items():
        call()
        rates[name] = amount / timer.alternate([call], [timer.trial(call)])[0]
    return {"fp8_flops": rates["bf16_flops"], **rates}


def _floor_us(work: Work, rates: dict[str, float]) -> float:
    return max((getattr(work, name) / rate for name, rate in rates.items()), default=0)


def _first_run(contender: Ours | Peer, timer: CpuTimer, device: torch.device, entry: Record, ours: Any) -> _Ran | None:
    """The contender's call, once it has run and passed its check. Otherwise `entry` says what happened.

    A peer that disagrees with `ours`, which is keysift's checked result or None, is marked and still timed.
    """
    try:
        if isinstance(contender, Peer):
            with device:
                call = contender.prepare()
        else:
            call = contender.call
        timer.synchronize()
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", FALLBACK_WARNING)  # its time would pass for the tuned kernel's
            result = call()
        timer.synchronize()
        entry["first_call_s"] = round(time.perf_counter() - start, 3)
        if isinstance(contender, Ours):
            contender.check(result)
        elif contender.agrees and ours is not None and not contender.agrees(ours, result):
            entry["disagrees"] = True
    except Exception as error:
        missing = isinstance(contender, Peer) and isinstance(error, ImportError)
        entry["missing" if missing else "error"] = describe(error)[:400]
        timer.synchronize()  # after a fault this raises, as nothing more can run
        return None
    return _Ran(call, result)


def _first_runs(
    contenders: list[Ours | Peer], entries: list[Record], timer: CpuTimer, device: torch.device, announce: Announce
) -> Iterator[tuple[Record, Call]]:
    ours = None
    for contender, entry in zip(contenders, entries, strict=True):
        announce(contender.name if entry["peer"] else None)
        if ran := _first_run(contender, timer, device, entry, ours):
            ours = ran.result if entry is entries[0] else ours
            yield entry, ran.call
    announce(None)


def measure(
    case: Case,
    timer: CpuTimer,
    device: torch.device,
    rates: dict[str, float],
    timed: bool,
    announce: Announce = lambda peer: None,
) -> Record:
    """A workload's record. A call whose result is wrong is not timed."""
    contenders: list[Ours | Peer] = [case.ours, *case.variants, *case.peers]
    entries: list[Record] = [{"name": each.name, "peer": isinstance(each, Peer)} for each in contenders]
    ran = list(_first_runs(contenders, entries, timer, device, announce))
    record: Record = {"calls": entries}
    if not timed:
        return record
    live, calls = [entry for entry, _ in ran], [call for _, call in ran]
    trials = [timer.trial(call) for call in calls]
    for entry, trial, us in zip(live, trials, timer.alternate(calls, trials), strict=True):
        entry.update(us=round(us, 2), host_us=round(trial.host_us, 1), scratch_bytes=trial.scratch_bytes)
    if ours := entries[0].get("us"):
        if peers := [entry["us"] for entry in live if entry["peer"]]:
            record["ratio"] = round(min(peers) / ours, 4)
        if floor := _floor_us(case.work, rates):
            record["floor_share"] = round(floor / ours, 4)
    return record
