"""`cumsum`."""

from torch import Tensor

from keysift.arguments import FLOATS, INTEGERS, expect_tensor, output
from keysift.buffer import Buffer
from keysift.runtime.operation import Checked, Operation
from keysift.runtime.program import Program
from keysift.scan.job import Scan
from keysift.scan.kernels import CUMSUM


def cumsum(x: Tensor, *, exclusive: bool = False, out: Tensor | None = None) -> Tensor:
    """Prefix sums along the last axis, in `x`'s dtype, with the same bits on every run.

    Args:
        x: float32, float16, bfloat16, int32 or int64. Half types add up in float32; integers wrap around.
        exclusive: leave each element out of its own sum.
        out: where to write. It may be `x`, but must not overlap it otherwise.
    """
    (sums,) = _CUMSUM(x, bool(exclusive), out)
    return sums if out is None else out


def _check(x: Buffer, exclusive: bool, out: Buffer | None) -> Checked[Scan]:
    expect_tensor("x", x, FLOATS + INTEGERS, None)
    if x.ndim == 0:
        raise ValueError("x has shape []; it must have at least one axis")
    out = output(out, (x.dtype,), x.shape, x.device)
    return Checked(Scan(x, exclusive, out), (out,), x.shape[-1])


def _prepare(program: Program, job: Scan) -> None:
    if job.x.numel():
        axes = job.x.ndim - 1
        out = job.out if job.out.can_flatten(axes) else program.scratch(job.out.shape, job.out.dtype)
        program.run(CUMSUM, Scan(program.flat(job.x, axes), job.exclusive, out.flatten(axes)))
        if out is not job.out:
            program.call(Tensor.copy_, job.out, out)


_CUMSUM = Operation("cumsum", _check, _prepare, results=1, writes="out")
