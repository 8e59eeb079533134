"""Reading the user's text, and writing files whole or not at all."""

import importlib.util
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from keysift import atomic
from keysift.cli.terminal import CommandError, describe


def read_text(path: Path, most: int | None = None) -> str:
    """Up to `most` characters of UTF-8 text, without a byte order mark and with `\\n` line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(most)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]  # its offsets count from a chunk, not from the file
        raise CommandError(f"{path} is not UTF-8 text: {error.reason} at the end of {near!r}") from None


def expect_destination(path: Path) -> None:
    """Refuses a path that cannot be written, before the work that would fill it."""
    try:
        atomic.expect_replaceable(path)
    except OSError as error:
        raise CommandError(describe(error)) from None
    try:  # permission bits say nothing of mounts, quotas or root
        tempfile.TemporaryDirectory(prefix=".keysift-", dir=path.resolve().parent).cleanup()
    except OSError as error:
        raise CommandError(f"{path} cannot be written: {error.strerror}") from None


def replacing(path: Path) -> AbstractContextManager[Path]:
    """A temporary path, which becomes `path` if the block ends without an error."""
    expect_destination(path)
    return atomic.replacing(path)


def expect_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise CommandError(f"this needs {module}; install it with: pip install 'keysift[{extra}]'")


def expect_chart(path: Path) -> None:
    expect_extra("matplotlib", "plot")
    expect_destination(path)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"{path} must end in .png, .svg or .pdf")
