"""Where records come from: a run, or a file."""

import json
from collections.abc import Iterator
from pathlib import Path

from keysift.cli.files import read_text
from keysift.cli.terminal import CommandError, progress
from keysift_bench import launch, report
from keysift_bench.launch import Record, Request


def run(request: Request) -> Iterator[Record]:
    import torch

    from keysift_bench.suites import workloads

    chosen = [suite for suite, _ in workloads(request.suites, request.match, request.small, request.seed)]
    if not chosen:
        raise CommandError(f"no workload's name contains {' or '.join(map(repr, request.match))}")
    if not request.small and not torch.cuda.device_count():
        raise CommandError("bench needs a CUDA GPU; --small runs tiny sizes on the CPU, and --from shows saved results")
    warm = len(chosen) - chosen.count("compile")  # that suite comes last
    parts = (
        launch.records(request._replace(stop=warm, prebuild=not request.small)),
        launch.compile_records(request._replace(first=warm, stop=len(chosen))),
    )
    with progress() as bar:
        task = bar.add_task("Checking and timing", total=len(chosen))
        for part in parts:
            for record in part:
                bar.advance(task, "workload" in record)
                yield record


def _is_chosen(record: Record, suites: list[str], match: list[str]) -> bool:
    return (not suites or record["suite"] in suites) and any(text in record["workload"] for text in match or [""])


def load(path: Path, suites: list[str], match: list[str]) -> list[Record]:
    """Saved records. Where a workload was run again, its last result stands in the place of its first."""
    found: dict[object, Record] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            try:
                record = json.loads(line)
                found[report.identity(record)] = record
            except (ValueError, TypeError, AttributeError, KeyError):
                raise CommandError(f"line {number} of {path} is not a record from keysift bench") from None
            if "device" not in record and not _is_chosen(record, suites, match):
                found.popitem()
    if not any("workload" in record for record in found.values()):
        raise CommandError(f"{path} holds no results{' for these workloads' if suites or match else ''}")
    return list(found.values())
