"""The options of `keysift probe`, and its report."""

import math
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

from keysift.cli.devices import DeviceOption, choose_device, device_name
from keysift.cli.files import expect_destination, replacing
from keysift.cli.terminal import CommandError, JsonFlag, print_fields, print_json, progress


def _print(report: dict[str, Any], error: float, tolerance: float) -> None:
    masked = ", every third page absent" if report["masked_pages"] else ""
    times = ", ".join(f"{name} {report[f'{name}_us']:,.1f} us" for name in ("median", "least", "greatest"))
    print_fields(
        {
            "case": f"{report['queries']:,} queries over {report['context']:,} tokens{masked}",
            "device": report["device"],
            "input SHA-256": report["input_sha256"],
            "output SHA-256": report["output_sha256"],
            "time": times,
            "per query": f"{report['us_per_query']:,.2f} us",
            "error against float64": f"{error:.2e}, of {tolerance:g} allowed",
            **{name: "yes" if passed else "NO" for name, passed in report["checks"].items()},
        }
    )


def probe(
    queries: Annotated[int, typer.Option(min=1, max=1 << 16, help="The context's last tokens that attend.")] = 32,
    context: Annotated[int, typer.Option(min=1, max=1 << 24, help="Tokens in the cache.")] = 65536,
    reps: Annotated[int, typer.Option(min=1, max=100_000, help="How many times to time the call.")] = 20,
    masked_pages: Annotated[bool, typer.Option("--masked-pages", help="Mark every third page absent.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the raw float32 output here.")] = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run one fixed INT8 case, check it, and print hashes to compare between machines."""
    from keysift.cli.probe.case import WIDTH, digest, make_case
    from keysift.cli.probe.run import TOLERANCE, run

    if context < (least := queries + WIDTH - 1):
        raise CommandError(
            f"--context is {context}; it must be at least {least}, so that each query sees {WIDTH} tokens"
        )
    if output:
        expect_destination(output)
    where = choose_device(device)
    with progress() as bar:
        bar.add_task("Probing", total=None)
        case = make_case(queries, context, masked_pages, where)
        outcome = run(case, reps)
    if output:
        with replacing(output) as draft:
            outcome.output.numpy().tofile(draft)

    median = statistics.median(outcome.times_us)
    report = {
        "device": device_name(where),
        "queries": queries,
        "context": context,
        "masked_pages": masked_pages,
        "input_sha256": case.digest,
        "output_sha256": digest([outcome.output]),
        "median_us": median,
        "least_us": min(outcome.times_us),
        "greatest_us": max(outcome.times_us),
        "us_per_query": median / queries,
        "error": outcome.error if math.isfinite(outcome.error) else None,
        "checks": outcome.checks,
    }
    if as_json:
        print_json(report)
    else:
        _print(report, outcome.error, TOLERANCE)
    if failed := [name for name, passed in outcome.checks.items() if not passed]:
        raise CommandError(f"these checks failed: {'; '.join(failed)}")
