"""The probe's inputs. Every value is an integer over a power of two, so that no device rounds it differently."""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from keysift import KVCache, Rows, Store
from keysift.cli.generator import drifting_selection, mix

HEADS, KV_HEADS, DIM, GROUPS, PAGE = 24, 2, 256, 4, 4
WIDTH, RECENT = 2051, 512
_PIECE = 1 << 20


class Case(NamedTuple):
    q: Tensor
    gate: Tensor
    kv: KVCache
    rows: Rows
    indices: Tensor
    digest: str


def digest(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of contiguous tensors' bytes."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.cpu().numpy().data)
    return total.hexdigest()


def _integers(shape: tuple[int, ...], stream: int, device: torch.device) -> Tensor:
    """Int32, from 0 to 2^31 - 1."""
    out = torch.empty(math.prod(shape), dtype=torch.int32, device=device)
    for first in range(0, len(out), _PIECE):
        piece = out[first : first + _PIECE]
        piece.copy_(mix(torch.arange(first, first + len(piece), device=device), stream))
    return out.view(shape)


def _codes(pages: int, stream: int, device: torch.device) -> Tensor:
    words = _integers((pages, KV_HEADS, PAGE, DIM // 4), stream, device)
    words ^= words << 1  # so that the top byte has a sign too
    return words.view(torch.int8).clamp_(min=-127)


def make_case(queries: int, context: int, masked_pages: bool, device: torch.device) -> Case:
    pages = -(-context // PAGE)
    q, gate = ((_integers((queries, HEADS, DIM), stream, device) % 4097 - 2048) / 1024 for stream in (3, 4))
    codes = [_codes(pages, stream, device) for stream in (5, 6)]
    scales = [((_integers((pages, KV_HEADS, PAGE, GROUPS), n, device) % 512 + 256) / 32768).half() for n in (7, 8)]
    table = _integers((1, pages), 9, device).argsort(stable=True).int()
    if masked_pages:
        table[:, 2::3] = -1  # the recent tokens span over a hundred pages, so no query loses them all
    ends = torch.arange(context - queries, context, dtype=torch.int32, device=device) + 1
    indices = drifting_selection(ends, RECENT, WIDTH - RECENT)[:, None]
    k, v = (Store(data.transpose(1, 2), scale.transpose(1, 2)) for data, scale in zip(codes, scales, strict=True))
    rows = Rows(ends, sequences=torch.zeros_like(ends), page_table=table)
    return Case(q, gate, KVCache(k, v), rows, indices, digest([q, gate, *codes, *scales, table, ends, indices]))
