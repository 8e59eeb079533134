"""GPUs other than Hopper: which kernels they get, and how those are built and launched."""

import ctypes
import types
from unittest import mock

import pytest
import torch

import emulator
import keysift
import oracles
from absent_gpu import GPUS
from core.calls import CALLS
from core.cases import ATTENDERS, INDEXERS, Attender, choose
from core.test_index_scores import assert_exact
from keysift.runtime import backend, driver, hip
from keysift.runtime.nvrtc import CudaBuild
from keysift.scan.tuned import ClearConfig
from scenes import Scene, causal, decode
from tuned import running

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
needs_emulator = pytest.mark.skipif(not emulator.AVAILABLE, reason="the emulator needs a C++ compiler")


@pytest.fixture
def present(monkeypatch):
    """Makes a GPU with these properties the one that torch reports."""

    def present(major=9, minor=0, amd=None):
        sizes = {"multi_processor_count": 132, "shared_memory_per_block_optin": 227 << 10}
        facts = types.SimpleNamespace(major=major, minor=minor, gcnArchName=f"{amd}:sramecc+", **sizes)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
        monkeypatch.setattr(torch.version, "hip", amd and "7.0")
        forget()

    def forget():
        backend.gpu.cache_clear()
        backend._lacks_kernels.cache_clear()

    yield present
    forget()


@pytest.mark.parametrize(
    ("gpu", "by_default", "if_asked"),
    [
        ({"major": 9}, set(), set()),
        ({"major": 8, "minor": 9}, set(), set()),
        ({"major": 12}, set(), set()),
        ({"amd": "gfx90a"}, {"cuda", "triton"}, {"cuda"}),
        ({"amd": "gfx906"}, {"cuda", "triton"}, {"cuda", "triton"}),
    ],
)
@pytest.mark.filterwarnings("ignore:keysift is using plain PyTorch")
def test_kernels_that_have_not_run_on_a_kind_of_gpu_must_be_asked_for(gpu, by_default, if_asked, present, monkeypatch):
    for value, expected in (("0", by_default), ("1", if_asked)):
        monkeypatch.setenv("KEYSIFT_EXPERIMENTAL", value)
        present(**gpu)
        assert set(backend.barred(CUDA, "q")) == expected


def test_a_gpu_acts_as_an_older_one(present, monkeypatch):
    monkeypatch.setenv("KEYSIFT_ACT_AS", "sm_89")
    present()
    assert backend.gpu(CUDA) == backend.Gpu(89, 132, 99 << 10, 1, is_acted=True)
    ptx = CudaBuild(ClearConfig(), backend.gpu(CUDA).target, ("words", "count"), 16).compile().cubin
    assert (b".target sm_89" in ptx, b"griddepcontrol" in ptx, ptx[-1]) == (True, False, 0)
    present(major=8)
    with pytest.raises(ValueError, match=r"KEYSIFT_ACT_AS is 'sm_89'; this GPU can act as sm_80$"):
        backend.gpu(CUDA)


@needs_emulator
@pytest.mark.parametrize(
    ("name", "kernel"), [("cumsum", "cumsum"), ("topk", "topk_long"), ("mass_select", "sketch_logits")]
)
def test_ada_runs_the_cuda_kernels_without_clusters(name, kernel):
    run, _ = CALLS[name](CPU, "mixed" if name == "cumsum" else "long")
    expected = run()
    with emulator.emulated(gpu=GPUS[89]), keysift.explain() as calls:
        actual = run()
    assert kernel in calls[0].kernels
    if name == "mass_select":  # the best scores, as two close tokens may swap
        actual, expected = (x[1].sort().values for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-3 if name == "cumsum" else 0)


@needs_emulator
def test_gqa_decode_takes_fewer_warps_where_shared_memory_is_small():
    case = ATTENDERS["qwen"]
    scene = Scene(CPU, decode(300, 70), case.page_size)
    (q, kv, keys, values), (indices, _) = case.inputs(scene), choose(scene, 1, 100)
    with emulator.emulated(gpu=GPUS[89]) as launches:
        actual = keysift.sparse_attention(q, kv, scene.rows, indices, return_lse=True)
    assert launches[0].config.warps == 4
    oracles.assert_attention_close(actual, oracles.attention(scene, q, keys, values, indices), q.dtype)


