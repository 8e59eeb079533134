"""Runs the `keysift` command inside the test's process."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest

from keysift.cli import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Finished(stop.value.code, out.getvalue(), err.getvalue())


def printed(*arguments):
    finished = run(*arguments)
    assert finished.status == 0, finished.err
    return finished.out


def report(*arguments):
    return json.loads(printed(*arguments, "--json"))


def forbid(monkeypatch, name):
    """Fails the test if the function with this dotted name is called."""
    monkeypatch.setattr(name, lambda *args, **options: pytest.fail(f"{name} was called"))


def refusal(*arguments):
    """The message of a command that must fail with one line."""
    finished = run(*arguments)
    assert finished.status != 0
    assert len(finished.err.splitlines()) == 1
    return finished.err


def unwritable(path):
    """Makes `path` a link into a missing folder, which root cannot write either."""
    path.symlink_to(path.parent / "absent" / path.name)
    return path
