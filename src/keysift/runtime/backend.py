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
ACT_AS = "KEYSIFT_ACT_AS"
_ACTED_SHARED_BYTES = {"sm_80": 163 << 10, "sm_86": 99 << 10, "sm_89": 99 << 10}
_SERVED_AMD = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # those with matrix instructions that Triton uses
_SETTINGS = ("auto", "tuned", "portable", "torch", "interpreter")
_UNGROUPED = 12  # multiprocessors of a Hopper GPU that clusters of 4, 8 or 16 cannot count on
L2_BYTES = 32 << 20  # how much data a kernel can expect a Hopper GPU's L2 to keep

# Every call reads the switch, and `os.environ.get` takes a microsecond to say that it is not set.
raw_setting: Callable[[], object] = functools.partial(os.environ._data.get, os.environ.encodekey(SWITCH))  # type: ignore[attr-defined]


class Target(NamedTuple):
    """What kernels are built for."""

    capability: int
    amd: str | None = None
    as_ptx: bool = False  # which the driver finishes, for a newer GPU

    @property
    def lanes(self) -> int:
        """Of a warp."""
        return 64 if self.amd and self.amd.startswith("gfx9") else 32


class Gpu(NamedTuple):
    capability: int  # 90 for compute capability 9.0; 0 for Triton's interpreter; 80 for AMD's, as they take no e4m3
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    largest_cluster: int = 16  # a power of two, which the loader lowers if the device cannot hold that many blocks
    amd: str | None = None  # its architecture, such as "gfx942"
    is_acted: bool = False  # by a newer GPU

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    def clusters(self, size: int) -> int:
        """How many run at once, at a block to a multiprocessor. One lies within a group of those, which are uneven."""
        return max((self.multiprocessors - _UNGROUPED * (size > 2)) // size, 1)

    @property
    def target(self) -> Target:
        return Target(self.capability, self.amd, self.is_acted)


_INTERPRETER = Gpu(capability=0, multiprocessors=4, shared_bytes=227 << 10)


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _INTERPRETER
    facts = torch.cuda.get_device_properties(device)
    multiprocessors = facts.multi_processor_count
    if torch.version.hip:  # its devices are called "cuda" too, and gfx90a has a "capability" of 9.0
        return Gpu(80, multiprocessors, 64 << 10, 1, amd=facts.gcnArchName.partition(":")[0])
    capability, shared_bytes = facts.major * 10 + facts.minor, facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    if (name := os.environ.get(ACT_AS)) is None:
        return Gpu(capability, multiprocessors, shared_bytes, 16 if capability >= 90 else 1)
    if name not in (older := [each for each in _ACTED_SHARED_BYTES if int(each[3:]) <= capability]):
        raise ValueError(f"{ACT_AS} is {name!r}; this GPU can act as {', '.join(older) or 'no other'}")
    return Gpu(int(name[3:]), multiprocessors, min(_ACTED_SHARED_BYTES[name], shared_bytes), 1, is_acted=True)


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
    if (amd := gpu(device).amd) and not amd.startswith(_SERVED_AMD):
        reason = f"the GPU is AMD's {amd}, for which the kernels are not built"
    elif amd and not runs_experimental():
        reason = f"the GPU is AMD's, on which the kernels have not yet run, and {EXPERIMENTAL} is not 1"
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
    return {"cuda": f"{argument} is on an AMD GPU"} if gpu(device).amd else {}
