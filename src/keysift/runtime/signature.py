"""The kinds of argument that operations take: the static facts of each, and its outline for the check.

Describing is on the path of every call. It also lists the call's values: an address and then the tensor itself for
each tensor, and each length. Outlining numbers the same values in the same order.

Reading a tensor's layout from Python takes a microsecond. So describing only lists the tensors whose layouts are static
facts too, and `layout_test` compares them all at once with those of an earlier call.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from keysift.arguments import MAX_LENGTH
from keysift.buffer import VECTOR_BYTES, Buffer, Late
from keysift.rows import Rows, rows_fields, rows_of_fields
from keysift.store import KVCache, KVTokens, Store, Tokens, kv_stores, tokens_of

Values = list[Any]
Slots = Iterator[int] | None  # None while tracing, when sizes are symbolic and nothing is late

# A matrix whose width and row stride may change from call to call, with no new check.
Table = Annotated[Buffer, "table"]
AnyTokens = Annotated[Tokens, "or a sketch"]


def layouts(tensors: list[Tensor]) -> tuple[object, ...]:
    return tuple((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors)


def layout_test(tensors: list[Tensor]) -> Callable[..., bool]:
    """Passes tensors only if they have the `layouts` of these, which it does not hold. It is torch.compile's guard."""
    if len(set(map(id, tensors))) < len(tensors):  # a guard fails any tensor that it is given twice
        tests = [layout_test([x]) for x in tensors]
        return lambda *others: all(map(operator.call, tests, others))
    sizes: list[Any] = [list(x.shape) for x in tensors]
    strides: list[Any] = [list(x.stride()) for x in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _describe_tensor(x: Tensor, values: Values, tensors: list[Tensor]) -> object:
    values += (address := x.data_ptr(), x)
    tensors.append(x)
    return address % VECTOR_BYTES


def _outline_tensor(name: str, x: Any, slots: Slots) -> Any:
    if not isinstance(x, Tensor):
        return x
    slot, address = (0, 0) if slots is None else (next(slots), x.data_ptr())
    if slots is not None:
        next(slots)
    return Buffer(x.dtype, x.device, tuple(x.shape), x.stride(), _alignment(address), slot, 0, x.requires_grad)


def _alignment(bits: int) -> int:
    return (bits := bits | VECTOR_BYTES) & -bits


def _is_table(width: int, stride: int, step: int) -> bool:
    return step == 1 and 0 < width <= MAX_LENGTH and stride <= MAX_LENGTH


def _describe_table(x: Tensor, values: Values, tensors: list[Tensor]) -> object:
    if x.ndim == 2:
        (count, width), (stride, step) = x.shape, x.stride()
        if _is_table(width, stride, step):
            values += (address := x.data_ptr(), x, width, stride)
            dtype = x.dtype
            return count, dtype, x.device, (address | stride * dtype.itemsize) % VECTOR_BYTES, x.requires_grad
    return _describe_tensor(x, values, tensors)


def _outline_table(name: str, x: Any, slots: Slots) -> Any:
    table = _outline_tensor(name, x, slots)
    if (
        slots is not None
        and isinstance(table, Buffer)
        and table.ndim == 2
        and _is_table(table.shape[1], *table.strides)
    ):
        table.alignment = _alignment(table.alignment | table.strides[0] * table.dtype.itemsize)
        table.shape, table.strides = (table.shape[0], Late(itemgetter(next(slots)))), (Late(itemgetter(next(slots))), 1)
    return table


def _describe_rows(rows: Rows, values: Values, tensors: list[Tensor]) -> object:
    """No kernel depends on the alignment of their tensors."""
    ends = rows.ends
    values += (ends.data_ptr(), ends)
    tensors.append(ends)
    if (starts := rows.starts) is not None:
        values += (starts.data_ptr(), starts)
        tensors.append(starts)
    if (sequences := rows.sequences) is not None:
        values += (sequences.data_ptr(), sequences)
        tensors.append(sequences)
    table_facts: object = None
    if (table := rows.page_table) is not None:
        (count, width), (stride, step) = table.shape, table.stride()
        if _is_table(width, stride, step):
            values += (table.data_ptr(), table, width, stride)
            table_facts = count, table.dtype
        else:
            table_facts = _describe_tensor(table, values, tensors)
    if (offsets := rows.offsets) is not None:
        _describe_tensor(offsets, values, tensors)
    values.append(length := rows.max_length)
    return starts is None, sequences is None, table_facts, offsets is None, length is None, rows.max_query_length


def _outline_rows(name: str, rows: Rows, slots: Slots) -> Rows:
    *tensors, length, query_length = rows_fields(name, rows)
    outlined = [(_outline_table if at == 3 else _outline_tensor)(name, x, slots) for at, x in enumerate(tensors)]
    for x in filter(None, outlined):
        x.alignment = x.dtype.itemsize
    if slots is not None:
        late_length = Late(itemgetter(next(slots)))
        length = None if length is None else late_length
    return rows_of_fields(*outlined, length, query_length)


@functools.lru_cache(4096)
def _token(facts: object) -> object:
    """Stands for equal facts, and is quicker to hash and to compare."""
    return object()


def _describe_store(store: Any, values: Values, tensors: list[Tensor]) -> object:
    """A `Store` outlives many calls, so it remembers its facts for as long as its tensors keep their addresses."""
    if isinstance(store, Store):
        data, scale, own, token = store._described
        if own[0] != data.data_ptr() or (scale is not None and own[2] != scale.data_ptr()):
            own, parts = [], list[Tensor]()
            token = _token((_describe_store(store._tokens, own, parts), layouts(parts)))
            store._described = data, scale, own, token
        values += own
        return (token,) if data.requires_grad else token  # which may change at any time
    data, scale, bits = store if type(store) is Tokens else (store, None, 0)
    first = _describe_tensor(data, values, tensors)
    return first, None if scale is None else _describe_tensor(scale, values, tensors), bits


def _outline_store(name: str, store: Any, slots: Slots, takes_sketch: bool = False) -> Tokens:
    tokens = Tokens(*[_outline_tensor(name, x, slots) for x in tokens_of(name, store, takes_sketch=takes_sketch)])
    return tokens_of(name, tokens, takes_sketch=takes_sketch)  # as buffers, they must not require gradients


_CACHES = (KVCache, KVTokens)


def _describe_kv(kv: Any, values: Values, tensors: list[Tensor]) -> object:
    if not isinstance(kv, _CACHES):
        return _describe_store(kv, values, tensors), None, None
    return (
        _describe_store(kv.k, values, tensors),
        None if kv.v is None else _describe_store(kv.v, values, tensors),
        None if kv.rope is None else _describe_store(kv.rope, values, tensors),
    )


def _outline_kv(name: str, kv: Any, slots: Slots) -> KVTokens:
    stores = zip(KVTokens._fields, kv_stores(name, kv), strict=True)
    return KVTokens(*[None if x is None else _outline_store(f"{name}.{part}", x, slots) for part, x in stores])  # type: ignore[arg-type]


class Kind(NamedTuple):
    describe: Callable[[Any, Values, list[Tensor]], object] | None = None  # without it, an argument is its own fact
    outline: Callable[[str, Any, Slots], Any] = lambda name, x, slots: x


_NUMBER = Kind(lambda x, values, tensors: (type(x), x))  # since True == 1 == 1.0
_KINDS: dict[object, Kind] = {
    Buffer: Kind(_describe_tensor, _outline_tensor),
    Table: Kind(_describe_table, _outline_table),
    Rows: Kind(_describe_rows, _outline_rows),
    Tokens: Kind(_describe_store, _outline_store),
    AnyTokens: Kind(_describe_store, functools.partial(_outline_store, takes_sketch=True)),
    KVTokens: Kind(_describe_kv, _outline_kv),
    int: _NUMBER,
    float: _NUMBER,
    bool: Kind(),
    str: Kind(),
    torch.dtype: Kind(),
}
_OPTIONAL = {kind | None: kind for kind in (Buffer, Table, Rows, Tokens, KVTokens, int, float, str)}


def _describer(kinds: Sequence[Kind]) -> Callable[[Sequence[Any], Values, list[Tensor]], tuple[object, ...]]:
    """A function with each argument's fact spelt out, as `namedtuple` makes them. A loop takes a microsecond more.

    It raises `AttributeError` for some arguments of the wrong type.
    """
    facts = [
        f"None if x{at} is None else describe{at}(x{at}, values, tensors)" if kind.describe else f"x{at}"
        for at, kind in enumerate(kinds)
    ]
    scope: dict[str, Any] = {f"describe{at}": kind.describe for at, kind in enumerate(kinds)}
    names = "".join(f"x{at}, " for at in range(len(kinds)))
    exec(f"def describe(arguments, values, tensors):\n {names}= arguments\n return ({', '.join(facts)},)", scope)
    return scope["describe"]


class Signature:
    """Read from the annotations of an operation's check."""

    def __init__(self, check: Callable[..., Any]) -> None:
        annotations = {name: each.annotation for name, each in inspect.signature(check).parameters.items()}
        self.types = {name: _OPTIONAL.get(each, each) for name, each in annotations.items()}
        self._optional = {name for name, each in annotations.items() if each in _OPTIONAL}
        self.describe = _describer([_KINDS[kind] for kind in self.types.values()])

    def outline(self, arguments: Sequence[Any], *, traced: bool = False) -> list[Any]:
        """The arguments of the check, with buffers for tensors and late values for lengths."""
        slots = None if traced else itertools.count()
        return [
            None if x is None and name in self._optional else _KINDS[kind].outline(name, x, slots)
            for (name, kind), x in zip(self.types.items(), arguments, strict=True)
        ]
