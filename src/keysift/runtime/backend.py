"""Which back ends a device may use, and the facts about a GPU that plans may."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

Backend = Literal["cuda", "triton", "torch"]
BACKENDS: tuple[Backend, ...] = ("cuda", "triton", "torch")  # fastest first

SWITCH = "KEYSIFT_KERNELS"
EXPERIMENTAL = "KEYSIFT_EXPERIMENTAL"
_SETTINGS = ("auto", "tuned", "portable", "torch", "interpreter")
L2_BYTES = 32 << 20  # how much data a kernel can expect a Hopper GPU's L2 to keep

# Every call reads the switch, and `os.environ.get` takes a microsecond to say that it is not set.
raw_setting: Callable[[], object] = functools.partial(os.environ._data.get, os.environ.encodekey(SWITCH))  # type: ignore[attr-defined]


class Gpu(NamedTuple):
    capability: int  # 90 for compute capability 9.0; 0 for Triton's interpreter
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    largest_cluster: int = 16  # a power of two, which the loader lowers if the device cannot hold that many blocks


_INTERPRETER = Gpu(capability=0, multiprocessors=4, shared_bytes=227 << 10)


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _INTERPRETER
    facts = torch.cuda.get_device_properties(device)
    shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(facts.major * 10 + facts.minor, facts.multi_processor_count, shared_bytes)


def setting() -> str:
    value = os.environ.get(SWITCH, "auto")
    if value not in _SETTINGS:
        raise ValueError(f"{SWITCH} is {value!r}; it must be one of {', '.join(_SETTINGS)}")
    return value


def runs_experimental() -> bool:
    value = os.environ.get(EXPERIMENTAL, "0")
    if value not in ("0", "1"):
        raise ValueError(f"{EXPERIMENTAL} is {value!r}; it must be 0 or 1")
    return value == "1"


@functools.cache
def _lacks_kernels(device: torch.device) -> str | None:
    if torch.version.hip:  # its devices are called "cuda" too, and gfx90a has a "capability" of 9.0
        reason = "the GPU is AMD's, and the kernels are built only for NVIDIA's"
    elif gpu(device).capability < 80:
        reason = "the GPU's compute capability is below 8.0"
    elif importlib.util.find_spec("triton") is None:
        reason = "Triton is not installed"
    else:
        return None
    warnings.warn(f"keysift is using plain PyTorch: {reason}", stacklevel=2)
    return reason


def barred(device: torch.device, argument: str) -> dict[Backend, str]:
    """The back ends that a call whose `argument` is on `device` cannot use, each with the reason."""
    value = setting()
    chosen = f"{SWITCH} is {value!r}"
    if value == "interpreter":
        return {"cuda": chosen}
    if device.type != "cuda":
        return dict.fromkeys(BACKENDS[:2], f"{argument} is on {device}")
    if reason := chosen if value == "torch" else _lacks_kernels(device):
        return dict.fromkeys(BACKENDS[:2], reason)
    if value == "portable":
        return {"cuda": chosen}
    capability = gpu(device).capability / 10
    return {} if capability == 9 else {"cuda": f"{argument} is on a GPU of compute capability {capability}, not 9.0"}
