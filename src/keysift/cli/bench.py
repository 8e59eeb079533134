"""`keysift bench`: the way in to the package `keysift_bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from keysift.cli.files import expect_chart, expect_destination
from keysift.cli.terminal import CommandError, JsonFlag, print_json

_SUITES = (
    "scan, topk, scores, select, hisa, qsa, gqa, dense, mla, prefix, v4, minimax, invariant, llama, sketch, layer, "
    "compat, training, sweep, edges, host or compile. By default all but sketch, training, sweep, edges and compile."
)


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=_SUITES, show_default=False),
    ] = None,
    match: Annotated[
        list[str] | None, typer.Option(help="Only workloads whose name contains this. It may be repeated.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed from which sweep and edges draw their shapes.")] = 0,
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
    from keysift_bench import report, results
    from keysift_bench.launch import Request

    if markdown and as_json:
        raise CommandError("--markdown and --json are both given; pass only one")
    if saved and output:
        raise CommandError("--from runs nothing, so there is nothing for --output")
    if plot:
        expect_chart(plot)
    if output and output.is_file():
        output.open("a").close()
    elif output:
        expect_destination(output)
    request = Request(suites or [], match or [], small, not check_only, timeout, peers, seed)
    printer = report.MarkdownPrinter() if markdown else report.Printer()
    records = []
    for record in results.load(saved, suites or [], match or []) if saved else results.run(request):
        records.append(record)
        if output:
            with output.open("a") as file:
                print(json.dumps(record), file=file)
        (print_json if as_json else printer.add)(record)
    if not as_json:
        printer.finish()
    if plot:
        from keysift_bench.chart import draw

        draw(records, plot)
    if not saved and (failed := [record["workload"] for record in records if report.failure(record)]):
        raise CommandError(f"{len(failed)} of the workloads failed, the first being {failed[0]}")
