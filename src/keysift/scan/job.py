"""The prefix sum that every back end performs."""

from typing import Generic, NamedTuple

from keysift.buffer import Array


class Scan(NamedTuple, Generic[Array]):
    x: Array  # [rows, length], which is the program's length
    exclusive: bool
    out: Array  # it may be the same memory
