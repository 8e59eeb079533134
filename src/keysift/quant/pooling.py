"""The shape of pooled keys, and the task that fills them."""

import torch

from keysift.arguments import expect_int, expect_tensor
from keysift.device.backend import dispatch
from keysift.rows import BoundRows
from keysift.store import DATA_DTYPES, Store, Tokens, tokens_of

MAX_BLOCK_SIZE = 4096


def pooled_shape(keys: Tokens, block_size: int) -> tuple[int, ...]:
    expect_int("block_size", block_size, 1, MAX_BLOCK_SIZE)
    if not keys.paged:
        return keys.data.shape[0] // block_size, keys.heads, keys.dim
    if keys.page_size % block_size and block_size % keys.page_size:
        raise ValueError(
            f"block_size is {block_size}; it must divide the page size, {keys.page_size}, or be a multiple"
        )
    return keys.data.shape[0], max(keys.page_size // block_size, 1), keys.heads, keys.dim


def pooled_tokens(name: str, pooled: Store | torch.Tensor, keys: Tokens, block_size: int) -> Tokens:
    """Checks an argument that holds the pooled keys of `keys`."""
    tokens = tokens_of(name, pooled, keys.data.device)
    expect_tensor(name, tokens.data, DATA_DTYPES, pooled_shape(keys, block_size))
    return tokens


def new_pooled(keys: Tokens, block_size: int, *, zeroed: bool) -> Tokens:
    """Room for pooled keys, in the format of `keys`."""
    shape = pooled_shape(keys, block_size)
    allocate = torch.zeros if zeroed else torch.empty
    data = allocate(shape, dtype=keys.data.dtype, device=keys.data.device)
    if keys.scale is None:
        return Tokens(data)
    scale_shape = (*shape[:-1], keys.groups)
    if keys.has_fixed_scale and keys.scale.numel():
        return Tokens(data, keys.scale[(0,) * (len(shape) - 2)].expand(scale_shape))
    return Tokens(data, allocate(scale_shape, dtype=keys.scale.dtype, device=data.device))


def pool(keys: Tokens, rows: BoundRows, block_size: int, update: bool, pow2_scale: bool, out: Tokens) -> None:
    if rows.size and out.data.numel() and rows.limit >= block_size:
        dispatch("quant", "pool", rows.ends.device, keys, rows.contiguous(), block_size, update, pow2_scale, out)
