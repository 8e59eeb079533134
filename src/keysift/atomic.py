"""Writing a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def expect_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} exists and is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path, which becomes `path` if the block ends without an error."""
    expect_replaceable(path)
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".keysift-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # a writer may put a private file in the draft's place
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the bytes
        draft.chmod(mode)
        draft.replace(path)
