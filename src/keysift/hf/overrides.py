"""Attributes that have other values while a patched model runs, and their own at all other times."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Override = tuple[Any, str, Any]  # an object, the name of an attribute, and its value

_LOCK = threading.Lock()
# By the object's id and the name: its own value, and how many calls need the other. Threads may share a model.
_ACTIVE: dict[tuple[int, str], tuple[Any, int]] = {}


@contextmanager
def overridden(overrides: Sequence[Override]) -> Iterator[None]:
    with _LOCK:
        for owner, name, value in overrides:
            own, users = _ACTIVE.get((id(owner), name)) or (owner.__dict__[name], 0)
            _ACTIVE[id(owner), name], owner.__dict__[name] = (own, users + 1), value
    try:
        yield
    finally:
        with _LOCK:
            for owner, name, _ in overrides:
                own, users = _ACTIVE.pop((id(owner), name))
                if users > 1:
                    _ACTIVE[id(owner), name] = own, users - 1
                else:
                    owner.__dict__[name] = own
