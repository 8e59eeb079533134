"""Safetensors files with a format name, a version and checksums, written and read a piece at a time."""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from keysift.atomic import replacing

FilePath = str | os.PathLike[str]

PIECE_BYTES = 16 << 20
MAX_HEADER_BYTES = 100_000_000  # safetensors reads no more

_CHECKSUMS = "checksums"
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class FileFormat(NamedTuple):
    name: str
    version: str
    writer: str  # the call that makes such files, for messages


class Part(NamedTuple):
    """A tensor to write or, with `pages`, only those indices of its first axis."""

    tensor: Tensor
    pages: np.ndarray | None = None

    @property
    def shape(self) -> list[int]:
        return list(self.tensor.shape) if self.pages is None else [len(self.pages), *self.tensor.shape[1:]]

    def pieces(self) -> Iterator[Tensor]:
        tensor = torch.atleast_1d(self.tensor.detach())
        for span in _spans(self.shape or [1], tensor.dtype):
            yield tensor[span if self.pages is None else torch.from_numpy(self.pages[span])].cpu()


def _spans(shape: list[int], dtype: torch.dtype) -> Iterator[slice]:
    if 0 not in shape:
        step = max(PIECE_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)
        for first in range(0, shape[0], step):
            yield slice(first, min(first + step, shape[0]))


def _bytes(piece: Tensor) -> memoryview:
    return piece.contiguous().as_strided([piece.numel()], [1]).view(torch.uint8).numpy().data


def _layout_checksum(contents: str, layouts: dict[str, tuple[str, list[int]]]) -> int:
    return zlib.crc32(json.dumps([contents, layouts], sort_keys=True).encode())


def write(path: FilePath, kind: FileFormat, contents: Any, parts: dict[str, Part]) -> None:
    """Replaces `path` with a file of `contents`, which is JSON, and of `parts`.

    The library's own writer needs every tensor in host memory at once, so the header is put together here.
    """
    text = json.dumps(contents)
    layouts = {name: (_DTYPE_NAMES[part.tensor.dtype], part.shape) for name, part in parts.items()}
    # One for each tensor, in order of name, and one for the header. They lie first, but are written last.
    checksums, names = np.zeros(len(parts) + 1, "<i8"), {name: index for index, name in enumerate(sorted(parts))}
    checksums[-1] = _layout_checksum(text, layouts)
    header: dict[str, Any] = {
        "__metadata__": {"format": kind.name, "version": kind.version, "contents": text},
        _CHECKSUMS: {"dtype": "I64", "shape": [len(checksums)], "data_offsets": [0, checksums.nbytes]},
    }
    order, end = sorted(parts, key=lambda name: -parts[name].tensor.itemsize), checksums.nbytes  # keeps each aligned
    for name in order:
        dtype, shape = layouts[name]
        start, end = end, end + math.prod(shape) * parts[name].tensor.itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise ValueError(f"the names in the cache take {len(encoded)} bytes; a file holds at most {MAX_HEADER_BYTES}")

    with replacing(Path(path)) as draft, draft.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded + checksums.tobytes())
        for name in order:
            for data in map(_bytes, parts[name].pieces()):
                checksums[names[name]] = zlib.crc32(data, int(checksums[names[name]]))
                file.write(data)
        file.seek(8 + len(encoded))
        file.write(checksums.tobytes())


class Reader:
    """An open file, whose header has been checked. Each tensor is checked as it is read."""

    def __init__(self, path: Path, file: Any, text: str) -> None:
        self.path, self._file = path, file
        with self.parsing(), torch.device("cpu"):
            self._slices = {name: file.get_slice(name) for name in sorted(file.keys()) if name != _CHECKSUMS}
            layouts = {name: (each.get_dtype(), each.get_shape()) for name, each in self._slices.items()}
            *checksums, of_header = file.get_tensor(_CHECKSUMS).tolist()
            self._checksums = dict(zip(self._slices, checksums, strict=True))
            if of_header != _layout_checksum(text, layouts):
                raise ValueError("its header does not match its checksum")
            self.contents = json.loads(text)

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Blames the file for whatever in the block is missing, or of the wrong type or value."""
        try:
            yield
        except (LookupError, TypeError, ValueError, SafetensorError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.path} is damaged: {reason}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def layout(self, name: str) -> tuple[list[int], torch.dtype]:
        return self._slices[name].get_shape(), _DTYPES[self._slices[name].get_dtype()]

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        shape, dtype = self.layout(name)
        tensor = torch.empty(shape, dtype=dtype, device=device)
        self.read_into(name, Part(tensor))
        return tensor

    def read_into(self, name: str, target: Part) -> None:
        (shape, dtype), checksum = self.layout(name), 0
        if shape != target.shape:
            raise ValueError(f"the tensor {name} has shape {shape}; it must be {target.shape}")
        tensor = torch.atleast_1d(target.tensor)
        for span in _spans(shape or [1], dtype):
            with torch.device("cpu"):
                piece = self._slices[name][span] if shape else self._file.get_tensor(name)
            checksum = zlib.crc32(_bytes(piece), checksum)
            tensor[span if target.pages is None else torch.from_numpy(target.pages[span])] = piece.to(tensor.device)
        if checksum != self._checksums[name]:
            raise ValueError(f"the tensor {name} does not match its checksum")


def _open(path: Path) -> Any:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    path.open("rb").close()  # the library calls every file that it cannot open missing
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file: {error}") from None


@contextlib.contextmanager
def reading(path: FilePath, kind: FileFormat) -> Iterator[Reader]:
    path = Path(path)
    with _open(path) as file:
        metadata = file.metadata() or {}
        if (name := metadata.get("format")) != kind.name:
            found = "" if name is None else f" of the format {name!r}"
            raise ValueError(f"{path} is a safetensors file{found}, and not one that {kind.writer} wrote")
        if (version := metadata.get("version")) != kind.version:
            raise ValueError(f"{path} has format version {version!r}; this keysift reads version {kind.version}")
        yield Reader(path, file, metadata.get("contents", ""))
