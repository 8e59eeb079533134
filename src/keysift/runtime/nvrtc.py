"""Builds the package's CUDA sources with NVRTC.

A source has one `extern "C"` kernel, named as the file is, whose one parameter is a `struct Args` of 8-byte fields.
"""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from keysift.runtime.backend import Target
from keysift.runtime.driver import Binary, checked

PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Config:
    """A kernel's macros: its fields in upper case, and those of any config among them."""

    source: ClassVar[str]  # a path inside the package

    @property
    def since(self) -> int | None:
        """The oldest compute capability that has what it needs. None if that is `wgmma`, which only Hopper has."""
        return None

    def macros(self) -> dict[str, int | str]:
        macros: dict[str, int | str] = {}
        for name, value in vars(self).items():
            macros |= (
                value.macros()
                if isinstance(value, Config)
                else {name.upper(): value if isinstance(value, str) else int(value)}
            )
        return macros


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.relative_to(PACKAGE).as_posix().encode(): path.read_bytes() for path in sorted(PACKAGE.rglob("*.cuh"))}


class FromAmpere(Config):
    """For a source that uses clusters, bulk prefetches and dependent launches only where the GPU has them."""

    @property
    def since(self) -> int:
        return 80


class CudaBuild(NamedTuple):
    config: Config
    target: Target
    fields: tuple[str, ...]  # of `Args`, as the launch fills it
    args_bytes: int

    @property
    def name(self) -> str:
        return Path(self.config.source).stem

    def text(self) -> str:
        """The source, which then compiles only if it takes the `Args` that the launch fills."""
        text = (PACKAGE / self.config.source).read_text()
        body = re.findall(r"struct Args \{(.*?)\n\};", text, re.DOTALL)[0]
        if (declared := tuple(re.findall(r"(\w+)[,;]", re.sub("//.*", "", body)))) != self.fields:
            raise TypeError(f"it takes {declared}, not {self.fields}")
        return f"{text}static_assert(sizeof(Args) - {self.args_bytes} < alignof(Args));\n"

    def compile(self) -> Binary:
        """It needs no GPU, and is cached on disk."""
        from cuda.bindings import nvrtc
        from triton.runtime.cache import get_cache_manager

        text, headers = self.text().encode(), _headers()
        capability, as_ptx = self.target.capability, self.target.as_ptx
        architecture = f"compute_{capability}" if as_ptx else "sm_90a" if capability == 90 else f"sm_{capability}"
        options = [f"-arch={architecture}".encode(), b"-std=c++20", b"-lineinfo", b"-default-device"]
        options += [f"-D{key}={value}".encode() for key, value in self.config.macros().items()]
        identity = (text, headers, options, checked(nvrtc.nvrtcVersion()))
        cache = get_cache_manager(hashlib.sha256(repr(identity).encode()).hexdigest())
        if cached := cache.get_file("kernel.cubin"):
            return Binary(Path(cached).read_bytes())

        source = self.config.source.encode()
        program = checked(nvrtc.nvrtcCreateProgram(text, source, len(headers), [*headers.values()], [*headers]))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
                nvrtc.nvrtcGetProgramLog(program, log)
                raise RuntimeError(log.decode(errors="replace").rstrip("\0\n"))
            size, get = (
                (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX) if as_ptx else (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
            )
            cubin = bytearray(checked(size(program)))
            checked(get(program, cubin))
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        cache.put(bytes(cubin), "kernel.cubin", binary=True)
        return Binary(bytes(cubin))
