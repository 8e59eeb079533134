"""The page allocator."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import torch

from keysift.arguments import MAX_LENGTH, expect_int
from keysift.cache.file import FilePath, reading, write
from keysift.cache.snapshot import FORMAT, Snapshot, pack, unpack
from keysift.cache.tables import EMPTY, MAX_PAGE_SIZE, MAX_PAGES, Batch, Held, StaticRows, new_rows
from keysift.quant.api import quantize, sketch
from keysift.rows import Rows
from keysift.store import Store

MAX_VECTOR = 1 << 14


def _tensors(store: Store) -> list[torch.Tensor]:
    return [store.data] if store.scale is None else [store.data, store.scale]


class PagedCache:
    """Sequences of tokens in pages that forks share, and any number of stores under their one page table.

    The bookkeeping is on the host, so only `save` reads from a GPU. One thread at a time may use it. A method that
    raises, even for lack of memory, changes nothing.

    Args:
        num_pages: the pages of every store. `grow` adds more.
        page_size: tokens in a page.
        device: where stores and rows go, unless a call names another device.
    """

    def __init__(self, num_pages: int, page_size: int = 64, *, device: torch.device | str = "cpu") -> None:
        expect_int("num_pages", num_pages, 0, MAX_PAGES)
        expect_int("page_size", page_size, 1, MAX_PAGE_SIZE)
        self.page_size = page_size
        self.device = torch.device(device)
        self._stores: dict[Hashable, Store] = {}
        self._sequences: dict[int, Held] = {}
        self._next_id = 0
        self._owners = np.zeros(num_pages, np.int32)  # how many sequences hold each page
        self._free = list(range(num_pages - 1, -1, -1))

    @property
    def num_pages(self) -> int:
        return len(self._owners)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        """The memory of all stores, free pages included."""
        return sum(tensor.nbytes for store in self._stores.values() for tensor in _tensors(store))

    def add_store(
        self,
        name: Hashable,
        heads: int,
        dim: int,
        dtype: torch.dtype | None = None,
        *,
        group: int | None = None,
        bits: int | None = None,
        block_size: int = 1,
        device: torch.device | str | None = None,
    ) -> Store:
        """Allocates the store that `cache[name]` then gives, with `dtype` and `group` as in `quantize`.

        Args:
            bits: in place of `dtype`, for a store in the format of `sketch`.
            block_size: one entry stands for this many tokens, as in `pool_keys` and `qsa_select`.
        """
        if name in self._stores:
            raise ValueError(f"name is {name!r}; the cache already has a store of that name")
        if (dtype is None) == (bits is None) or (bits is not None and group is not None):
            raise TypeError("add_store takes either a dtype, with or without group, or the bits of a sketch")
        expect_int("heads", heads, 1, MAX_VECTOR)
        expect_int("dim", dim, 1, MAX_VECTOR)
        expect_int("block_size", block_size, 1, MAX_PAGE_SIZE)
        if self.page_size % block_size and block_size % self.page_size:
            raise ValueError(
                f"block_size is {block_size}; it must divide page_size, {self.page_size}, or be a multiple"
            )
        shape = (0, max(self.page_size // block_size, 1), heads, dim)
        nothing = torch.empty(shape, dtype=torch.float32, device=self.device if device is None else device)
        empty = quantize(nothing, dtype, group=group) if bits is None else sketch(nothing, bits=bits)  # type: ignore[arg-type]
        self._stores[name] = _enlarged(empty, self.num_pages)
        return self._stores[name]

    def __getitem__(self, name: Hashable) -> Store:
        return self._stores[name]

    def __contains__(self, name: Hashable) -> bool:
        return name in self._stores

    def grow(self, pages: int) -> None:
        """Adds free pages. Stores move, one at a time, so look them up again."""
        expect_int("pages", pages, 0, MAX_PAGES - self.num_pages)
        total = self.num_pages + pages
        owners, free = np.pad(self._owners, (0, pages)), [*range(total - 1, self.num_pages - 1, -1), *self._free]
        moved = []  # weak references, so that each old store is freed before the next one moves
        try:
            for name in self._stores:
                moved.append((name, [weakref.ref(tensor) for tensor in _tensors(self._stores[name])]))
                self._stores[name] = _enlarged(self._stores[name], total)
        except BaseException:
            for name, old in reversed(moved):  # in this order, each has the room that it had to move
                pairs = zip(old, _tensors(self._stores[name]), strict=True)
                bits = self._stores[name].bits
                self._stores[name] = Store(*[_restored(was(), now, self.num_pages) for was, now in pairs], bits=bits)
            raise
        self._owners, self._free = owners, free

    def add(self) -> int:
        """Starts an empty sequence and returns its id. Ids are never reused."""
        return self._register(EMPTY)

    def fork(self, sequence: int, length: int | None = None) -> int:
        """Starts a sequence with the first `length` tokens of another, by default all. It takes no free page."""
        source = self._find(sequence)
        kept = self._prefix(source, source.length if length is None else length)
        self._owners[kept.pages[kept.freed :]] += 1
        return self._register(kept)

    def length(self, sequence: int) -> int:
        return self._find(sequence).length

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        found = self._find(sequence)
        kept = self._prefix(found, length)
        self._release(found.pages[max(len(kept.pages), found.freed) :])
        self._sequences[sequence] = kept

    def free_before(self, sequence: int, position: int) -> None:
        """Gives back the pages that lie wholly before `position`, as a sliding window may. Tokens keep their positions.

        Those pages become absent in the sequence's table, and free once no fork holds them.
        """
        found = self._find(sequence)
        expect_int("position", position, 0, found.length)
        freed = position // self.page_size
        if freed > found.freed:
            pages = found.pages.copy()
            pages[:freed] = -1
            self._release(found.pages[found.freed : freed])
            self._sequences[sequence] = Held(pages, found.length, freed)

    def free(self, sequence: int) -> None:
        """Ends a sequence. Pages that no other sequence shares become free."""
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    def pages_needed(self, sequences: Sequence[int], counts: int | Sequence[int] = 1) -> int:
        """How many free pages `extend` would take."""
        return self._plan(self._batch(sequences, counts))[0]

    def static_rows(
        self, num_rows: int, max_length: int, *, max_query_length: int = 1, device: torch.device | str | None = None
    ) -> Rows:
        """Empty rows whose tensors keep their addresses, for a CUDA graph. `extend` and `rows` refill them as `out`.

        Args:
            num_rows: the most tokens in a step.
            max_length: the most tokens in a sequence.
            max_query_length: as in `Rows`. It only steers the choice of kernel.
        """
        device = self.device if device is None else device
        return StaticRows(num_rows, max_length, self.page_size, max_query_length, device)

    def extend(self, sequences: Sequence[int], counts: int | Sequence[int] = 1, *, out: Rows | None = None) -> Rows:
        """Makes room for `counts` more tokens in each sequence, and returns their rows, to `append` and attend with.

        With too few free pages it raises `MemoryError` and changes nothing.

        Args:
            out: rows from `static_rows`, to refill and return. Those left over become empty.
        """
        batch = self._batch(sequences, counts)
        needed, copiers = self._plan(batch)
        if needed > self.free_pages:
            raise MemoryError(
                f"the cache is out of pages: {sum(count for _, count in batch.values())} more tokens need {needed}, "
                f"and {self.free_pages} of {self.num_pages} are free; free or truncate a sequence, or grow the cache"
            )
        taken = self._free[: -needed - 1 : -1]
        shared = [int(batch[sequence][0].pages[-1]) for sequence in copiers]
        copies, unused = dict(zip(copiers, taken, strict=False)), iter(taken[len(copiers) :])
        for sequence, ((pages, length, freed), count) in batch.items():
            if sequence in copies:
                pages = np.append(pages[:-1], np.int32(copies[sequence]))
            if missing := self._pages_for(length + count) - len(pages):
                pages = np.append(pages, np.fromiter(unused, np.int32, missing))
            batch[sequence] = Held(pages, length + count, freed), count
        static = None if out is None else self._fitting(out, batch)
        self._copy_pages(shared, taken[: len(shared)])
        rows = self._rows(batch, self.device, static)

        # All that allocates on a device is done, and has written only to free pages.
        if needed:
            del self._free[-needed:]
            self._owners[taken] = 1
        for page in shared:
            self._owners[page] -= 1
        for sequence, (held, _) in batch.items():
            self._sequences[sequence] = held
        return rows

    def rows(
        self,
        sequences: Sequence[int],
        counts: int | Sequence[int] = 1,
        *,
        device: torch.device | str | None = None,
        out: Rows | None = None,
    ) -> Rows:
        """Causal rows for the last `counts` tokens of each sequence, in order. They hold until a sequence changes.

        Args:
            out: as in `extend`.
        """
        if device is not None and out is not None:
            raise ValueError("device and out are both given; out stays on its own device, so pass only one")
        batch = self._batch(sequences, counts)
        for sequence, (held, count) in batch.items():
            expect_int(f"the count of sequence {sequence}", count, 0, held.length)
        static = None if out is None else self._fitting(out, batch)
        return self._rows(batch, self.device if device is None else device, static)

    def save(self, path: FilePath) -> None:
        """Replaces `path`, whole or not at all, with a safetensors file of the sequences and their pages."""
        write(path, FORMAT, *pack(self._snapshot()))

    @classmethod
    def load(cls, path: FilePath, *, device: torch.device | str | None = None, num_pages: int | None = None) -> Self:
        """The cache that `save` wrote. A file that is damaged, or of another kind, raises `ValueError`.

        Args:
            device: for the cache and all its stores. By default each goes where it was.
            num_pages: by default as many as were in the saved cache, and then each page keeps its id.
        """
        if num_pages is not None:
            expect_int("num_pages", num_pages, 0, MAX_PAGES)
        with reading(path, FORMAT) as file:
            return cls._from_snapshot(unpack(file, file.contents, device=device, num_pages=num_pages))

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.num_pages, self.page_size, self.device, self._next_id, self._sequences, self._stores)

    @classmethod
    def _from_snapshot(cls, snapshot: Snapshot) -> Self:
        cache = cls(0, snapshot.page_size, device=snapshot.device)
        cache._stores, cache._sequences, cache._next_id = snapshot.stores, snapshot.sequences, snapshot.next_id
        cache._owners = np.bincount(snapshot.held_pages(), minlength=snapshot.num_pages).astype(np.int32)
        cache._free = np.flatnonzero(cache._owners == 0)[::-1].tolist()
        return cache

    def __getstate__(self) -> dict[str, Any]:
        """Only what `torch.load` accepts by default. The device goes as a tensor, which `map_location` moves."""
        return self.__dict__ | {
            "device": torch.empty(0, device=self.device),
            "_owners": self._owners.tolist(),
            "_sequences": {id_: (held.pages.tolist(), *held[1:]) for id_, held in self._sequences.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.device, self._owners = state["device"].device, np.array(state["_owners"], np.int32)
        self._sequences = {
            id_: Held(np.array(pages, np.int32), *rest) for id_, (pages, *rest) in state["_sequences"].items()
        }

    def __repr__(self) -> str:
        pages = f"{self.free_pages} of {self.num_pages} pages of {self.page_size} free"
        return f"PagedCache({len(self._stores)} stores, {len(self._sequences)} sequences, {pages})"

    def _fitting(self, out: Rows, batch: Batch) -> StaticRows:
        if not isinstance(out, StaticRows):
            raise TypeError(f"out is a {type(out).__name__}; it must be rows from static_rows")
        out.expect_room(batch, self.page_size)
        return out

    def _rows(self, batch: Batch, device: torch.device | str, out: StaticRows | None) -> Rows:
        if out is None:
            return new_rows(batch, device)
        out.refill(batch)
        return out

    def _prefix(self, held: Held, length: int) -> Held:
        expect_int("length", length, 0, held.length)
        if 0 < length < held.freed * self.page_size:
            raise ValueError(
                f"length is {length}; free_before gave back the sequence's first {held.freed * self.page_size} tokens, "
                "so it must be at least that, or 0"
            )
        count = self._pages_for(length)
        pages = held.pages if count == len(held.pages) else held.pages[:count]  # static rows resend any new array
        return Held(pages, length, min(held.freed, count))

    def _release(self, pages: np.ndarray) -> None:
        self._free.extend(pages[self._owners[pages] == 1][::-1].tolist())
        self._owners[pages] -= 1

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _register(self, sequence: Held) -> int:
        self._sequences[self._next_id] = sequence
        self._next_id += 1
        return self._next_id - 1

    def _find(self, sequence: int) -> Held:
        if sequence not in self._sequences:
            raise ValueError(f"sequence is {sequence!r}; it must be an id from add or fork that has not been freed")
        return self._sequences[sequence]

    def _batch(self, sequences: Sequence[int], counts: int | Sequence[int]) -> Batch:
        if not isinstance(sequences, Sequence):
            raise TypeError(f"sequences is a {type(sequences).__name__}; it must be a list of ids")
        if len(set(sequences)) < len(sequences):
            raise ValueError("sequences has an id twice; each must appear once")
        counts = counts if isinstance(counts, Sequence) else [counts] * len(sequences)
        if len(counts) != len(sequences):
            raise ValueError(f"counts has {len(counts)} entries; it must have {len(sequences)}, as sequences does")
        for count in counts:
            expect_int("a count", count, 0, MAX_LENGTH)
        expect_int("the sum of counts", sum(counts), 0, MAX_LENGTH)
        return {sequence: (self._find(sequence), count) for sequence, count in zip(sequences, counts, strict=True)}

    def _plan(self, batch: Batch) -> tuple[int, list[int]]:
        """The pages to take, and the sequences that would otherwise write into a page that another holds."""
        needed, copiers, owners = 0, [], dict[int, int]()
        for sequence, (found, count) in batch.items():
            expect_int("the length of a sequence", found.length + count, 0, MAX_LENGTH)
            needed += self._pages_for(found.length + count) - len(found.pages)
            if count and found.length % self.page_size:
                page = found.pages[-1]
                owners[page] = owners.get(page, self._owners[page]) - 1
                if owners[page]:  # the last owner keeps the page
                    copiers.append(sequence)
        return needed + len(copiers), copiers

    def _copy_pages(self, sources: list[int], targets: list[int]) -> None:
        if not sources:
            return
        moves = torch.tensor([sources, targets], device="cpu")
        tensors = [tensor for store in self._stores.values() for tensor in _tensors(store)]
        on_device = {device: moves.to(device, non_blocking=True) for device in {tensor.device for tensor in tensors}}
        for tensor in tensors:
            source, target = on_device[tensor.device]
            tensor[target] = tensor[source]


torch.serialization.add_safe_globals([PagedCache])


@torch.inference_mode(False)  # so that a store can be written both inside and outside that mode
def _resized(old: torch.Tensor, num_pages: int) -> torch.Tensor:
    new = old.new_zeros((num_pages, *old.shape[1:]))
    new[: len(old)] = old[:num_pages]
    return new


def _enlarged(store: Store, num_pages: int) -> Store:
    return Store(*[_resized(tensor, num_pages) for tensor in _tensors(store)], bits=store.bits)


def _restored(original: torch.Tensor | None, enlarged: torch.Tensor, num_pages: int) -> torch.Tensor:
    """The original if the caller still holds it, or a copy, which frees the new pages, or with no room a view."""
    try:
        return _resized(enlarged, num_pages) if original is None else original
    except (RuntimeError, MemoryError):
        return enlarged[:num_pages]
