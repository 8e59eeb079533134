"""An operation's arguments as a flat list of tensors and scalars: the leaves, which `torch.library` takes too."""

import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from keysift.arguments import MAX_LENGTH
from keysift.buffer import VECTOR_BYTES, Buffer, Late
from keysift.rows import Rows, rows_leaves, rows_of_leaves
from keysift.store import KVTokens, Tokens, kv_leaves, store_leaves

# A matrix whose width and row stride may change from call to call, with no new check.
Table = Annotated[Buffer, "table"]


class Kind(NamedTuple):
    leaves: dict[str, str]  # the suffix of each one's name, and its type
    flatten: Callable[[str, Any, bool], tuple[Any, ...]] | None = None  # takes its name, and whether it is traced
    unflatten: Callable[..., Any] = lambda leaf: leaf


_STORE = {
    "_data": "Tensor",
    "_scale": "Tensor",
    "_fixed": "Fixed",
    "_dtype": "ScalarType",
    "_scale_dtype": "ScalarType",
}
_ROWS = {"_ends": "Tensor", "_starts": "Tensor", "_sequences": "Tensor", "_page_table": "Table", "_offsets": "Tensor"}
_KINDS: dict[object, Kind] = {
    Buffer: Kind({"": "Tensor"}),
    Table: Kind({"": "Table"}),
    int: Kind({"": "SymInt"}),
    float: Kind({"": "float"}),
    bool: Kind({"": "bool"}),
    torch.dtype: Kind({"": "ScalarType"}),
    Rows: Kind(_ROWS | {"_max_length": "Length", "_max_query_length": "SymInt"}, rows_leaves, rows_of_leaves),
    Tokens: Kind(_STORE, store_leaves, Tokens.of_leaves),
    KVTokens: Kind(
        {f"_{part}{leaf}": _STORE[leaf] for part in KVTokens._fields for leaf in _STORE}, kv_leaves, KVTokens.of_leaves
    ),
}
_KINDS |= {kind | None: _KINDS[kind] for kind in (Buffer, Table, Tokens, int, float)}
_SCHEMA_TYPES = {"Fixed": "Tensor", "Table": "Tensor", "Length": "SymInt"}


class Signature:
    """Read from the annotations of an operation's check."""

    def __init__(self, check: Callable[..., Any]) -> None:
        self.kinds = {name: _KINDS[each.annotation] for name, each in inspect.signature(check).parameters.items()}
        self.leaves = [(name, *leaf) for name, kind in self.kinds.items() for leaf in kind.leaves.items()]
        nested = [(at, name, kind.flatten) for at, (name, kind) in enumerate(self.kinds.items()) if kind.flatten]
        self._nested = nested[::-1]
        self._tensors, self._tables = self._slots("Tensor", "Fixed"), self._slots("Table")
        self._lengths = self._slots("Length")
        self._numbers = [(slot, int) for slot in self._slots("SymInt")] + [
            (slot, float) for slot in self._slots("float")
        ]

    def _slots(self, *types: str) -> list[int]:
        return [slot for slot, (_, _, kind) in enumerate(self.leaves) if kind in types]

    def schema(self, written: str | None) -> str:
        """The parameters of a `torch.library` operator. It takes None for any, so that the check can name it."""
        fields = []
        for slot, (name, suffix, kind) in enumerate(self.leaves):
            alias = f"(a{slot}!)" if name == written and kind == "Tensor" else ""
            fields.append(f"{_SCHEMA_TYPES.get(kind, kind)}{alias}? {name}{suffix}")
        return ", ".join(fields)

    def flatten(self, arguments: Sequence[Any], traced: bool) -> list[Any]:
        leaves = list(arguments)
        for at, name, flatten in self._nested:
            leaves[at : at + 1] = flatten(name, leaves[at], traced)
        return leaves

    def describe(self, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The static facts of each leaf, and the values: addresses and lengths, then each table's width and stride."""
        facts, values = list(leaves), list(leaves)
        for slot in self._tensors:
            if (x := leaves[slot]) is not None and isinstance(x, Tensor):
                values[slot] = address = x.data_ptr()
                facts[slot] = (x.shape, x.stride(), x.dtype, x.device, address % VECTOR_BYTES, x.requires_grad)
        for slot in self._tables:
            if (x := leaves[slot]) is not None and isinstance(x, Tensor):
                values[slot] = address = x.data_ptr()
                shape, strides, dtype = x.shape, x.stride(), x.dtype
                if len(shape) == 2 and strides[1] == 1 and 0 < shape[1] <= MAX_LENGTH and strides[0] <= MAX_LENGTH:
                    values += (shape[1], strides[0])
                    shape, strides, address = shape[0], None, address | strides[0] * dtype.itemsize  # type: ignore[assignment]
                facts[slot] = (shape, strides, dtype, x.device, address % VECTOR_BYTES, x.requires_grad)
        for slot in self._lengths:
            if type(x := leaves[slot]) is int and 0 <= x <= MAX_LENGTH:
                facts[slot] = Late
            elif x is not None:
                facts[slot] = (type(x), x)
        for slot, kind in self._numbers:
            if type(x := leaves[slot]) is not kind:
                facts[slot] = (type(x), x)  # since True == 1 == 1.0
        return facts, values

    def outline(self, leaves: Sequence[Any], facts: Sequence[Any] | None) -> list[Any]:
        """The check's arguments, with buffers for tensors. With no `facts` they are traced, and nothing is late."""
        outlined, extra = list(leaves), len(leaves)
        for slot in self._tensors + self._tables:
            if isinstance(x := leaves[slot], Tensor):
                shape, strides, low_bits = tuple(x.shape), x.stride(), facts[slot][4] if facts else 0
                if facts and facts[slot][1] is None:
                    shape, strides = (shape[0], Late(itemgetter(extra))), (Late(itemgetter(extra + 1)), 1)  # type: ignore[assignment]
                    extra += 2
                alignment = low_bits & -low_bits or VECTOR_BYTES
                outlined[slot] = Buffer(x.dtype, x.device, shape, strides, alignment, slot, 0, x.requires_grad)
        for slot in self._lengths:
            if facts and facts[slot] is Late:
                outlined[slot] = Late(itemgetter(slot))
        remaining = iter(outlined)
        return [kind.unflatten(*[next(remaining) for _ in kind.leaves]) for kind in self.kinds.values()]
