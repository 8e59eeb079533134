import json
import math
import os
import sys
import textwrap
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from commands import printed, refusal, run

from absent_gpu import GPUS, absent_gpu
from keysift.cli.timing import CpuTimer, Trial
from keysift.runtime.driver import Binary
from keysift.runtime.nvrtc import CudaBuild
from keysift.runtime.triton_build import TritonBuild
from keysift_bench import checks, sglang
from keysift_bench.measure import measure
from keysift_bench.prebuild import prebuild
from keysift_bench.shapes import KINDS, LONGEST, Draw, Shape
from keysift_bench.suites import SUITES, shaped, workloads
from keysift_bench.workload import Case, Ours, Peer, Sizes, Work, Workload

CPU = torch.device("cpu")
DEVICE_RECORD = {"device": "GPU", "keysift": "0", "torch": "0", "ceilings": {}}


def corrupted(result):
    """Wrong in one value of the last row."""
    if isinstance(result, tuple):
        return (corrupted(result[0]), *result[1:])
    wrong = result.clone()
    where = (-1, *[0] * (wrong.ndim - 1))
    wrong[where] = 1e4 if wrong.is_floating_point() else -1
    return wrong


@pytest.mark.parametrize("suite", SUITES)
def test_small_workloads_pass_their_checks(suite):
    for workload in {workload.name: workload for _, workload in workloads([suite], [], True)}.values():
        case = workload.build()
        for ours in (case.ours, *case.variants):
            result = ours.call()
            ours.check(result)
            if result is not None:
                with pytest.raises(ValueError, match="wrong result"):
                    ours.check(corrupted(result))


@pytest.mark.parametrize(
    ("suite", "name"), [("scores", "prefill"), ("select", "prefill"), ("hisa", "x4K"), ("qsa", "")]
)
def test_checks_notice_another_rows_answer(suite, name):
    ours = workloads([suite], [name], True)[0][1].build().ours
    result = ours.call()
    result[-1] = result[-2]
    with pytest.raises(ValueError, match="wrong result in row 2"):
        ours.check(result)


def test_real_workloads_have_distinct_names():
    names = [(suite, workload.name) for suite, workload in workloads(list(SUITES), [], False)]
    assert len(set(names)) == len(names)


class ClaimedTime(CpuTimer):
    def trial(self, call):
        return Trial(call(), 1, 0)


def test_the_ratio_is_to_the_fastest_peer_that_ran():
    peers = [Peer("slow", lambda: lambda: 90), Peer("fast", lambda: lambda: 30), Peer("broken", lambda: 1 / 0)]
    peers.append(Peer("absent", lambda: __import__("no_such_peer")))
    variant = Ours(lambda: 1, lambda _: None, "variant")
    case = Case(Ours(lambda: 20, lambda _: None), peers, Work(read_bytes=100, fp8_flops=300), [variant])
    record = measure(case, ClaimedTime(), CPU, {"read_bytes": 10, "fp8_flops": 60}, timed=True)
    assert (record["ratio"], record["floor_share"]) == (1.5, 0.5)
    assert "ZeroDivisionError" in record["calls"][-2]["error"]
    assert "no_such_peer" in record["calls"][-1]["missing"]


def test_a_wrong_result_is_not_timed():
    case = Case(Ours(lambda: 20, lambda _: int("wrong")), [Peer("peer", lambda: lambda: 30)])
    record = measure(case, ClaimedTime(), CPU, {}, timed=True)
    assert "ratio" not in record
    assert "us" not in record["calls"][0]


@pytest.mark.filterwarnings("ignore")
def test_a_fallback_is_not_timed_in_the_place_of_a_tuned_kernel(monkeypatch):
    monkeypatch.setattr(CudaBuild, "compile", mock.Mock(side_effect=OSError("no compiler")))
    with absent_gpu(GPUS[90], ["triton"]):
        for _, workload in workloads(["scan"], [], True)[:1] * 2:
            (ours, _) = measure(workload.build(), CpuTimer(), CPU, {}, timed=True)["calls"]
            assert "no compiler" in ours["error"]
            assert "us" not in ours


