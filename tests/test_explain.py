"""`explain`, `KEYSIFT_KERNELS=tuned`, and what happens where the hardware or one kernel is not as expected."""

import re
import warnings
from unittest import mock

import pytest
import torch
from cuda.bindings.driver import CUresult

import emulator
import keysift
import oracles
from absent_gpu import GPUS, absent_gpu, is_hopper
from core.calls import CALLS
from core.cases import ATTENDERS, INDEXERS, Attender
from keysift.runtime import driver, loader, operation
from keysift.runtime.nvrtc import CudaBuild
from scenes import BF16, F16, Scene, causal, decode

pytest_plugins = ["tuned"]


@pytest.fixture
def new_loader():
    """Leaves other tests no failure of this one."""
    loader.loader.cache_clear()
    yield
    loader.loader.cache_clear()


@pytest.mark.large
@pytest.mark.parametrize("name", CALLS)
def test_every_operation_gives_one_record_for_each_call(device, backend, name):
    run, _ = CALLS[name](device, "mixed")
    with keysift.explain() as outer, keysift.explain() as calls:
        run()
    run()
    assert calls == outer
    assert [call.name for call in calls] == [re.sub("mla|with_extra", "attention", name)] * (
        2 if name == "cumsum" else 1
    )
    has_tuned_kernel = name not in ("quantize", "sketch", "append", "pool_keys", "merge_attention")
    if backend == "auto" and not is_hopper(device):
        assert calls[0].kernels
        assert (calls[0].backend == "cuda" or not has_tuned_kernel) == (calls[0].reason is None)
        return
    tuned = backend == "auto" and has_tuned_kernel
    assert calls[0].backend == ("torch" if backend == "torch" else "cuda" if tuned else "triton")
    assert bool(calls[0].kernels) == (backend in ("auto", "portable"))
    assert (calls[0].reason is None) == (tuned or (backend != "torch" and not has_tuned_kernel))


def test_records_print_readably(tuned_device):
    scene = Scene(tuned_device, decode(300), 64)
    q, store, _, options = INDEXERS["v32"].inputs(scene)
    with keysift.explain() as calls:
        keysift.select(q, store, scene.rows, 50, **options)
    assert str(calls) == "[select: cuda (scores, topk_short)]"


def test_a_call_on_the_cpu_says_so():
    with keysift.explain() as calls:
        keysift.topk(torch.ones(1, 4), 1)
    assert str(calls[0]) == "topk: torch, because scores is on cpu"


