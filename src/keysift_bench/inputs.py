"""Random inputs in the layouts that engines use. They are made on the default device."""

from typing import NamedTuple

import torch
from torch import Tensor

from keysift import KVCache, Rows, Store

FP8 = torch.float8_e4m3fn
PAGE = 64
INDEX_DIM = 128
INDEX_TOKEN_BYTES = INDEX_DIM + 4  # with its scale
LATENT_DIM, ROPE_DIM, MLA_TOKEN_BYTES = 512, 64, 656
_PIECE = 1 << 28


class Batch(NamedTuple):
    """The last `rows` queries of each of `sequences` sequences. Only a prefill is packed."""

    sequences: int
    rows: int
    context: int
    paged: bool

    def make_rows(self, page_size: int = PAGE) -> Rows:
        ends = (torch.arange(self.rows, dtype=torch.int32) + (self.context - self.rows + 1)).repeat(self.sequences)
        if not self.paged:
            return Rows(ends)
        owners = torch.arange(self.sequences, dtype=torch.int32).repeat_interleave(self.rows) if self.rows > 1 else None
        return Rows(ends, sequences=owners, page_table=page_table(self.sequences, self.context // page_size))


def prefill(rows: int, context: int) -> Batch:
    return Batch(1, rows, context, paged=False)


def decode(sequences: int, context: int, rows: int = 1) -> Batch:
    return Batch(sequences, rows, context, paged=True)


class Indexer(NamedTuple):
    """The arguments of a scoring call. `cache` is the bytes that paged fp8 `keys` are views of."""

    q: Tensor
    keys: Store
    rows: Rows
    weights: Tensor | None = None
    relu: bool = True
    cache: Tensor | None = None


def fill(tensor: Tensor) -> Tensor:
    """Fills with normal values, in pieces so that a large 8-bit cache needs no wider copy."""
    if tensor.itemsize > 1:
        return tensor.normal_()
    for piece in tensor.split(max(_PIECE // tensor[0].numel(), 1)):
        values = torch.randn(piece.shape, dtype=torch.bfloat16)
        piece.copy_(values.mul_(40).clamp_(-127, 127) if tensor.dtype == torch.int8 else values)
    return tensor


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return fill(torch.empty(shape, dtype=dtype))


def page_table(sequences: int, pages: int) -> Tensor:
    return torch.randperm(sequences * pages, dtype=torch.int32).view(sequences, pages)


def random_selection(rows: int, context: int, k: int) -> Tensor:
    return torch.rand(rows, context).topk(k, sorted=False).indices.sort().values.int()


def fp8_indexer(batch: Batch, heads: int, rows: Rows | None = None) -> Indexer:
    """DeepSeek's and GLM's indexer. Paged keys lie as DeepGEMM reads them: a page's codes, and then its scales."""
    rows = rows or batch.make_rows()
    cache = None
    if batch.paged:
        cache = torch.empty(batch.sequences * batch.context // PAGE, PAGE * INDEX_TOKEN_BYTES, dtype=torch.uint8)
        data = cache[:, : PAGE * INDEX_DIM].view(FP8).unflatten(1, (PAGE, 1, INDEX_DIM))
        scale = cache[:, PAGE * INDEX_DIM :].view(torch.float32).unflatten(1, (PAGE, 1, 1))
        cache = cache.view(-1, PAGE, 1, INDEX_TOKEN_BYTES)
    else:
        data, scale = torch.empty(batch.context, 1, INDEX_DIM, dtype=FP8), torch.empty(batch.context, 1, 1)
    count = len(rows.ends)
    keys = Store(fill(data), scale.uniform_(0.5, 1.5))
    return Indexer(normal(count, heads, INDEX_DIM, dtype=FP8), keys, rows, torch.randn(count, heads), cache=cache)


def make_rising(x: Indexer, context: int) -> None:
    """Makes scores rise toward recent tokens in 128 steps, with a plateau of equal keys on a quarter of each."""
    assert x.weights is not None
    assert x.keys.scale is not None
    positions = torch.arange(context)
    if (table := x.rows.page_table) is not None:
        positions = (table.flatten().argsort() % table.shape[1] * PAGE)[:, None] + torch.arange(PAGE)
    x.weights.abs_()
    x.keys.scale.copy_((0.5 + (positions * 128 // context) / 128)[..., None, None])
    codes = x.keys.data.view(torch.uint8)
    codes[positions * 512 // context % 4 == 0] = normal(1, INDEX_DIM, dtype=FP8).view(torch.uint8)


def qsa_indexer(batch: Batch, block_size: int, rows: Rows | None = None) -> Indexer:
    """Qwen's indexer, with a bf16 key for each block."""
    rows = rows or batch.make_rows()
    keys = normal(batch.sequences * batch.context // block_size, 1, INDEX_DIM)
    keys = keys.unflatten(0, (-1, PAGE // block_size)) if batch.paged else keys
    return Indexer(normal(len(rows.ends), 4, INDEX_DIM), Store(keys), rows)


def latents(batch: Batch) -> tuple[KVCache, Tensor]:
    """An MLA cache and the tensor that it views: packed bf16, or pages of the 656-byte fp8 token."""
    if not batch.paged:
        cache = normal(batch.context, 1, LATENT_DIM + ROPE_DIM)
        return KVCache(cache[..., :LATENT_DIM], rope=cache[..., LATENT_DIM:]), cache
    cache = torch.empty(batch.sequences * batch.context // PAGE, PAGE, 1, MLA_TOKEN_BYTES, dtype=torch.uint8)
    data, scale, rope = cache.split([LATENT_DIM, 16, 2 * ROPE_DIM], -1)
    keys = Store(fill(data.view(FP8)), scale.view(torch.float32).uniform_(0.5, 1.5))
    return KVCache(keys, rope=fill(rope.view(torch.bfloat16))), cache


def qwen_cache(tokens: int, page_size: int, kind: str) -> KVCache:
    """2 KV heads of 256. Pages of 4 tokens are head-major. `fp8` has one scale, and `fp8/token` one for each vector."""
    dtype = {"bf16": torch.bfloat16, "fp8": FP8, "fp8/token": FP8, "int8": torch.int8}[kind]

    def pages(last: int, dtype: torch.dtype) -> Tensor:
        if page_size == 4:
            return torch.empty(tokens // page_size, 2, page_size, last, dtype=dtype).transpose(1, 2)
        return torch.empty(tokens // page_size, page_size, 2, last, dtype=dtype)

    def store() -> Store:
        data = fill(pages(256, dtype))
        if kind == "int8":
            return Store(data, pages(4, torch.float16).uniform_(0.5 / 40, 1.5 / 40))
        if kind == "fp8/token":
            return Store(data, pages(1, torch.float32).uniform_(0.5, 1.5))
        return Store(data, torch.ones(()).expand(*data.shape[:-1], 1) if kind == "fp8" else None)

    return KVCache(store(), store())
