import inspect
import json

import pytest
import torch
from commands import printed, report, run
from torch.overrides import TorchFunctionMode

import keysift
from keysift.cli.verify import cases, command
from keysift.scan import eager as eager_scan


def test_every_operation_has_a_case():
    functions = {name for name in keysift.__all__ if inspect.isfunction(vars(keysift).get(name))}
    assert functions - {"check", "explain", "warm_up"} == {name.split(",")[0] for name in cases.CASES}


@pytest.mark.large
@pytest.mark.ragged
def test_every_back_end_passes(device, backend):
    rows = report("verify", "--device", device, "--length", 300)["cases"]
    assert {row["outcome"] for row in rows} == {"ok"}
    assert ({row["backend"] for row in rows} == {"torch"}) == (backend == "torch")


def faulty(monkeypatch, change):
    """Only a call after the CPU's is changed, by `change(result, number of the call)`."""
    calls = iter(range(3))

    def call(inputs):
        result, number = keysift.cumsum(torch.tensor([1.0, 1.0, -torch.inf])), next(calls)
        return change(result, number) if number else result

    monkeypatch.setattr(command, "CASES", {"faulty": cases.Case(call, 0.01), "cumsum": cases.CASES["cumsum"]})


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda x, number: x * 1.02, "wrong"),
        (lambda x, number: x.clamp(min=0), "wrong"),
        (lambda x, number: x.masked_fill(x == 1, torch.nan), "wrong"),
        (lambda x, number: x + number * 1e-3, "not repeatable"),
        (lambda x, number: x.no_such_kernel(), "AttributeError"),
    ],
)
def test_a_fault_is_named_and_the_rest_still_runs(change, outcome, monkeypatch):
    faulty(monkeypatch, change)
    status, out, err = run("verify", "--device", "cpu", "--json")
    first, second = json.loads(out)["cases"]
    assert (status, first["outcome"][: len(outcome)], second["outcome"]) == (1, outcome, "ok")
    assert "1 of 2 cases failed: faulty" in err


class WithoutFloat64OrFp8(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if getattr(result, "dtype", None) in (torch.float64, torch.float8_e4m3fn):
            raise TypeError(f"{function} gives {result.dtype}, which this device lacks")
        return result


def test_plain_pytorch_needs_neither_float64_nor_fp8(monkeypatch):
    monkeypatch.setattr(eager_scan, "_HAVE_FLOAT64", ())
    with WithoutFloat64OrFp8():
        text = printed("verify", "--device", "cpu", "--length", 300)
    assert (text.count(" skipped "), text.count(" ok ")) == (3, len(cases.CASES) - 3)
