import json
import os
import sys
import textwrap
from unittest import mock

import pytest
import torch
from commands import printed, refusal, run

from absent_gpu import GPUS, absent_gpu
from keysift.cli.timing import CpuTimer, Trial
from keysift.runtime.nvrtc import CudaBuild
from keysift_bench.measure import measure
from keysift_bench.suites import SUITES, workloads
from keysift_bench.workload import Case, Ours, Peer, Work

CPU = torch.device("cpu")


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


def test_a_crash_costs_one_workload(tmp_path, monkeypatch):
    """The stand-in for FlashInfer ends the worker on the first of these workloads, and prints on the second."""
    peer = """
        import os
        def top_k_ragged_transform(scores, offsets, lengths, k, **mode):
            print("noise", flush=True)
            if k == 64:
                os._exit(7)
    """
    (tmp_path / "flashinfer.py").write_text(textwrap.dedent(peer))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    saved = tmp_path / "results.jsonl"
    finished = run("bench", "topk", "--small", "--match", "f32 k=64 1x", "--match", "k=16 1x", "-o", saved, "--json")
    assert (finished.status, finished.out) == (1, saved.read_text())
    assert "1 of the workloads failed" in finished.err
    crashed, measured = (record for record in map(json.loads, finished.out.splitlines()) if "workload" in record)
    assert "status 7" in crashed["error"]
    assert measured["ratio"] > 0


def record(suite, name, us, peer_us, **more):
    calls = [{"name": "keysift", "peer": False, "us": us}, {"name": "a|b", "peer": True, "us": peer_us}]
    calls.append({"name": "absent", "peer": True, "missing": "No module"})
    return {"suite": suite, "workload": name, "calls": calls, "ratio": peer_us / us, **more}


def test_saved_results_become_tables_and_charts(tmp_path):
    records = [
        {"device": "GPU", "keysift": "0", "torch": "0", "ceilings": {}},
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


def test_bad_requests_are_named(tmp_path):
    assert "no suite 'sort'" in refusal("bench", "sort")
    assert "contains 'nothing'" in refusal("bench", "scan", "--match", "nothing")
    for line in ("[1]", "{", '{"suite": "a"}', '{"device": "a"}', '{"suite": "a", "workload": "b", "calls": 1}'):
        (tmp_path / "other.jsonl").write_text(f"\n{line}")
        assert "line 2 of" in refusal("bench", "--from", tmp_path / "other.jsonl")