@pytest.mark.unpoisoned
def test_compiled_calls_are_explained():
    compiled = torch.compile(lambda x: keysift.cumsum(x + 1), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        with keysift.explain() as calls:
            compiled(torch.ones(4))
        assert [call.name for call in calls] == ["cumsum"]


def attending(case, spans=((0, 0, 70),), change_q=lambda q: q, **keywords):
    def call(device):
        scene = Scene(device, list(spans), case.page_size)
        q, kv, _, _ = case.inputs(scene)
        options = {
            name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in keywords.items()
        }
        keysift.paged_attention(change_q(q), kv, scene.rows, **options)

    return call


def selecting(name):
    def call(device):
        scene = Scene(device, decode(70), INDEXERS[name].page_size)
        q, store, _, options = INDEXERS[name].inputs(scene)
        keysift.select(q, store, scene.rows, 5, **options)

    return call


DECLINED = {
    "kv holds 80 x float16": attending(ATTENDERS["mha-80"]),
    "kv.k holds 96 x float32 and kv.v 16 x float32": attending(ATTENDERS["96-to-16"]),
    "kv.k holds 32 x float16": attending(ATTENDERS["mla-1"]),
    "kv holds 128 x int8 with 1 float16 scale": attending(Attender(8, 1, 128, F16, "int8", 16), causal((9, 70))),
    "kv is bfloat16, and q is not": attending(ATTENDERS["smollm"], change_q=torch.Tensor.half),
    "vectors of q": attending(ATTENDERS["smollm"], change_q=lambda q: torch.nn.functional.pad(q, (1, 0))[..., 1:]),
    "mask is given": attending(ATTENDERS["smollm"], mask=torch.zeros(1)),
    "rows has 2 to a sequence": attending(Attender(4, 1, 128, BF16, "fp8", 16), causal((2, 70))),
    "scale is -1.0": attending(ATTENDERS["mla-8"], scale=-1.0),
    "q is bfloat16 and keys float8_e4m3fn": selecting("bf16-on-fp8"),
    "k is 9000": lambda device: keysift.topk(torch.zeros(1, 40_000, device=device), 9000),
}


@pytest.mark.parametrize("words", DECLINED)
def test_the_reason_names_the_argument_and_is_what_the_tuned_setting_raises(tuned_device, monkeypatch, words):
    with keysift.explain() as calls:
        DECLINED[words](tuned_device)
    assert words in calls[-1].reason
    assert calls[-1].backend != "cuda"
    monkeypatch.setenv("KEYSIFT_KERNELS", "tuned")
    with pytest.raises(RuntimeError) as raised:
        DECLINED[words](tuned_device)
    assert calls[-1].reason in str(raised.value)


@pytest.mark.parametrize("name", ["append", "index_scores", "hisa_select", "merge_topk"])
def test_the_tuned_setting_allows_steps_that_have_no_tuned_kernel_and_the_cpu(tuned_device, monkeypatch, name):
    run, _ = CALLS[name](tuned_device, "mixed")
    monkeypatch.setenv("KEYSIFT_KERNELS", "tuned")
    with keysift.explain() as calls:
        run()
    assert calls[0].reason is None
    assert keysift.cumsum(torch.ones(3)).tolist() == [1, 2, 3]


@pytest.mark.usefixtures("new_loader")
@pytest.mark.parametrize("stage", ["built", "launched"])
def test_one_kernel_that_fails_falls_back_alone_with_one_warning(tuned_device, monkeypatch, stage):
    # With starts and scores, `select` has no other build of its top-k to try.
    scene = Scene(tuned_device, [(0, 5, 300)], 64)
    q, store, keys, options = INDEXERS["v32"].inputs(scene)
    if stage == "built":
        text, build = CudaBuild.text, CudaBuild.compile
        monkeypatch.setattr(CudaBuild, "compile", lambda self: text(None) if self.name == "topk_short" else build(self))
    else:
        launcher, launches = driver.launcher(), iter(range(99))
        launch, out_of_resources = launcher.launch, (CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
        monkeypatch.setattr(
            launcher, "launch", lambda *call: out_of_resources if next(launches) == 1 else launch(*call)
        )
    with warnings.catch_warnings(record=True, action="always") as caught, keysift.explain() as calls:
        for _ in range(2):
            actual = keysift.select(q, store, scene.rows, 50, return_scores=True, **options)
            oracles.assert_equal(actual, oracles.select(scene, q, keys, 50, **options))
        keysift.topk(torch.zeros(1, 20_000, device=tuned_device), 50)
    assert len([each for each in caught if f"topk_short could not be {stage}" in str(each.message)]) == 1
    assert [call.kernels[0] for call in calls] == ["scores", "scores", "topk_cluster"]
    assert "topk_short" in calls[1].reason


def test_an_error_that_is_not_one_kernels_own_is_raised():
    with (
        mock.patch.object(CudaBuild, "compile", return_value=driver.Binary(b"")),
        absent_gpu(GPUS[90], ["triton"], lambda *call: CUresult.CUDA_ERROR_ILLEGAL_ADDRESS),
        pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"),
    ):
        keysift.cumsum(torch.ones(3))


@pytest.mark.skipif(not emulator.AVAILABLE or torch.cuda.is_available(), reason="runs on the emulator")
@pytest.mark.parametrize("largest", [3, 1])
def test_clusters_shrink_to_what_the_device_holds(largest):
    x, scores = torch.randint(9, (30_000,)), torch.randperm(70_000).float()[None]
    with emulator.emulated(132, largest_cluster=largest), keysift.explain() as calls:
        oracles.assert_equal(keysift.cumsum(x), x.cumsum(0))
        oracles.assert_equal(keysift.topk(scores, 9), scores.topk(9).indices.sort().values)
        attending(ATTENDERS["smollm"], decode(1100))(scores.device)
    assert {call.backend for call in calls} == {"cuda"}


@pytest.mark.gpu
@pytest.mark.usefixtures("new_loader")
def test_a_green_context_gets_clusters_that_it_can_hold(hopper_gpu):
    scores = torch.randperm(1 << 17, device=hopper_gpu).float()[None]
    expected = scores.topk(9).indices.sort().values
    oracles.assert_equal(keysift.topk(scores, 9), expected)
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
    with torch.cuda.stream(context.Stream()), keysift.explain() as calls:
        oracles.assert_equal(keysift.topk(scores, 9), expected)
    assert calls[0].backend == "cuda"
    operation.CALLS.clear()
