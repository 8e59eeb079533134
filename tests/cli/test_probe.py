import hashlib
import itertools

import pytest
import torch
from commands import forbid, printed, refusal, report, unwritable

import keysift
from keysift.cli.probe.case import make_case

SMALL = ("probe", "--queries", 2, "--context", 2103, "--reps", 1)
INPUT_HASH = "e2937e440fbd7a47bdf604b140ce6c64f7c6233a7ba08fd424a439152fd610d2"  # the same on every device


@pytest.mark.large
@pytest.mark.parametrize("masked", [False, True])
def test_passes_and_dumps_what_it_hashed(device, masked, tmp_path):
    result = report(*SMALL, *["--masked-pages"] * masked, "--device", device, "-o", tmp_path / "out.bin")
    assert all(result["checks"].values())
    assert (result["input_sha256"] == INPUT_HASH) != masked
    dump = (tmp_path / "out.bin").read_bytes()
    assert (len(dump), hashlib.sha256(dump).hexdigest()) == (2 * 24 * 256 * 4, result["output_sha256"])
    assert 0 < result["least_us"] <= result["median_us"] <= result["greatest_us"]


def test_selections_are_recent_tokens_and_a_drifting_set():
    case = make_case(64, 16384, True, torch.device("cpu"))
    indices = case.indices[:, 0]
    assert indices.shape == (64, 2051)
    assert (indices.diff() > 0).all()
    assert torch.equal(indices[:, -512:], case.rows.ends[:, None] + torch.arange(-512, 0, dtype=torch.int32))
    assert 0.02 < (indices[1:, :-512] != indices[:-1, :-512]).float().mean() < 0.04
    assert (case.rows.page_table == -1).float().mean() == pytest.approx(1 / 3, abs=1e-3)


def _overrun(out, before, count):
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()


def _skip_a_value(out, before, count):
    out[1, 2, 3] = before[1, 2, 3]


def _read_scratch(out, before, count):
    out[0, 0] += 0 * torch.empty(256)


def _vary(out, before, count):
    out *= 1 + count * 1e-6


def _be_wrong(out, before, count):
    out[1] *= 1.01


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (_overrun, "failed: guard words intact\n"),
        (_skip_a_value, "failed: all written"),
        (_read_scratch, "failed: all finite"),
        (_vary, "failed: first and last runs identical\n"),
        (_be_wrong, "failed: close to float64\n"),
    ],
)
def test_each_check_can_fail(fault, check, monkeypatch):
    attend, counter = keysift.sparse_attention, itertools.count()

    def faulty(*arguments, out, **options):
        before = out.clone()
        attend(*arguments, out=out, **options)
        fault(out, before, next(counter))

    monkeypatch.setattr(keysift, "sparse_attention", faulty)
    assert check in refusal(*SMALL, "--device", "cpu")
    assert not torch.are_deterministic_algorithms_enabled()


def test_text_report():
    assert INPUT_HASH in printed(*SMALL, "--device", "cpu")


def test_refuses_before_it_works(tmp_path, monkeypatch):
    forbid(monkeypatch, "keysift.cli.probe.case.make_case")
    assert "cannot be written" in refusal("probe", "-o", unwritable(tmp_path / "link"))
    assert "at least 2082" in refusal("probe", "--context", 2081)
    assert "no folder" in refusal("probe", "-o", tmp_path / "absent" / "out.bin")