@needs_emulator
@pytest.mark.parametrize(
    ("capability", "name"), [(80, "v32"), (86, "glm"), (89, "v32"), (89, "glm-bf16"), (120, "qwen")]
)
def test_scoring_without_wgmma(capability, name):
    for spans in (decode(300, 70), [*causal((290, 5)), (1, 3, 140)]):
        with emulator.emulated(gpu=GPUS[capability]), running("scores", "index_scores"):
            assert_exact(Scene(CPU, spans, INDEXERS[name].page_size, absent=0.15, wild=True), INDEXERS[name])


@needs_emulator
@pytest.mark.parametrize(
    ("capability", "heads", "form", "block"),
    [(80, 70, "bf16", 64), (80, 64, "fp8/128", 64), (80, 20, "bf16", 32), (89, 20, "fp8/128", 16)],
)
def test_mla_without_wgmma(capability, heads, form, block):
    case = Attender(heads, 1, 512, torch.bfloat16, form, 16, "joined", rope=64)
    scene = Scene(CPU, [(0, 0, 700), (1, 3, 90), (0, 0, 0)], case.page_size, absent=0.15, wild=True)
    indices, named_tokens = choose(scene, 1, 300)
    q, kv, keys, values = case.inputs(scene, named_tokens)
    options = {"softcap": 9.0, "sink": torch.randn(heads)}
    with emulator.emulated(gpu=GPUS[capability]) as launches:
        actual = keysift.sparse_attention(q, kv, scene.rows, indices, return_lse=True, **options)
    assert (launches[0].config.source, launches[0].config.heads) == ("attention/mla/mla_ampere.cu", block)
    oracles.assert_attention_close(actual, oracles.attention(scene, q, keys, values, indices, **options), q.dtype)


@needs_emulator
@pytest.mark.parametrize(("capability", "heads", "form"), [(80, 70, "bf16"), (89, 20, "fp8/128")])
def test_dense_mla_without_wgmma_is_shared_out_by_length(capability, heads, form):
    case = Attender(heads, 1, 512, torch.bfloat16, form, 16, "joined", rope=64)
    spans = [(1, 3, 90), (0, 0, 1500), (0, 0, 0), (1000, 0, 9), (0, 650, 651), (1, 0, 130)]
    scene = Scene(CPU, spans, case.page_size, absent=0.15, wild=True)
    (q, kv, keys, values), sink = case.inputs(scene), torch.randn(heads)
    with emulator.emulated(gpu=GPUS[capability]), keysift.explain() as calls:
        actual = keysift.paged_attention(q, kv, scene.rows, return_lse=True, sink=sink)
    assert calls[0].kernels == ["mla_ampere", "merge_shares"]
    oracles.assert_attention_close(actual, oracles.attention(scene, q, keys, values, None, sink=sink), q.dtype)


@needs_emulator
def test_a_kernel_that_needs_hopper_says_so():
    case = ATTENDERS["llama"]
    scene = Scene(CPU, causal((40, 40)), case.page_size)
    with emulator.emulated(gpu=GPUS[80]), keysift.explain() as calls:
        keysift.paged_attention(*case.inputs(scene)[:2], scene.rows)
    assert "prefill needs compute capability 9.0, and the GPU has 8.0" in calls[0].reason


def test_hip_gets_the_launchs_shape_stream_and_parameters(monkeypatch):
    library = mock.Mock(**{f"hipModule{name}.return_value": 0 for name in ("LoadData", "GetFunction", "LaunchKernel")})
    monkeypatch.setattr(hip, "_library", lambda: library)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(driver, "_thread", types.SimpleNamespace())
    launcher = driver.launcher()
    driver.CONFIG.pack_into(launcher.room, 0, 9, 1, 1, 256, 1, 1, 512, 77, 0, 0)
    launcher.room[driver.CONFIG.size + 8] = 42
    assert launcher.launch(launcher.config, 5, launcher.parameters, 0) == (0,)
    *shape, parameters, extra = library.hipModuleLaunchKernel.call_args.args
    assert (shape, extra) == ([5, 9, 1, 1, 256, 1, 1, 512, 77], None)
    assert ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))[1][0] == 42

    library.hipModuleLoadData.return_value, library.hipGetErrorName.return_value = 209, b"hipErrorNoBinaryForGpu"
    with pytest.raises(driver.KernelError, match="hipErrorNoBinaryForGpu"):
        driver.load(driver.Binary(b"code"), "_rank", 64 << 10, False)