def test_a_crash_costs_one_peer_or_one_workload(tmp_path, monkeypatch):
    """The stand-in for FlashInfer ends the worker: in its first call at k = 64, and while it is timed on one shape."""
    peer = """
        import os
        calls = []
        def top_k_ragged_transform(scores, offsets, lengths, k, **mode):
            print("noise", flush=True)
            calls.append(scores.shape)
            if not mode and (k == 64 or (len(scores) == 1 and calls.count(scores.shape) > 2)):
                os._exit(7)
            return scores.topk(k).indices.int()
    """
    (tmp_path / "flashinfer.py").write_text(textwrap.dedent(peer))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    saved = tmp_path / "results.jsonl"
    names = ("f32 k=64 3x256", "k=16 1x", "k=16 3x256")
    finished = run("bench", "topk", "--small", *(f"--match={name}" for name in names), "-o", saved, "--json")
    assert (finished.status, finished.out) == (1, saved.read_text())
    assert "1 of the workloads failed" in finished.err
    without_peer, crashed, measured = (
        record for record in map(json.loads, finished.out.splitlines()) if "workload" in record
    )
    assert "status 7" in without_peer["calls"][1]["error"]
    assert "us" in without_peer["calls"][2]
    assert "status 7" in crashed["error"]
    assert "us" in measured["calls"][1]
    assert measured["ratio"] > 0


def test_a_peer_with_another_result_is_marked_and_timed():
    peers = [Peer(str(us), lambda us=us: lambda: us, lambda ours, theirs: ours == theirs) for us in (20, 10)]
    record = measure(Case(Ours(lambda: 20, lambda _: None), peers), ClaimedTime(), CPU, {}, timed=True)
    assert [call.get("disagrees") for call in record["calls"]] == [None, None, True]
    assert record["ratio"] == 0.5


def test_comparisons_with_peers_notice_one_wrong_row():
    picks = torch.tensor([[[0, 2, 5]], [[1, 3, -1]]], dtype=torch.int32)
    assert checks.same_selection(picks, list(picks[:, 0].flip(1).split(1)))
    for wrong in ([1, 4, -1], [1, 3, 4], [1, -1, -1]):
        assert not checks.same_selection(picks, torch.tensor([[0, 2, 5], wrong], dtype=torch.int32))
    out = torch.randn(3, 8, 16)
    assert checks.same_attention(out, (torch.nn.functional.pad(out, (0, 0, 0, 56))[:, None], None))
    assert not checks.same_attention(out, corrupted(out))
    assert not checks.same_attention(out, out * math.nan)


def test_prebuilding_compiles_what_the_rows_need_and_no_more(monkeypatch):
    compiled = mock.Mock(return_value=Binary(b""))
    for kind in (CudaBuild, TritonBuild):
        monkeypatch.setattr(kind, "compile", lambda build: compiled(build))
    chosen = [workload for _, workload in workloads(["sweep"], ["select", "topk", "sparse MLA"], True)]
    with absent_gpu(GPUS[90]):
        prebuild([Workload("broken", lambda: 1 / 0), *chosen], CPU)
        beforehand = [call.args for call in compiled.call_args_list]
        compiled.reset_mock()
        for workload in chosen:
            workload.build().ours.call()
    assert len(beforehand) == compiled.call_count > 5
    assert set(beforehand) == {call.args for call in compiled.call_args_list}


@pytest.mark.parametrize("seed", range(40))
def test_every_seed_covers_the_shapes_within_their_bounds(seed):
    draw = Draw(Sizes(seed=seed), "any", 16)
    decodes, prefills = list(draw.decodes(1 << 21)), list(draw.prefills(1 << 20, least_past=2048))
    assert {shape.kind for shape in decodes} == {shape.kind for shape in prefills} == set(KINDS)
    assert {shape.queries[0] for shape in decodes} == {1, 2, 3, 4}
    assert min(shape.decoding for shape in decodes) <= 4 < 64 <= max(shape.decoding for shape in decodes) <= 256
    assert all(sum(shape.lengths) <= 1 << 21 for shape in decodes)
    assert {bool(shape.decoding) for shape in prefills} == {False, True}
    for shape in decodes + prefills:
        least = 2048 if shape.chunks else 90
        assert max(shape.lengths) <= shape.limit <= LONGEST
        assert all(length - least >= count > 0 for length, count in zip(shape.lengths, shape.queries, strict=True))


def test_a_group_shares_only_the_pages_of_its_prefix():
    table = Shape("equal", [64] * 4, [1] * 4, 64, prefix=40, group=2).make_rows(16).page_table
    assert table[0, :2].equal(table[1, :2])
    assert table[2, :2].equal(table[3, :2])
    assert len(table.unique()) == 16 - 4


def test_a_seed_fixes_the_sweep():
    first, again, other = ([w.name.split(",", 1)[1] for _, w in workloads(["sweep"], [], False, n)] for n in (1, 1, 2))
    assert first == again
    assert not set(first) & set(other)


