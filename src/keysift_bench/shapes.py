"""Batches like those that servers send, drawn from a seed."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple, TypeVar

import torch

from keysift import Rows
from keysift.sizes import ceil_div
from keysift_bench.workload import Sizes, short

KINDS = ("equal", "log-uniform", "short", "one long")
LONGEST = 160 << 10
_SHORTEST, _SHORT = 100, 4096
_MOST_SEQUENCES = 256
_MOST_CHUNK_TOKENS = 384 << 10  # DeepGEMM gives each row of a chunk a score for every chunk's keys
_LIMIT_STEP = 256  # so that DeepGEMM pads no row of scores

Item = TypeVar("Item")
Bounds = tuple[int, int]  # the least and the most


class Shape(NamedTuple):
    """Sequence `b` has `lengths[b]` tokens, and its last `queries[b]` are rows. The last `chunks` are in prefill."""

    kind: str
    lengths: Sequence[int]
    queries: Sequence[int]
    limit: int  # `max_length`, and the capacity of the page table
    chunks: int = 0
    prefix: int = 0  # tokens, whose whole pages each `group` of adjacent sequences has in common
    group: int = 1

    @property
    def decoding(self) -> int:
        return len(self.lengths) - self.chunks

    def pages(self, page_size: int) -> list[int]:
        return [ceil_div(length, page_size) for length in self.lengths]

    def make_rows(self, page_size: int) -> Rows:
        """On shuffled pages. The rest of the table is 0, as the peers take no absent page."""
        pages, queries = torch.tensor(self.pages(page_size)), torch.tensor(self.queries)
        table = torch.zeros(len(pages), self.limit // page_size, dtype=torch.int32)
        table[torch.arange(table.shape[1]) < pages[:, None]] = torch.randperm(int(pages.sum()), dtype=torch.int32)
        shared = table[:, : self.prefix // page_size]
        shared[:] = shared[:: self.group].repeat_interleave(self.group, 0)
        owners = torch.repeat_interleave(queries)
        ends = (torch.tensor(self.lengths) - queries.cumsum(0))[owners] + torch.arange(len(owners)) + 1
        most = max(self.queries)
        sequences = owners.int() if most > 1 else None
        return Rows(ends.int(), sequences=sequences, page_table=table, max_length=self.limit, max_query_length=most)

    def __str__(self) -> str:
        lengths = f"{self.kind} to {max(self.lengths)}"
        if self.chunks:
            return f"{self.decoding}+{sum(self.queries[self.decoding :])} rows in {self.chunks}, {lengths}"
        return f"{self.decoding}x{self.queries[0]}, {lengths} of {short(self.limit)}"


class Draw:
    """`count` shapes for one operation. Choices are dealt, not drawn one by one, so that every seed covers them all."""

    def __init__(self, sizes: Sizes, operation: str, count: int, kinds: Sequence[str] = KINDS) -> None:
        self._sizes, self._random = sizes, random.Random(f"{sizes.seed} {operation}")
        self._count, self._kinds = len(kinds) if sizes.small else count, kinds

    def deal(self, *choices: Item) -> list[Item]:
        """One for each shape, with every choice about as often as any other."""
        dealt = list(islice(cycle(self._random.sample(choices, len(choices))), self._count))
        return self._random.sample(dealt, self._count)

    def decodes(
        self,
        most_tokens: int = _MOST_SEQUENCES * LONGEST,
        sequences: Bounds = (1, _MOST_SEQUENCES),
        draft_rows: Sequence[int] = (1, 1, 1, 1, 1, 2, 3, 4),
        longest: int = LONGEST,
    ) -> Iterator[Shape]:
        """Two in three are as in a graph that was captured for the longest context."""
        choices = (self._strata(), self.deal(*draft_rows), self.deal(True, True, False))
        for (kind, place), drafts, captured in zip(*choices, strict=True):
            count = _between(max(sequences[0], 2 if kind == "one long" else 1), sequences[1], place)
            lengths = self._lengths(kind, self._sizes.rows(count), most_tokens, longest)
            limit = self._sizes.tokens(LONGEST) if captured else 0
            yield Shape(kind, lengths, [drafts] * len(lengths), _round_limit(max(limit, *lengths)))

    def prefills(
        self, most_tokens: int, least_past: int = 0, sequences: Bounds = (1, 16), chunk_rows: Bounds = (512, 4096)
    ) -> Iterator[Shape]:
        """A chunk of each sequence, with `chunk_rows` in all. In two of three, up to 128 decode rows go first."""
        for (kind, place), mixed in zip(self._strata(), self.deal(True, True, False), strict=True):
            chunks = self._sizes.rows(_between(*sequences, place))
            decoding = self._sizes.rows(self._log_uniform(1, 128)) if mixed else 0
            pasts = [max(past, least_past) for past in self._lengths(kind, chunks + decoding, most_tokens)]
            decoding = max(len(pasts) - chunks, 0)
            chunks = len(pasts) - decoding
            shrink = max(ceil_div(sum(pasts[decoding:]), _MOST_CHUNK_TOKENS), 1)
            pasts[decoding:] = [max(past // shrink, least_past) for past in pasts[decoding:]]
            rows, weights = self._log_uniform(*chunk_rows), [self._random.uniform(1, 8) for _ in range(chunks)]
            counts = [max(round(rows * each / sum(weights)), 2) for each in weights]
            queries = [1] * decoding + [*map(self._sizes.rows, counts)]
            longest = self._sizes.tokens(LONGEST)
            lengths = [min(past + count, longest) for past, count in zip(pasts, queries, strict=True)]
            yield Shape(kind, lengths, queries, _round_limit(max(lengths)), chunks)

    def _strata(self) -> list[tuple[str, float]]:
        """Each kind of lengths, at a random place in each equal part of 0 to 1."""
        parts = self._count // len(self._kinds)
        return [(kind, (part + self._random.random()) / parts) for kind in self._kinds for part in range(parts)]

    def _log_uniform(self, least: int, most: int) -> int:
        return _between(least, most, self._random.random())

    def _lengths(self, kind: str, count: int, most_tokens: int, longest: int = LONGEST) -> list[int]:
        """Sequences that would pass `most_tokens` are left out."""
        if kind == "equal":
            lengths = [self._log_uniform(1024, min(most_tokens // count, longest))] * count
        else:
            most = longest if kind == "log-uniform" else min(_SHORT, longest)
            lengths = [self._log_uniform(_SHORTEST, most) for _ in range(count)]
        if kind == "one long":
            lengths[0] = self._log_uniform(64 << 10, LONGEST)
        while sum(lengths) > most_tokens:
            lengths.pop()
        self._random.shuffle(lengths)
        return [length // 256 + 4 for length in lengths] if self._sizes.small else lengths


def _between(least: int, most: int, place: float) -> int:
    """On a logarithmic scale, from 0 to 1."""
    return round(least * (most / least) ** place)


def _round_limit(length: int) -> int:
    return ceil_div(length, _LIMIT_STEP) * _LIMIT_STEP
