"""The shape of pooled keys, and the steps that fill them."""

from keysift.arguments import expect_int, expect_tensor
from keysift.buffer import Buffer
from keysift.formats import DATA_DTYPES
from keysift.quant.job import Pooling
from keysift.quant.kernels import POOL
from keysift.runtime.program import Program
from keysift.store import Tokens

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


def expect_pooled(name: str, pooled: Tokens, keys: Tokens, block_size: int) -> None:
    """Checks an argument that holds the pooled keys of `keys`."""
    expect_tensor(name, pooled.data, DATA_DTYPES, pooled_shape(keys, block_size), keys.data.device)


def shares_scale(keys: Tokens) -> bool:
    """Whether pooled keys take the fixed scale of `keys`."""
    return keys.scale is not None and keys.has_fixed_scale and keys.scale.numel() > 0


def new_pooled(keys: Tokens, block_size: int) -> Tokens:
    """Room for pooled keys, in the format of `keys`."""
    shape = pooled_shape(keys, block_size)
    data = Buffer.new(shape, keys.data.dtype, keys.data.device)
    if keys.scale is None:
        return Tokens(data)
    scale_shape = (*shape[:-1], keys.format.groups)
    if shares_scale(keys):
        return Tokens(data, keys.scale.as_strided(scale_shape, (*[0] * (len(shape) - 2), *keys.scale.strides[-2:])))
    return Tokens(data, Buffer.new(scale_shape, keys.scale.dtype, data.device))


def pool(program: Program, job: Pooling) -> None:
    if job.rows.size and job.out.data.numel() and program.length.exceeds(job.block_size - 1):
        program.run(POOL, job._replace(rows=job.rows.map(program.dense)))