# Stand-ins for the peers, on the CPU. Each asserts what its original demands of its arguments.


def expect(dtype, *tensors):
    assert all(x.dtype == dtype and x.is_contiguous() for x in tensors)


def best(scores, lengths, k, starts=None, table=None):
    expect(torch.int32, lengths)
    assert lengths.shape == scores.shape[:1]
    out = torch.full((len(scores), k), -1, dtype=torch.int32)
    for row, length in enumerate(lengths.tolist()):
        picks = scores[row, 0 if starts is None else starts[row] :][:length].topk(min(k, length)).indices
        out[row, : len(picks)] = picks if table is None else table[row, picks // 64] * 64 + picks % 64
    return out


def logits(q, keys, scales, weights):
    return (weights[..., None] * (q.float() @ keys.float().T).relu()).sum(-2) * scales


def fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits):
    expect(torch.float8_e4m3fn, q, kv[0])
    expect(torch.float32, kv[1], weights)
    expect(torch.int32, ks, ke)
    return torch.nn.functional.pad(logits(q, *kv, weights), (0, 256))[:, : len(kv[0])]


def fp8_paged_mqa_logits(q, cache, weights, lengths, table, plan, context, clean_logits):
    expect(torch.int32, lengths, table)
    assert lengths.shape == q.shape[:2] == plan.shape
    assert q.shape[1] in (1, 2)
    rows = []
    for queries, own_weights, pages in zip(q, weights.view(q.shape[:3]), table, strict=True):
        codes, scales = (x.contiguous() for x in cache.flatten(1)[pages].split([64 * 128, 64 * 4], 1))
        keys = codes.view(torch.float8_e4m3fn).view(context, 128)
        rows.append(logits(queries, keys, scales.view(torch.float32).flatten(), own_weights))
    return torch.cat(rows)


def attend(q, keys, values):
    """One row, with keys of [tokens, KV heads, dim]."""
    grouped = q.float().unflatten(0, (keys.shape[1], -1))
    weights = (torch.einsum("ghd,tgd->ght", grouped, keys.float()) / q.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("ght,tgd->ghd", weights, values.float()).flatten(0, 1).to(q.dtype)


def sparse_mla(q, latents, slots):
    expect(torch.int32, slots)
    assert latents.shape[1:] == (1, 576)
    chosen = [latents[row[row >= 0]] for row in slots[:, 0]]
    return torch.stack([attend(query, x, x[..., :512]) for query, x in zip(q, chosen, strict=True)])


def widened(cache):
    expect(torch.uint8, cache)
    codes, scales, rope = (x.contiguous() for x in cache.view(-1, 1, 656).split([512, 16, 128], -1))
    scales = scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([codes.view(torch.float8_e4m3fn).float() * scales, rope.view(torch.bfloat16).float()], -1)


def causal(q, keys, values):
    """The last rows of one sequence."""
    ends = range(len(keys) - len(q) + 1, len(keys) + 1)
    return torch.stack([attend(query, keys[:end], values[:end]) for query, end in zip(q, ends, strict=True)])


def flash_mla_with_kvcache(q, cache, table, lengths, dim, plan, *, use_legacy, indices=None, **options):
    if indices is not None:
        assert q.shape[2] in (64, 128)
        return sparse_mla(q[:, 0], widened(cache), indices)[:, None], None
    expect(torch.int32, table, lengths)
    assert options == {"causal": q.shape[1] > 1}
    tokens = [cache[pages].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)]
    return torch.stack([causal(rows, x, x[..., :dim]) for rows, x in zip(q, tokens, strict=True)]), None


def sparse_mla_decode_sm90(q, cache, slots, lengths, workspace, *, sm_scale, out, backend):
    expect(torch.bfloat16, q, out)
    expect(torch.int32, lengths)
    assert (q.shape[2:], cache.shape[1:], slots.shape[:2]) == ((8, 576), (64, 656), q.shape[:2])
    return out.copy_(sparse_mla(q[:, 0], widened(cache), slots)[:, None])


