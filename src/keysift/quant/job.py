"""The tasks that write to a store, and the one that readies queries for a sketch."""

from typing import Generic, NamedTuple

from keysift.buffer import Array
from keysift.rows import BoundRows
from keysift.store import Tokens


class Appending(NamedTuple, Generic[Array]):
    x: Array  # [T, heads, dim]
    store: Tokens[Array]
    rows: BoundRows[Array] | None  # None: row `t` goes to token `t` of a packed store
    pow2_scale: bool


class Pooling(NamedTuple, Generic[Array]):
    keys: Tokens[Array]
    rows: BoundRows[Array]
    block_size: int
    update: bool  # write only the blocks that end at some row's last position
    pow2_scale: bool
    out: Tokens[Array]


class Rotating(NamedTuple, Generic[Array]):
    x: Array  # [T, heads, dim]
    out: Array  # [T, G, heads / G, dim] with any strides, written
