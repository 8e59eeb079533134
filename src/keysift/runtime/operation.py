"""The path of every call. Checking and preparing depend only on static facts, so they are cached by those."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from keysift.buffer import Buffer, Late
from keysift.runtime import backend
from keysift.runtime.backend import raw_setting
from keysift.runtime.explain import EXPLAINING, Record
from keysift.runtime.loader import loader
from keysift.runtime.prepared import LaunchFailed, Prepared, allocator
from keysift.runtime.program import Job, Program
from keysift.runtime.registration import register
from keysift.runtime.signature import Signature, Values, layout_test, layouts
from keysift.runtime.warm_up import LONGEST, WARMING, Request
from keysift.store import KVCache, Store

_MOST_STEPS = 16384  # in all the programs that are kept
_MOST_RECENT = 8  # layouts, of calls that are otherwise alike


class Checked(NamedTuple, Generic[Job]):
    """What a check makes of an operation's arguments."""

    job: Job
    results: tuple[Buffer | None, ...]  # the buffers that the job writes
    length: Any = 0  # the one that `Program.length` stands for
    condition: object = None  # if it is late, a check of lengths that raises when it is read


def _new_results(checked: Checked[Any]) -> list[Buffer | None]:
    return [x if x and x.base is None else None for x in checked.results]


def _requires_grad(x: Any) -> bool:
    if isinstance(x, Store):
        return _requires_grad(x._tokens)
    if isinstance(x, KVCache):
        return _requires_grad((x.k, x.v, x.rope))
    if isinstance(x, tuple):
        return any([_requires_grad(part) for part in x])  # noqa: C419  (torch.compile follows a list)
    return isinstance(x, Tensor) and x.requires_grad


class _Call:
    """All calls with the same static facts."""

    def __init__(self, checked: Checked[Any], device: torch.device) -> None:
        self.checked, self.device = checked, device
        self.results = _new_results(checked)
        self.gpu_index = device.index if device.type == "cuda" else None
        self.length = checked.length.of if isinstance(checked.length, Late) else lambda values: checked.length
        self.condition = checked.condition.of if isinstance(checked.condition, Late) else None
        self.prepared: list[Prepared] = []  # in the order of their lengths
        self.latest: Prepared | None = None
        self.has_layouts: Callable[..., bool] = lambda *tensors: False


class _Calls(dict[tuple[Any, ...], _Call]):
    """By their description and their tensors' layouts. `recent` finds most of them without reading the layouts."""

    def __init__(self) -> None:
        self.steps = 0
        self.recent: dict[tuple[Any, ...], list[_Call]] = {}

    def remember(self, description: tuple[Any, ...], tensors: list[Tensor], call: _Call) -> None:
        if not call.has_layouts(*tensors):  # a guard also fails under another autocast or inference mode
            call.has_layouts = layout_test(tensors)
        others = [each for each in self.recent.get(description, ()) if each is not call]
        self.recent[description] = [call, *others][:_MOST_RECENT]

    def clear(self) -> None:
        super().clear()
        self.recent.clear()
        self.steps = 0

    def make_room(self, steps: int) -> None:
        if self.steps + steps > _MOST_STEPS:
            self.clear()
        self.steps += steps


CALLS = _Calls()


def _detached(operation: "Operation[Any]", *arguments: Any) -> Any:
    with torch.no_grad():
        return operation(*arguments)


