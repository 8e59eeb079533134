"""The forms of latent that the tuned MLA kernels read."""

from dataclasses import dataclass

import torch

from keysift.arguments import FP8
from keysift.attention.job import Source
from keysift.device.struct_args import require_aligned
from keysift.formats import UE8M0, Format
from keysift.runtime.nvrtc import Config
from keysift.runtime.program import require

_QUANTISED = Format(FP8, 512, 4, torch.float32)
_MIXED = Format(FP8, 448, 7, UE8M0)


@dataclass(frozen=True)
class FormConfig(Config):
    """The macros of latents.cuh."""

    latent_dim: int = 512
    rope_dim: int = 64
    quantised: bool = False
    mixed: bool = False

    @property
    def is_small(self) -> bool:
        """Then only mla_narrow.cu takes it."""
        return self.latent_dim < 512

    @classmethod
    def of(cls, source: Source, dtype: torch.dtype, name: str = "kv") -> "FormConfig":
        """It declines any other form. `dtype` is that of the queries."""
        k, rope, mixed = source.k, source.rope, source.rope_in_values
        require(source.v is None, f"{name} must not have both v and rope for a tuned kernel")
        require(k.heads == 1, f"{name} has {k.heads} heads, and the tuned MLA takes 1")
        forms = (_MIXED,) if mixed else (*(Format(dtype, dim) for dim in (128, 256, 512)), _QUANTISED)
        wanted = f"{' or '.join(map(str, forms))}{' for rope_in_values' * mixed}"
        require(k.format in forms, f"{name}.k holds {k.format}, and the tuned MLA needs {wanted}")
        if rope is not None:
            ropes = [Format(dtype, dim) for dim in ((32, 64) if k.dim <= 256 else (64,))]
            wanted = " or ".join(map(str, ropes))
            require(rope.format in ropes, f"{name}.rope holds {rope.format}, and the tuned MLA needs {wanted}")
        require(k.scale is None or k.scale.stride(-1) == 1, f"the scales of a token in {name}.k are not adjacent")
        require_aligned(f"{name}.k.scale", k.scale, 8 if mixed else 16)
        return cls(512 if mixed else k.dim, 0 if rope is None or mixed else rope.dim, k.scale is not None, mixed)
