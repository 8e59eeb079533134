"""What commands share for talking to the user. Results go to standard output; progress and errors do not."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

output = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class CommandError(Exception):
    """Ends a command with this message and exit status 1."""


def expect_finite(figures: dict[str, Any], what: str) -> None:
    """NaN passes every test of the form "too small", and is not JSON."""
    for name, value in figures.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise CommandError(f"{what} gives {name} = {value}: some value overflowed, or was NaN")


def plain(text: object) -> str:
    """`text` with control characters spelled out, so that a terminal does not act on them."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def describe(error: BaseException) -> str:
    """An error in one line."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    message = " ".join(str(error).split())
    expected = isinstance(error, CommandError | ValueError | OSError)
    return message if expected and message else f"{type(error).__name__}: {message}"


def print_line(text: str, style: str | None = None) -> None:
    output.print(plain(text), style=style, soft_wrap=True)


def print_fields(fields: dict[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print_line(f"{name:{width}}  {value}")


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], *, labels: int = 1) -> None:
    """The first `labels` columns are text, and the others are numbers."""
    table = Table(title=plain(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, min_width=len(title))
    for number, column in enumerate(columns):
        table.add_column(column, justify="left" if number < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    output.print(table)


def progress() -> Progress:
    """A bar that shows only on a terminal, and leaves nothing behind."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        redirect_stdout=output.is_terminal,
        disable=not errors.is_terminal,
    )
