"""Registers operations with `torch.library`, so that compilers and tracers see each as one opaque call."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from keysift.rows import BoundRows
from keysift.store import Tokens

P = ParamSpec("P")

_library = torch.library.Library("keysift", "DEF")

# The schema of each parameter type. `Tensor!` stands for a tensor that is written if the parameter is.
_STORE = ("Tensor!? {}_data", "Tensor!? {}_scale", "Tensor? {}_fixed", "ScalarType? {}_dtype", "ScalarType? {}_sdtype")
_SCHEMAS: dict[object, tuple[str, ...]] = {
    Tensor: ("Tensor! {}",),
    Tensor | None: ("Tensor!? {}",),
    int: ("SymInt {}",),
    float: ("float {}",),
    float | None: ("float? {}",),
    bool: ("bool {}",),
    Tokens: _STORE,
    Tokens | None: _STORE,
    BoundRows: (
        "Tensor {}_ends",
        *[f"Tensor? {{}}_{field}" for field in BoundRows._fields[1:5]],
        *[f"SymInt {{}}_{field}" for field in BoundRows._fields[5:]],
    ),
}


def _flatten_store(store: Tokens | None) -> tuple[Any, ...]:
    if store is None:
        return None, None, None, None, None
    data = store.data if store.data_bytes is None else store.data_bytes
    if store.scale is None or store.has_fixed_scale:
        return data, None, store.scale, store.data.dtype, None
    scale = store.scale if store.scale_bytes is None else store.scale_bytes
    return data, scale, None, store.data.dtype, store.scale.dtype


def _unflatten(kind: object, flat: Iterator[Any]) -> Any:
    parts = list(itertools.islice(flat, len(_SCHEMAS[kind])))
    if kind is BoundRows:
        return BoundRows(*parts)
    if _SCHEMAS[kind] is not _STORE:
        return parts[0]
    data, scale, fixed, dtype, scale_dtype = parts
    return None if data is None else Tokens(data.view(dtype), fixed if scale is None else scale.view(scale_dtype))


def _schema(name: str, kinds: dict[str, object], writes: tuple[str, ...]) -> str:
    aliases = iter("abcdefgh")
    fields = []
    for parameter, kind in kinds.items():
        for field in _SCHEMAS[kind]:
            mark = f"({next(aliases)}!)" if "!" in field and parameter in writes else ""
            fields.append(field.replace("!", mark).format(parameter))
    return f"{name}({', '.join(fields)}) -> ()"


def operator(*writes: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Makes `torch.ops.keysift.<name>` of a function that fills the parameters named in `writes`.

    Its first parameter is a tensor on the device to run on, and it is called with positional arguments only.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = function.__name__.lstrip("_")
        kinds = {key: value.annotation for key, value in inspect.signature(function).parameters.items()}
        is_store = tuple(_SCHEMAS[kind] is _STORE for kind in kinds.values())

        def run(*args: Any) -> None:
            if args[0].is_cuda and args[0].device.index != torch.cuda.current_device():
                with torch.cuda.device(args[0].device):
                    function(*args)
            else:
                function(*args)

        def run_flat(*flat: Any) -> None:
            remaining = iter(flat)
            run(*[_unflatten(kind, remaining) for kind in kinds.values()])

        _library.define(_schema(name, kinds, writes), tags=(torch.Tag.needs_exact_strides,))
        _library.impl(name, run_flat, "CompositeExplicitAutograd")
        torch.library.register_fake(f"keysift::{name}", lambda *flat: None, lib=_library)
        registered = getattr(torch.ops.keysift, name).default

        @functools.wraps(function)
        def call(*args: Any) -> None:
            if not (torch.compiler.is_compiling() or is_in_torch_dispatch_mode()):
                # Nobody is tracing, and boxing thirty arguments would cost more than a launch.
                return run(*args)
            flat: list[Any] = []
            for arg, store in zip(args, is_store, strict=True):
                flat.extend(_flatten_store(arg) if store else arg if isinstance(arg, BoundRows) else [arg])
            registered(*flat)

        return call

    return register
