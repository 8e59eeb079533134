"""The host's side of packing.cuh. Only CUDA kernels take a job that has a `Packing`."""

from dataclasses import dataclass
from typing import NamedTuple

from keysift.buffer import Buffer
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import Struct


class Packing(NamedTuple):
    """With `origins`, a job is done only if its rows fit. Its matrices have strides of 0, and hold those rows end to
    end. Without, it is done only if they do not."""

    fits: Buffer  # int32 [1]
    origins: Buffer | None = None  # int32 [T * G]
    columns: int = 0  # for all rows of one key head


@dataclass(frozen=True)
class PackingConfig(Config):
    packed: bool
    spare: bool

    @classmethod
    def of(cls, packing: Packing | None) -> "PackingConfig":
        return cls(False, False) if packing is None else cls(packing.origins is not None, packing.origins is None)


def packing_struct(packing: Packing | None) -> Struct:
    return (None, None) if packing is None else packing[:2]
