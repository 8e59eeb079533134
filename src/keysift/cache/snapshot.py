"""How the sequences and the used pages of a `PagedCache` lie in a file."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from keysift.arguments import INTEGERS, MAX_LENGTH, expect_int, expect_tensor
from keysift.cache.file import FileFormat, Part, Reader
from keysift.cache.tables import MAX_PAGE_SIZE, MAX_PAGES, Held
from keysift.store import Store

FORMAT = FileFormat("keysift-paged-cache", "1", "PagedCache.save")
_SKETCH_FORMAT = {"format": "keysift-sketch", "version": "1"}  # stands for the rotation, the levels and their packing


class Snapshot(NamedTuple):
    """All that defines a cache. It aliases the stores."""

    num_pages: int
    page_size: int
    device: torch.device
    next_id: int
    sequences: dict[int, Held]
    stores: dict[Hashable, Store]

    def held_pages(self) -> np.ndarray:
        """Each sequence's pages, one after another."""
        return np.concatenate([np.empty(0, np.int32), *[held.pages[held.freed :] for held in self.sequences.values()]])


def _is_plain(name: Hashable) -> bool:
    return all(map(_is_plain, name)) if isinstance(name, tuple) else name is None or isinstance(name, str | int)


def _name(name: Any) -> Hashable:
    return tuple(map(_name, name)) if isinstance(name, list) else name


def _entry(name: Hashable, store: Store) -> dict[str, Any]:
    entry = {"name": name, "device": str(store.data.device)}
    return entry | _SKETCH_FORMAT | {"bits": store.bits} if store.bits else entry


def _bits(entry: dict[str, Any]) -> int | None:
    if "bits" in entry and (found := {key: entry[key] for key in _SKETCH_FORMAT}) != _SKETCH_FORMAT:
        raise ValueError(f"a store has {found}, and this keysift reads {_SKETCH_FORMAT}")
    return entry.get("bits")


def pack(cache: Snapshot, prefix: str = "") -> tuple[dict[str, Any], dict[str, Part]]:
    """The contents and the tensors to write. `prefix` keeps several caches in one file apart."""
    used, tables = np.unique(cache.held_pages(), return_inverse=True)
    sequences = np.array([(id_, held.length, held.freed) for id_, held in cache.sequences.items()], np.int64)
    arrays = {"sequences": sequences.reshape(-1, 3), "tables": tables.astype(np.int32), "pages": used}
    parts = {prefix + name: Part(torch.from_numpy(array)) for name, array in arrays.items()}
    for number, (name, store) in enumerate(cache.stores.items()):
        if not _is_plain(name):
            raise TypeError(
                f"a store is named {name!r}; to be saved, a name must be a str, an int, None or a tuple of them"
            )
        parts[f"{prefix}stores.{number}.data"] = Part(store.data, used)
        if store.scale is not None:
            parts[f"{prefix}stores.{number}.scale"] = Part(store.scale, used)
    contents = {
        "num_pages": cache.num_pages,
        "page_size": cache.page_size,
        "device": str(cache.device),
        "next_id": cache.next_id,
        "stores": [_entry(name, store) for name, store in cache.stores.items()],
    }
    return contents, parts


def _integers(file: Reader, name: str, shape: tuple[int | str, ...], limit: int) -> np.ndarray:
    tensor = file.read(name)
    expect_tensor(name, tensor, INTEGERS, shape)
    if ((tensor < 0) | (tensor > limit - 1)).any():
        raise ValueError(f"{name} has a value that is not from 0 to {limit - 1}")
    return tensor.numpy()


def _sequences(listed: np.ndarray, pages: np.ndarray, page_size: int, next_id: int) -> dict[int, Held]:
    sequences, start = {}, 0
    for id_, length, freed in listed.tolist():
        expect_int("a sequence's id", id_, 0, next_id - 1)
        expect_int("a sequence's length", length, freed * page_size, MAX_LENGTH)
        stop = start + -(-length // page_size) - freed
        if stop > len(pages):
            raise ValueError("its sequences need more pages than it lists")
        sequences[id_] = Held(np.pad(pages[start:stop], (freed, 0), constant_values=-1), length, freed)
        start = stop
    return sequences


@torch.inference_mode(False)  # so that a store can be written both inside and outside that mode
def _store(
    file: Reader, prefix: str, num_pages: int, pages: np.ndarray, device: torch.device, bits: int | None
) -> Store:
    names = [prefix + "data", prefix + "scale"][: 1 + (prefix + "scale" in file)]
    tensors = [
        torch.zeros((num_pages, *shape[1:]), dtype=dtype, device=device) for shape, dtype in map(file.layout, names)
    ]
    for name, tensor in zip(names, tensors, strict=True):
        file.read_into(name, Part(tensor, pages))
    return Store(*tensors, bits=bits)


def _saved_device(file: Reader, name: str) -> torch.device:
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError):  # the second, from a PyTorch built without CUDA
        raise ValueError(f"{file.path} was saved from {name!r}, which is not available here; pass a device") from None
    return torch.device(name)


def unpack(
    file: Reader,
    contents: dict[str, Any],
    prefix: str = "",
    *,
    device: torch.device | str | None = None,
    store_devices: dict[Hashable, torch.device] | None = None,
    num_pages: int | None = None,
) -> Snapshot:
    """Undoes `pack`. `store_devices` overrides `device` for the stores that it names. `num_pages` renumbers pages."""
    with file.parsing():
        page_size, next_id = contents["page_size"], contents["next_id"]
        expect_int("num_pages", contents["num_pages"], 0, MAX_PAGES)
        expect_int("page_size", page_size, 1, MAX_PAGE_SIZE)
        expect_int("next_id", next_id, 0, 1 << 62)
        used = _integers(file, prefix + "pages", ("pages",), contents["num_pages"]).astype(np.int32)
        used = used if num_pages is None else np.arange(len(used), dtype=np.int32)
        pages = used[_integers(file, prefix + "tables", ("entries",), len(used))]
        sequences = _sequences(
            _integers(file, prefix + "sequences", ("sequences", 3), 1 << 62), pages, page_size, next_id
        )
        home, places = contents["device"], {_name(each["name"]): each["device"] for each in contents["stores"]}

    if num_pages is None:
        num_pages = contents["num_pages"]
    elif num_pages < len(used):
        raise ValueError(f"num_pages is {num_pages}; it must be at least the {len(used)} in use in {file.path}")

    def place(saved: str) -> torch.device:
        return _saved_device(file, saved) if device is None else torch.device(device)

    home = place(home)
    places = {name: (store_devices or {}).get(name) or place(saved) for name, saved in places.items()}
    with file.parsing():
        stores = {
            name: _store(file, f"{prefix}stores.{number}.", num_pages, used, where, _bits(contents["stores"][number]))
            for number, (name, where) in enumerate(places.items())
        }
    return Snapshot(num_pages, page_size, home, next_id, sequences, stores)