class DecodeWrapper:
    def __init__(self, workspace, layout, **options):
        assert options["backend"] == "fa2"

    def plan(self, firsts, pages, last_page, heads, kv_heads, dim, page_size, *, q_len_per_req, **dtypes):
        expect(torch.int32, firsts, pages, last_page)
        assert {dim, *dtypes.values()} == {128, torch.float16}
        self.pages, self.drafts = pages.split(firsts.diff().tolist()), q_len_per_req
        self.lengths = (firsts.diff() - 1) * page_size + last_page

    def run(self, q, cache):
        sequences = zip(q.split(self.drafts), self.pages, self.lengths, strict=True)
        return torch.cat([causal(x, *cache[pages].transpose(0, 1).flatten(1, 2)[:, :n]) for x, pages, n in sequences])


def sglang_module(path):
    def paged(scores, lengths, table, out, page_size, plan, raw):
        assert (scores.dtype, scores.stride(0) % 4, plan.shape) == (torch.float32, 0, (len(scores) + 1, 2))
        out.copy_(best(scores, lengths, out.shape[1], table=table))

    def run(q, latents, slots, q_scale, kv_scale, out, peaks, lse, scale):
        expect(torch.float8_e4m3fn, q, latents)
        expect(torch.float32, q_scale, kv_scale, peaks, lse)
        assert (q.shape[1] % 64, out.dtype, peaks.shape) == (0, torch.bfloat16, q.shape[:2])
        assert slots.min() >= 0
        out.copy_(sparse_mla(q.float(), latents.float(), slots))

    return SimpleNamespace(
        plan=lambda lengths, plan, threshold: expect(torch.int32, lengths, plan),
        paged=paged,
        ragged=lambda scores, lengths, starts, offsets, out: out.copy_(best(scores, lengths, out.shape[1], starts)),
        topk=lambda scores, values, out, *options: out.copy_(
            scores.sort(descending=True, stable=True)[1][:, : options[5]]
        ),
        run=run,
    )


def top_k_ragged_transform(scores, offsets, lengths, k, row_starts=None, **mode):
    assert scores.is_contiguous()
    return best(scores, lengths, k, row_starts)


@pytest.fixture
def stand_ins(monkeypatch, tmp_path):
    modules = {
        "deep_gemm": SimpleNamespace(
            fp8_mqa_logits=fp8_mqa_logits,
            fp8_paged_mqa_logits=fp8_paged_mqa_logits,
            get_paged_mqa_logits_metadata=lambda lengths, page_size, count: lengths,
            get_num_sms=lambda: 132,
            set_pdl=bool,
        ),
        "flashinfer": SimpleNamespace(
            top_k_ragged_transform=top_k_ragged_transform,
            top_k_page_table_transform=lambda scores, table, lengths, k, page_size: best(
                scores, lengths, k, None, table
            ),
            BatchDecodeWithPagedKVCacheWrapper=DecodeWrapper,
        ),
        "flashinfer.mla": SimpleNamespace(
            get_sparse_mla_sm90_workspace_size_bytes=lambda sequences, drafts: 16,
            sparse_mla_decode_sm90=sparse_mla_decode_sm90,
        ),
        "flash_mla": SimpleNamespace(
            get_mla_metadata=lambda: (None, None),
            flash_mla_with_kvcache=flash_mla_with_kvcache,
            flash_mla_sparse_fwd=lambda q, latents, slots, scale, use_legacy: (sparse_mla(q, latents, slots), None),
        ),
        "tvm_ffi": SimpleNamespace(load_module=sglang_module),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in ("topk_mode1", "topk_mode2", "mla_fp8", "deep_select_bf16"):
        (tmp_path / f"{name}.so").touch()
    monkeypatch.setenv(sglang.FOLDER, str(tmp_path))


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("suite", "name", "seed"),
    [
        *[("sweep", "", seed) for seed in range(3)],
        ("edges", "", 0),
        *[(suite, "", 0) for suite in ("topk", "select", "mla")],
        *[("dense", "decode", 0), ("llama", "", 0), ("layer", "V3.2", 0), ("hisa", "x512", 0)],
    ],
)
def test_every_peer_is_given_the_same_work(suite, name, seed):
    for _, workload in workloads([suite], [name], True, seed):
        calls = measure(workload.build(), CpuTimer(), CPU, {}, timed=False)["calls"]
        assert [call for call in calls if call.keys() & {"error", "missing", "disagrees"}] == [], workload.name
        has_peers = suite in ("sweep", "edges") and workload.group not in ("sparse GQA decode", "mass_select")
        assert any(call["peer"] for call in calls) or not has_peers


def test_sglang_is_missing_without_its_folder(monkeypatch):
    monkeypatch.delenv(sglang.FOLDER, raising=False)
    calls = measure(workloads(["topk"], [], True)[0][1].build(), CpuTimer(), CPU, {}, timed=False)["calls"]
    assert sglang.FOLDER in next(call for call in calls if call["name"] == "SGLang")["missing"]


