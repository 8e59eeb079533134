"""`torch.compile` and `opcheck`."""

import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keysift
from core.calls import CALLS
from core.cases import ATTENDERS, INDEXERS
from poison import assert_same_bits, bits
from scenes import BF16, FP8, Scene, decode, normal

pytestmark = [pytest.mark.large, pytest.mark.unpoisoned]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "keysift":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CALLS)
def test_every_operation_compiles_to_one_graph(device, name):
    run, _ = CALLS[name](device, "mixed")
    actual = [x.clone() for x in torch.compile(run, fullgraph=True, backend="aot_eager")()]
    assert_same_bits(actual, run())


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name):
    run, _ = CALLS[name](device, "mixed")
    with Recorder() as recorder:
        run()
    operator, (first, *rest) = recorder.calls[0]
    # opcheck cannot compare fp8 tensors. Queries may have any float type, and stores may come as bytes.
    first = first.bfloat16() if first.dtype == FP8 else first
    torch.library.opcheck(operator, (first, *[bits(x) if getattr(x, "dtype", None) == FP8 else x for x in rest]))


def decode_layer(device):
    """A step that writes byte-packed pages and then reads them, its queries, and the tensors that it writes."""
    torch.manual_seed(0)
    scene = Scene(device, decode(256, 96, 9), 64)
    index_q, index_store, _, options = INDEXERS["v32"].inputs(scene, exact=False)
    q, kv, _, _ = ATTENDERS["mla-16-fp8"].inputs(scene)
    pooled = keysift.pool_keys(index_store, scene.rows, block_size=32)
    new = normal(3, 1, 704, dtype=BF16, device=device)

    def step(query_offsets, lengths):
        rows = keysift.Rows.causal(query_offsets, lengths, 3, page_table=scene.rows.page_table)
        keysift.append(kv.k, new[..., :512], rows)
        keysift.append(kv.rope, new[..., 512:576], rows)
        keysift.append(index_store, new[..., 576:], rows)
        keysift.pool_keys(index_store, rows, block_size=32, out=pooled)
        indices, scores = keysift.select(index_q, index_store, rows, 50, return_scores=True, **options)
        blocks = {"block_size": 32, "block_topk": 4, "pooled": pooled, "keep_last": 1}
        nearby = keysift.hisa_select(index_q, index_store, rows, 50, **blocks, **options)
        return indices, scores, nearby, keysift.sparse_attention(q, kv, rows, nearby)

    return step, [kv.k.data, kv.k.scale, kv.rope.data, index_store.data, index_store.scale, pooled.data, pooled.scale]


@pytest.mark.xdist_group("inductor")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_appends_to_byte_packed_pages_are_read_in_the_same_graph(device, compiler):
    if compiler == "inductor" and device.type == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    (plain, plain_memory), (step, memory) = decode_layer(device), decode_layer(device)
    compiled = torch.compile(
        step, fullgraph=True, backend=compiler, options={"compile_threads": 1} if compiler == "inductor" else None
    )
    query_offsets = torch.arange(4, dtype=torch.int32, device=device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in torch.tensor([[255, 95, 8], [256, 96, 9]], dtype=torch.int32, device=device):
            assert_same_bits(compiled(query_offsets, lengths.clone()), plain(query_offsets, lengths.clone()))
            assert_same_bits(memory, plain_memory)


def test_the_number_of_rows_may_be_dynamic(device):
    scene = Scene(device, decode(300), 64)
    _, index_store, _, _ = INDEXERS["glm-bf16"].inputs(scene)
    _, kv, _, _ = ATTENDERS["qwen"].inputs(scene)

    def layer(index_q, q, ends, sequences):
        rows = keysift.Rows(ends, sequences=sequences, page_table=scene.rows.page_table)
        return keysift.sparse_attention(q, kv, rows, keysift.select(index_q, index_store, rows, 50))

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (5, 9):
            ends = torch.arange(300 - count, 300, dtype=torch.int32, device=device)
            queries = [normal(count, *shape, dtype=BF16, device=device) for shape in ((32, 128), (24, 256))]
            arguments = (*queries, ends, torch.zeros_like(ends))
            for argument in arguments:
                torch._dynamo.mark_dynamic(argument, 0)
            assert_same_bits(compiled(*arguments), layer(*arguments))


def test_cumsum_in_place_compiles(device):
    x = torch.arange(9, device=device)
    torch.compile(lambda x: keysift.cumsum(x, out=x), fullgraph=True, backend="aot_eager")(x)
    assert x.tolist() == [0, 1, 3, 6, 10, 15, 21, 28, 36]
