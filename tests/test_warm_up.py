"""`warm_up` launches nothing, and leaves nothing to build."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import triton

import keysift
from absent_gpu import GPUS, absent_gpu
from core.calls import CALLS
from keysift.runtime import driver
from keysift.runtime.nvrtc import CudaBuild
from keysift.runtime.program import Program
from keysift.runtime.triton_build import TritonBuild
from poison import assert_same_bits
from scenes import BF16, FP8


class Uncompiled(triton.JITFunction):
    __hash__ = object.__hash__  # Triton's own would read the kernels that this one calls


@functools.cache
def compilable(kernel):
    """Where there is no GPU, Triton's kernels are defined for its interpreter."""
    return kernel if isinstance(kernel, triton.JITFunction) else Uncompiled(kernel.fn, **kernel.kwargs)


def launch_compiled(program, kernel, *arguments, _launch=Program.launch_triton, **options):
    _launch(program, compilable(kernel), *arguments, **options)


@contextlib.contextmanager
def counting_builds(barred=(), unbuildable=None):
    """Yields the builds, on an H100 that is not there. Nothing is really compiled."""
    builds = []

    def build(self):
        builds.append(self)
        assert self.name != unbuildable
        return driver.Binary(b"")

    with (
        mock.patch.object(CudaBuild, "compile", build),
        mock.patch.object(TritonBuild, "compile", build),
        mock.patch.object(Program, "launch_triton", launch_compiled),
        absent_gpu(GPUS[90], barred),
    ):
        yield builds


def store(heads, dim, dtype, groups=0, page_size=64):
    scale = torch.zeros(4, page_size, heads, groups) if groups else None
    return keysift.Store(torch.zeros(4, page_size, heads, dim, dtype=dtype), scale)


def decode_step(batch, length):
    """Every operation that a decode step may call, with the rows that `PagedCache` would give."""
    ints = torch.zeros(batch, dtype=torch.int32)
    table = torch.empty(batch, (length // 1024 + 1) * 16, dtype=torch.int32)
    rows = keysift.Rows(ints, sequences=ints, page_table=table, max_length=length, max_query_length=1)
    keys, pooled, q = store(1, 128, FP8, 1), store(1, 128, FP8, 1, 1), torch.empty(batch, 64, 128, dtype=FP8)
    keysift.append(keys, torch.empty(batch, 1, 128), rows)
    keysift.pool_keys(keys, rows, out=pooled)
    keysift.topk(keysift.index_scores(q, keys, rows)[:, 0], 2048)
    keysift.hisa_select(q, keys, rows, 2048, pooled=pooled)
    keysift.qsa_select(torch.empty(batch, 4, 128, dtype=BF16), store(1, 128, BF16, page_size=16), rows)
    latents = keysift.KVCache(store(1, 512, FP8, 4), rope=store(1, 64, BF16))
    keysift.sparse_attention(
        torch.empty(batch, 128, 576, dtype=BF16), latents, rows, keysift.select(q, keys, rows, 2048)
    )
    keysift.paged_attention(torch.empty(batch, 128, 576, dtype=BF16), latents, rows)
    keysift.paged_attention(torch.empty(batch, 8, 128, dtype=BF16), keysift.KVCache(*[store(2, 128, BF16)] * 2), rows)


@pytest.mark.parametrize("barred", [[], ["cuda"]], ids=["tuned", "portable"])
def test_no_length_builds_anything_afterwards(barred):
    with counting_builds(barred) as builds:
        with keysift.warm_up():
            for batch in (4, 150):
                decode_step(batch, 100)
            assert not builds
        assert len(set(builds)) == len(builds) > 10
        builds.clear()
        for length in sorted({int(1.09**power) for power in range(150)} | {1 << power for power in range(19)}):
            decode_step(4, length)
            decode_step(150, length)
        assert not builds


def test_the_kernel_that_replaces_a_failed_one_is_built_too():
    with counting_builds(unbuildable="topk_cluster") as builds:
        with pytest.warns(UserWarning, match="topk_cluster"), keysift.warm_up():
            keysift.topk(torch.empty(4, 100), 9)
        builds.clear()
        with keysift.explain() as calls:
            keysift.topk(torch.empty(4, 100_000), 9)
    assert (calls[0].backend, builds) == ("triton", [])


def test_arguments_are_checked():
    with pytest.raises(ValueError, match="k is 0"), keysift.warm_up():
        keysift.topk(torch.ones(1, 4), 0)
    assert keysift.topk(torch.arange(4.0)[None], 1).tolist() == [[3]]


@pytest.mark.large
@pytest.mark.parametrize("name", CALLS)
def test_results_have_their_shapes_and_later_calls_are_right(device, name):
    run, _ = CALLS[name](device, "mixed")
    expected = [x.clone() for x in run()]
    with keysift.warm_up():
        assert [(x.shape, x.dtype, x.device) for x in run()] == [(x.shape, x.dtype, x.device) for x in expected]
    assert_same_bits(run(), expected)


@pytest.mark.large
def test_no_argument_is_written(device):
    cache, out, x = (
        torch.full((4, 1, 8), 7.0, device=device),
        torch.full((8,), 7.0, device=device),
        torch.ones(1, 1, 8, device=device),
    )
    with keysift.warm_up():
        keysift.append(cache, x, keysift.Rows(torch.tensor([2], device=device)))
        assert keysift.cumsum(x[0, 0], out=out) is out
    assert (cache == 7).all()
    assert (out == 7).all()
