"""The options of `keysift bench`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from keysift.cli.bench import launch, report
from keysift.cli.bench.launch import Record, Request
from keysift.cli.files import expect_chart, expect_destination, read_text
from keysift.cli.terminal import CommandError, JsonFlag, print_json, progress

_SUITES_HELP = "scan, topk, scores, select, hisa, qsa, gqa, dense, mla, invariant, llama, layer, compat or compile."


def _run(request: Request) -> Iterator[Record]:
    import torch

    from keysift.cli.bench.suites import workloads

    chosen = [suite for suite, _ in workloads(request.suites, request.match, request.small)]
    if not chosen:
        raise CommandError(f"no workload's name contains {' or '.join(map(repr, request.match))}")
    if not request.small and not torch.cuda.device_count():
        raise CommandError("bench needs a CUDA GPU; --small runs tiny sizes on the CPU, and --from shows saved results")
    warm = len(chosen) - chosen.count("compile")  # that suite comes last
    parts = (
        launch.records(request._replace(stop=warm)),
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


def _load(path: Path, suites: list[str], match: list[str]) -> list[Record]:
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


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help=f"{_SUITES_HELP} By default all but compile.", show_default=False)
    ] = None,
    match: Annotated[
        list[str] | None, typer.Option(help="Only workloads whose name contains this. It may be repeated.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Append each result to this file.")] = None,
    saved: Annotated[Path | None, typer.Option("--from", help="Show saved results, and run nothing.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    check_only: Annotated[bool, typer.Option("--check-only", help="Compile and check, but time nothing.")] = False,
    peers: Annotated[bool, typer.Option(help="Run the peers too.")] = True,
    small: Annotated[bool, typer.Option("--small", help="Tiny sizes, to try the suites without a GPU.")] = False,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds that one workload may take.")] = 300,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown tables.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check keysift's results, then time it against each peer that is installed."""
    if markdown and as_json:
        raise CommandError("--markdown and --json are both given; pass only one")
    if saved and output:
        raise CommandError("--from runs nothing, so there is nothing for --output")
    if plot:
        expect_chart(plot)
    if output:
        expect_destination(output)
    request = Request(suites or [], match or [], small, not check_only, timeout, peers)
    printer = report.MarkdownPrinter() if markdown else report.Printer()
    records = []
    for record in _load(saved, suites or [], match or []) if saved else _run(request):
        records.append(record)
        if output:
            with output.open("a") as file:
                print(json.dumps(record), file=file)
        (print_json if as_json else printer.add)(record)
    if not as_json:
        printer.finish()
    if plot:
        from keysift.cli.bench.chart import draw

        draw(records, plot)
    if not saved and (failed := [record["workload"] for record in records if report.failure(record)]):
        raise CommandError(f"{len(failed)} of the workloads failed, the first being {failed[0]}")
