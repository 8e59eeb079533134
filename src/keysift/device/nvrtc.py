"""Compiles the package's CUDA sources for Hopper with NVRTC, and launches them on torch's current stream.

A source has one `extern "C"` kernel, named as the file is, whose one parameter is a `struct Args` of 8-byte fields.
"""

import ctypes
import functools
import hashlib
import re
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keysift.device.backend import BuildError, gpu
from keysift.recording import CURRENT, Derived, Words

PACKAGE = Path(__file__).parent.parent

Defines = tuple[tuple[str, int | str], ...]
Struct = tuple[Tensor | int | None, ...]
Shape = tuple[tuple[int, ...], int, int, int, bool]  # the positional arguments of `Kernel.launch`

_Parameters = ctypes.c_int64 * 128  # more than any `Args` takes


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if len(values) == 1 else values


def compile_source(source: str, defines: Defines) -> bytes:
    """The sm_90a machine code of `source`, a path inside the package. It needs no GPU, and is cached on disk."""
    from cuda.bindings import nvrtc
    from triton.runtime.cache import get_cache_manager

    text = (PACKAGE / source).read_bytes()
    headers = {path.relative_to(PACKAGE).as_posix().encode(): path.read_bytes() for path in PACKAGE.rglob("*.cuh")}
    options = [
        b"-arch=sm_90a",
        b"-std=c++20",
        b"-lineinfo",
        b"-default-device",
        *[f"-D{key}={value}".encode() for key, value in defines],
    ]
    identity = (text, sorted(headers.items()), options, checked(nvrtc.nvrtcVersion()))
    cache = get_cache_manager(hashlib.sha256(repr(identity).encode()).hexdigest())
    if cached := cache.get_file("kernel.cubin"):
        return Path(cached).read_bytes()

    program = checked(nvrtc.nvrtcCreateProgram(text, source.encode(), len(headers), [*headers.values()], [*headers]))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode(errors="replace").rstrip("\0\n"))
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(bytes(cubin), "kernel.cubin", binary=True)
    return bytes(cubin)


def _pack(fields: dict[str, Any]) -> tuple[Words, dict[int, Tensor | Derived]]:
    """The words of `Args`, and the source of each that depends on an address."""
    words: Words = []
    sources: dict[int, Tensor | Derived] = {}
    for field in fields.values():
        for value in field if type(field) is tuple else (field,):
            if value is None or isinstance(value, int | float):
                words.append(0 if value is None else value)
            else:
                sources[len(words)] = value
                words += value.encode(value.tensor.data_ptr()) if isinstance(value, Derived) else [value.data_ptr()]
    return words, sources


@functools.lru_cache(1024)
def _launch_config(shape: Shape, stream: int) -> Any:
    from cuda.bindings import driver

    grid, threads, shared_bytes, cluster, dependent = shape
    attributes = []
    if cluster > 1:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attributes[-1].value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if dependent:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class Kernel:
    """One build of one source, loaded on one device."""

    def __init__(self, source: str, device: torch.device, defines: Defines) -> None:
        self.source, self.device, self.defines = source, device, defines
        self._layout: struct.Struct | None = None
        try:
            self._load()
        except (ImportError, OSError, RuntimeError) as error:
            raise BuildError(f"{source} could not be built: {error}") from error

    def _load(self) -> None:
        from cuda.bindings import driver

        cubin = compile_source(self.source, self.defines)
        self._driver = driver
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(self.device.index))))
        checked(driver.cuCtxSetCurrent(self._context))
        module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(module, Path(self.source).stem.encode()))
        self._args_bytes = checked(driver.cuFuncGetParamInfo(self._function, 0))[1]
        named = driver.CUfunction_attribute
        static = checked(driver.cuFuncGetAttribute(named.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function))
        most = gpu(self.device).shared_bytes - static
        checked(driver.cuFuncSetAttribute(self._function, named.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))
        checked(driver.cuFuncSetAttribute(self._function, named.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))

    def _match_args(self, fields: dict[str, Any], words: Words) -> struct.Struct:
        body = re.findall(r"struct Args \{(.*?)\n\};", (PACKAGE / self.source).read_text(), re.DOTALL)[0]
        declared = re.findall(r"(\w+)[,;]", re.sub("//.*", "", body))
        layout = "".join("d" if isinstance(word, float) else "q" for word in words)
        # A tensor map aligns the struct to 64 bytes.
        if declared != list(fields) or self._args_bytes not in (8 * len(words), -(-len(words) // 8) * 64):
            raise TypeError(f"{self.source} takes {declared} in {self._args_bytes} bytes, not {list(fields)}")
        return struct.Struct(f"q{layout}")

    def launch(
        self,
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        dependent: bool = False,
        /,
        **fields: Any,
    ) -> None:
        """`fields` fill `Args` in order: tensors and None as pointers, floats as doubles, tuples as nested structs.

        A `dependent` kernel may start before the one ahead of it ends, and must wait for it before touching memory.
        """
        words, sources = _pack(fields)
        self._layout = self._layout or self._match_args(fields, words)
        submit = functools.partial(self._run, self._layout, (grid, threads, shared_bytes, cluster, dependent))
        if recording := CURRENT.get():
            recording.add_launch(submit, words, sources)
        submit(words)

    def _run(self, layout: struct.Struct, shape: Shape, words: Words) -> None:
        # The first word is the driver's array of parameter addresses, and the rest is the one parameter.
        parameters = _Parameters()
        address = ctypes.addressof(parameters)
        layout.pack_into(parameters, 0, address + 8, *words)
        self._submit(shape, address)

    def _submit(self, shape: Shape, parameters: int) -> None:
        config = _launch_config(shape, torch._C._cuda_getCurrentRawStream(self.device.index))
        self._driver.cuCtxSetCurrent(self._context)  # a new thread has none yet
        checked(self._driver.cuLaunchKernelEx(config, self._function, parameters, 0))


@functools.cache
def kernel(source: str, device: torch.device, **defines: int | str) -> Kernel:
    """`source` built with `defines` as macros."""
    return Kernel(source, device, tuple((key, int(x) if isinstance(x, bool) else x) for key, x in defines.items()))
