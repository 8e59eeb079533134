"""Reading the user's text, and writing files whole or not at all."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keysift.cli.terminal import CommandError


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
    if path.exists() and not path.is_file():
        raise CommandError(f"{path} exists and is not a regular file")
    if not path.parent.is_dir():
        raise CommandError(f"{path} cannot be written: there is no folder {path.parent}")
    try:  # permission bits say nothing of mounts, quotas or root
        tempfile.TemporaryDirectory(prefix=".keysift-", dir=path.resolve().parent).cleanup()
    except OSError as error:
        raise CommandError(f"{path} cannot be written: {error.strerror}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which becomes `path` if the block ends without an error."""
    expect_destination(path)
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".keysift-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # a writer may put a private file in the draft's place
        yield draft
        draft.chmod(mode)
        draft.replace(path)


def expect_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise CommandError(f"this needs {module}; install it with: pip install 'keysift[{extra}]'")


def expect_chart(path: Path) -> None:
    expect_extra("matplotlib", "plot")
    expect_destination(path)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"{path} must end in .png, .svg or .pdf")