class Operation(Generic[Job]):
    """A public operation, which is also the operator `keysift::<name>`. Calling it gives a list of its results.

    Args:
        check: takes the arguments, with buffers for tensors. Its annotations say of what kind each is.
        prepare: adds the job's steps to a program.
        results: how many there are. One that is not asked for, or that the caller gave, comes back unspecified.
        writes: the parameter that it writes, if that is given. The operator is then `keysift::<name>_out`.
        detaches: it takes inputs that require gradients, and gives none.

    Attributes:
        differentiate: takes the place of a call that autograd must record. It is given the operation and the
            arguments. Without it, the check refuses such a call.
    """

    def __init__(
        self,
        name: str,
        check: Callable[..., Checked[Job]],
        prepare: Callable[[Program, Job], None],
        results: int,
        writes: str | None = None,
        detaches: bool = False,
    ) -> None:
        self.differentiate: Callable[..., Any] | None = _detached if detaches else None
        self.name, self._check, self._prepare = name, check, prepare
        self._signature = Signature(check)
        names, registration = list(self._signature.types), (results, self._run, self._fake)
        self._first, self._written = names[0], names.index(writes) if writes else None
        self._functional = register(name, self._signature.types, None, *registration) if results else None
        self._mutating = register(f"{name}_out", self._signature.types, writes, *registration) if writes else None

    def __call__(self, *arguments: Any) -> Any:
        # Unless someone is tracing, skip the operator: boxing thirty arguments costs more than a launch.
        if not (is_compiling() or is_in_torch_dispatch_mode()):
            return self._run(arguments, self.differentiate)
        if self.differentiate is not None and is_grad_enabled() and _requires_grad(arguments):
            return self.differentiate(self, *arguments)
        writes = self._written is not None and arguments[self._written] is not None
        return (self._mutating if writes else self._functional)(arguments)  # type: ignore[misc]

    def _run(self, arguments: Sequence[Any], differentiate: Callable[..., Any] | None = None) -> list[Any]:
        # 1. Check, and make the job.
        values: Values = []
        tensors: list[Tensor] = []
        try:
            description = (self, raw_setting(), is_grad_enabled(), self._signature.describe(arguments, values, tensors))
            recent = CALLS.recent.get(description, ())
        except (AttributeError, TypeError):  # the check will name the argument
            description, recent = None, ()
        for call in recent:
            if call.has_layouts(*tensors):
                break
        else:
            # Facts tell a call with gradients from one without, and none is ever kept. So inference never asks.
            if differentiate is not None and is_grad_enabled() and _requires_grad(arguments):
                return differentiate(self, *arguments)
            call = self._call(arguments, description, tensors, values)
        if call.gpu_index is not None and call.gpu_index != torch._C._cuda_getDevice():
            with torch.cuda.device(call.device):
                return self._run(arguments)
        values.append(length := call.length(values))
        if call.condition:
            call.condition(values)
        if (requests := WARMING.get()) is not None:
            return self._warm(call, values, requests)

        # 2. Prepare.
        prepared = call.latest
        if prepared is None or not prepared.shortest <= length <= prepared.longest:
            prepared = call.latest = self._find(call, length) or self._load(call, length, len(values))

        # 3 and 4. Bind and launch.
        try:
            results = prepared.run(values)
        except LaunchFailed:
            CALLS.clear()
            return self._run(arguments)
        for records in EXPLAINING.get():
            records.append(Record(self.name, prepared.backend, [*prepared.kernels], prepared.reason))
        return results

    def _call(
        self, arguments: Sequence[Any], description: tuple[Any, ...] | None, tensors: list[Tensor], values: Values
    ) -> _Call:
        if description is None or not all(isinstance(x, Tensor) for x in tensors):
            self._check(*self._signature.outline(arguments))
            raise TypeError(f"an argument of {self.name} has a type that it cannot take")
        if (call := CALLS.get(key := (description, layouts(tensors)))) is None:
            call = _Call(self._check(*self._signature.outline(arguments)), values[1].device)
            CALLS.make_room(1)
            CALLS[key] = call
        CALLS.remember(description, tensors, call)
        return call

    def _fake(self, arguments: Sequence[Any]) -> list[Any]:
        results = _new_results(self._check(*self._signature.outline(arguments, traced=True)))
        return [x and torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device) for x in results]

    def _program(self, call: _Call, length: int) -> Program:
        kernels = loader(call.device)
        program = Program(call.device, kernels.gpu, backend.barred(call.device, self._first), kernels.failures, length)
        self._prepare(program, call.checked.job)
        return program

    def _expect_tuned(self, program: Program) -> Program:
        is_strict = backend.setting() == "tuned" and program.gpu.capability
        if is_strict and any(each.declined == "cuda" for each in program.fallbacks):
            raise RuntimeError(
                f"{backend.SWITCH} is 'tuned', but {self.name} would leave its tuned kernel: {program.reason}"
            )
        return program

    def _find(self, call: _Call, length: int) -> Prepared | None:
        at = bisect.bisect_right(call.prepared, length, key=lambda each: each.shortest)
        return call.prepared[at - 1] if at and length <= call.prepared[at - 1].longest else None

    def _load(self, call: _Call, length: int, value_count: int) -> Prepared:
        while not loader(call.device).load((program := self._expect_tuned(self._program(call, length))).launches):
            pass
        prepared = Prepared(program, call.results, call.checked.length, value_count)
        CALLS.make_room(prepared.size)
        bisect.insort(call.prepared, prepared, key=lambda each: each.shortest)
        return prepared

    def _warm(self, call: _Call, values: Values, requests: dict[object, Request]) -> list[Any]:
        program = self._expect_tuned(self._program(call, values[-1]))
        if "triton" not in program.barred or "cuda" not in program.barred:
            longest = max(values[-1], requests[call].longest if call in requests else LONGEST)
            requests[call] = Request(call.device, functools.partial(self._program, call), longest)
        for records in EXPLAINING.get():
            kernels = [launch.build.name for launch in program.launches]
            records.append(Record(self.name, program.backend, kernels, program.reason))
        # Zeros, as the caller's own code may index with them.
        return [x and allocator(x)(values).zero_() for x in call.results]