def record(suite, name, us, peer_us, **more):
    calls = [{"name": "keysift", "peer": False, "us": us}, {"name": "a|b", "peer": True, "us": peer_us}]
    calls.append({"name": "absent", "peer": True, "missing": "No module"})
    return {"suite": suite, "workload": name, "calls": calls, "ratio": peer_us / us, **more}


def test_saved_results_become_tables_and_charts(tmp_path):
    records = [
        DEVICE_RECORD,
        record("topk", "one", 999, 20, group="f32"),
        record("topk", "two", 10, 80, group="f32"),
        record("topk", "one", 10, 20, group="f32"),
        {"suite": "topk", "workload": "three", "error": "no result in 5 s"},
        record("layer", "short", 10, 20, group="prefill", context=8192),
        record("layer", "long", 40, 90, group="prefill", context=32768),
    ]
    saved = tmp_path / "results.jsonl"
    saved.write_text("\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    table = printed("bench", "topk", "--from", saved, "--markdown", "--plot", tmp_path / "ratios.svg")
    assert "| one | 10.0 | 20.0 | 2.00x |  |  |  | a\\|b 20.0 us; absent: missing |\n| two |" in table
    assert "FAILED no result in 5 s" in table
    assert "f32 4.00x (2 workloads)" in table
    assert "long" not in table
    assert "8.00x" in (tmp_path / "ratios.svg").read_text()
    assert "2.25x" in printed("bench", "--from", saved, "--plot", tmp_path / "layer.svg")
    assert "32K" in (tmp_path / "layer.svg").read_text()


def test_the_sweep_gives_each_operations_mean_and_worst_case(tmp_path):
    records = [
        DEVICE_RECORD,
        record("sweep", "topk 0.00", 10, 80, group="topk", kind="equal"),
        record("sweep", "topk 0.01", 10, 5, group="topk", kind="short"),
        {"suite": "sweep", "workload": "topk 0.02", "group": "topk", "error": "no result in 5 s"},
        {"suite": "sweep", "workload": "select 0.00", "group": "select", "error": "no result in 5 s"},
    ]
    saved = tmp_path / "results.jsonl"
    saved.write_text("\n".join(map(json.dumps, records)))
    table = printed("bench", "--from", saved, "--markdown", "--plot", tmp_path / "sweep.svg")
    assert "| topk | 2 | 2.00x | 0.50x | 0.01; 1 lost; 1 with no ratio; 2 lacking a peer |" in table
    assert "mean 2.00x, worst 0.50x" in (tmp_path / "sweep.svg").read_text()


def test_times_between_two_powers_of_ten_have_ticks(tmp_path):
    records = [DEVICE_RECORD, *(record("edges", f"topk {us}", us, us, group="topk", kind="short") for us in (170, 610))]
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, records)))
    printed("bench", "--from", tmp_path / "results.jsonl", "--plot", tmp_path / "edges.svg")
    labels = (tmp_path / "edges.svg").read_text()
    assert "<!-- 200 -->" in labels
    assert "<!-- 500 -->" in labels


def test_a_floor_counts_no_reading_of_rows_that_keep_all_their_tokens():
    shape, results = Shape("short", [8, 9, 70], [1, 2, 1], 128), 4 * 4 * 8
    assert shaped.topk_case(shape, 8).work == Work(4 * (9 + 70) + results)
    assert shaped.select_case(shape, 32, 8).work == Work(132 * (9 + 70) + results, fp8_flops=2 * 32 * 128 * (9 + 70))


def test_the_seed_reaches_the_worker():
    lines = printed("bench", "sweep", "--small", "--seed", 7, "--match", "select decode", "--json").splitlines()
    expected = [workload.name for _, workload in workloads(["sweep"], ["select decode"], True, 7)]
    assert [json.loads(line)["workload"] for line in lines[1:]] == expected


def test_bad_requests_are_named(tmp_path):
    assert "no suite 'sort'" in refusal("bench", "sort")
    assert "contains 'nothing'" in refusal("bench", "scan", "--match", "nothing")
    for line in ("[1]", "{", '{"suite": "a"}', '{"device": "a"}', '{"suite": "a", "workload": "b", "calls": 1}'):
        (tmp_path / "other.jsonl").write_text(f"\n{line}")
        assert "line 2 of" in refusal("bench", "--from", tmp_path / "other.jsonl")
