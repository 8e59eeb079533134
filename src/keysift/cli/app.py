"""The list of commands, and the one place where errors become a line of text."""

import sys
from collections.abc import Sequence

import typer

from keysift.cli.activations.capture import capture
from keysift.cli.activations.evaluate import evaluate
from keysift.cli.bench import bench
from keysift.cli.demo.command import demo
from keysift.cli.generate import generate
from keysift.cli.info import info
from keysift.cli.probe.command import probe
from keysift.cli.quality.command import quality
from keysift.cli.terminal import describe, errors, plain
from keysift.cli.verify.command import verify

app = typer.Typer(
    help="Long-context sparse attention: score, select, attend.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, capture, evaluate, generate, quality, bench, probe, verify, info):
    app.command("eval" if command is evaluate else None)(command)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = app(list(arguments) or ["--help"], prog_name="keysift", standalone_mode=False)
    except Exception as error:
        usage = getattr(error, "format_message", None)
        errors.print(plain(f"keysift: {usage() if usage else describe(error)}"), soft_wrap=True)
        status = 2 if usage else 1
    sys.exit(status or 0)
