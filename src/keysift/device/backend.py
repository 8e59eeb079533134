"""Which implementation runs a call, and the facts about a GPU that plans may use."""

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType
from typing import Any, NamedTuple

import torch

from keysift.recording import spoil

SWITCH = "KEYSIFT_KERNELS"
FALLBACK_WARNING = "keysift is using its portable"
L2_BYTES = 32 << 20  # how much data a kernel can expect a Hopper GPU's L2 to keep
_SETTINGS = ("auto", "portable", "torch", "interpreter")


class Gpu(NamedTuple):
    capability: int  # 90 for compute capability 9.0; 0 for Triton's interpreter
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for


_INTERPRETER = Gpu(capability=0, multiprocessors=4, shared_bytes=227 << 10)


class BuildError(RuntimeError):
    """A tuned kernel could not be compiled or loaded."""


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _INTERPRETER
    facts = torch.cuda.get_device_properties(device)
    shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(facts.major * 10 + facts.minor, facts.multi_processor_count, shared_bytes)


@functools.cache
def _choose(setting: str, device: torch.device) -> tuple[str, ...]:
    if setting not in _SETTINGS:
        raise ValueError(f"{SWITCH} is {setting!r}; it must be one of {', '.join(_SETTINGS)}")
    if setting == "interpreter":
        return ("kernel",)
    if setting == "torch" or device.type != "cuda":
        return ("eager",)
    if gpu(device).capability < 80 or importlib.util.find_spec("triton") is None:
        warnings.warn("keysift's kernels need Triton and compute capability 8.0; using plain PyTorch", stacklevel=2)
        return ("eager",)
    return ("hopper", "kernel") if setting == "auto" and gpu(device).capability == 90 else ("kernel",)


def backends(device: torch.device) -> tuple[str, ...]:
    """The modules to try, in order: `hopper` (tuned CUDA), `kernel` (Triton) or `eager` (PyTorch)."""
    return _choose(os.environ.get(SWITCH, "auto"), device)


@functools.cache
def _module(family: str, backend: str) -> ModuleType | None:
    name = f"keysift.{family}.{backend}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


_unbuildable: set[tuple[str, str]] = set()


def attempt(family: str, function: str, device: torch.device, *args: Any) -> bool:
    """Offers a call to `keysift.<family>.hopper.<function>`, if `device` uses that, and says whether it was taken.

    A tuned function builds every kernel before it writes to an input.
    """
    tuned = getattr(_module(family, "hopper"), function, None) if "hopper" in backends(device) else None
    if tuned is None or (family, function) in _unbuildable:
        return False
    try:
        return tuned(*args)
    except BuildError as error:
        spoil()
        warnings.warn(f"{FALLBACK_WARNING} {family} kernels: {error}", stacklevel=2)
        _unbuildable.add((family, function))  # not reached if the warning is an error, so each such call raises
        return False


def dispatch(family: str, function: str, device: torch.device, *args: Any) -> None:
    """Runs `keysift.<family>.<backend>.<function>(*args)` on the best back end that takes the call."""
    if attempt(family, function, device, *args):
        return
    spoil()
    if backends(device)[-1] == "eager":
        with torch.autocast(device.type, enabled=False):
            getattr(_module(family, "eager"), function)(*args)
    else:
        getattr(_module(family, "kernel"), function)(*args)
