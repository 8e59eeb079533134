import pytest
import torch
from commands import forbid, printed, refusal, report, run, unwritable
from safetensors.torch import save_file

import keysift

TOKENS, QUERIES, SCALE = 200, 5, 0.4
METADATA = {"format": "keysift-capture", "version": "1", "model": "test"}
OPTIONS = ("-k", 16, "-k", 256, "--hisa-k", 16, "--block-size", 8, "--keep-first", 1, "--keep-last", 2)


def tensors():
    """Small integers, so that the scores and their ties are exact."""
    q, k = (torch.randint(-2, 3, shape).half() for shape in ((QUERIES, 4, 16), (TOKENS, 2, 16)))
    layer = {"q": q, "k": k, "v": torch.randn(TOKENS, 2, 16).half(), "scale": torch.tensor(SCALE)}
    return {f"layers.7.{name}": tensor for name, tensor in layer.items()}


def write(tmp_path, content, **metadata):
    save_file(content, tmp_path / "capture.safetensors", METADATA | metadata)
    return tmp_path / "capture.safetensors"


def mass_and_error(content, budget, weighed_keys=None):
    q, k, v = (content[f"layers.7.{name}"].double() for name in "qkv")
    masses, errors = [], []
    for row, end in enumerate(range(TOKENS - QUERIES + 1, TOKENS + 1)):
        dots = torch.einsum("ghd,pgd->ghp", q[row].view(2, 2, 16), k[:end])
        scores = dots.sum(1)
        if weighed_keys is not None:
            rough = torch.einsum("ghd,pgd->ghp", q[row].view(2, 2, 16), weighed_keys[:end].double())
            scores = (rough * SCALE).softmax(-1).sum(1)
        scores[:, :1] = scores[:, -2:] = torch.inf
        chosen = scores.sort(descending=True, stable=True).indices[:, :budget]
        weights = (dots * SCALE).softmax(-1)
        kept = weights * torch.zeros_like(scores).scatter(1, chosen, 1)[:, None]
        dense, sparse = (torch.einsum("ghp,pgd->ghd", w / w.sum(-1, True), v[:end]) for w in (weights, kept))
        masses.append(kept.sum(-1).mean())
        errors.append((sparse - dense).norm() / dense.norm())
    return float(sum(masses) / QUERIES), float(sum(errors) / QUERIES)


def test_figures_match_a_direct_computation(tmp_path):
    content = tensors()
    result = report("eval", write(tmp_path, content), *OPTIONS, "--device", "cpu")
    small, whole = result["exact"]
    assert (small["layer"], small["k"], result["budget"]) == (7, 16, 256)
    assert (small["mass"], small["error"]) == pytest.approx(mass_and_error(content, 16), rel=5e-3)
    assert (whole["mass"], whole["error"]) == pytest.approx((1, 0), abs=2e-3)
    keys, (small, whole) = content["layers.7.k"], result["sketch"]
    expected = mass_and_error(content, 16, keysift.sketch(keys).dequantize())
    assert (small["mass"], small["error"]) == pytest.approx(expected, rel=5e-3)
    assert small["mass"] < small["keys_mass"] == pytest.approx(mass_and_error(content, 16, keys)[0], rel=5e-3)
    assert 0.5 < small["recall"] < whole["recall"] == 1
    assert [row["block_topk"] for row in result["hisa"]] == [4, 8]
    assert 0 < result["hisa"][0]["recall"] < result["hisa"][1]["recall"] < 1
    errors = {row["format"]: row["value_error"] for row in result["formats"]}
    assert 0 < errors["bfloat16"] < errors["int8"] < errors["fp8"] < 0.04


def test_hisa_with_every_block_is_exact(tmp_path):
    options = ("-k", 64, "--block-size", 8, "--keep-last", 2, "--device", "cpu")
    result = report("eval", write(tmp_path, tensors()), *options)
    assert (result["hisa"][-1]["recall"], result["hisa"][-1]["mass"]) == (1, result["exact"][0]["mass"])


@pytest.mark.parametrize("kept", [2, 100_000])
def test_a_budget_beyond_the_length_costs_no_more_than_the_length(kept, tmp_path, monkeypatch):
    def attend(q, kv, rows, indices, sparse_attention=keysift.sparse_attention, **options):
        assert indices.shape[2] == TOKENS
        return sparse_attention(q, kv, rows, indices, **options)

    monkeypatch.setattr(keysift, "sparse_attention", attend)
    options = ("-k", 1 << 18, "--block-size", 16, "--keep-first", kept, "--keep-last", kept, "--device", "cpu")
    result = report("eval", write(tmp_path, tensors()), *options)
    assert (result["budget"], result["hisa"][-1]["block_topk"]) == (1 << 18, 1 << 16)
    for row in result["exact"] + result["hisa"]:
        assert (row["k"], row["mass"], row["error"]) == pytest.approx((1 << 18, 1, 0), abs=1e-5)
    assert {row["recall"] for row in result["hisa"] + result["formats"]} == {1}


@pytest.mark.parametrize(
    ("names", "factor", "figure"), [("qk", 1e30, "mass"), ("v", 1e37, "error"), ("v", 3e19, "error")]
)
def test_figures_that_overflow_give_no_recommendation(names, factor, figure, tmp_path):
    content = tensors()
    content |= {f"layers.7.{name}": content[f"layers.7.{name}"].float() * factor for name in names}
    path = write(tmp_path, content)
    status, out, err = run("eval", path, "-k", 256, "--device", "cpu")
    assert (status, out) == (1, "")
    assert err.startswith(f"keysift: layer 7 of {path} gives {figure} = nan")


def test_an_unwritable_chart_is_refused_before_the_work(tmp_path, monkeypatch):
    forbid(monkeypatch, "keysift.cli.activations.file.load")
    assert "cannot be written" in refusal("eval", write(tmp_path, tensors()), "--plot", unwritable(tmp_path / "a.png"))


def test_a_models_name_stays_text(tmp_path):
    path = write(tmp_path, tensors(), model="[red]$\\nonsense$\x1b[2J")
    text = printed("eval", path, *OPTIONS, "--device", "cpu", "--plot", tmp_path / "chart.svg")
    assert "[red]$\\nonsense$\\x1b[2J" in text
    assert "k = 256 is the smallest" in text
    assert "<svg" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layers.7.v": None}, "lacks the tensor layers.7.v"),
        ({"layers.7.k": torch.zeros(TOKENS, 3, 16)}, "k [200, 3, 16]"),
        ({"layers.7.q": torch.zeros(0, 4, 16)}, "q [0, 4, 16]"),
        ({"layers.7.v": torch.full((TOKENS, 2, 16), torch.nan)}, "in v that are not finite"),
        ({"layers.7.q": torch.zeros(QUERIES, 4, 16, dtype=torch.int32)}, "int32"),
        ({"layers.7.scale": torch.tensor(0.0)}, "scale of 0"),
    ],
)
def test_wrong_tensors_are_named(change, cause, tmp_path):
    content = {name: tensor for name, tensor in (tensors() | change).items() if tensor is not None}
    assert cause in refusal("eval", write(tmp_path, content))


def test_wrong_files_and_options_are_named(tmp_path):
    assert "does not exist" in refusal("eval", tmp_path / "absent")
    assert "not one that keysift capture wrote" in refusal("eval", write(tmp_path, tensors(), format="pt"))
    assert "version 2" in refusal("eval", write(tmp_path, tensors(), version="2"))
    assert "no layers" in refusal("eval", write(tmp_path, {"other": torch.ones(1)}))
    path = write(tmp_path, tensors())
    assert "budget of 16 cannot hold" in refusal("eval", path, "-k", 16)
    assert "pass -k" in refusal("eval", path, "--keep-last", 190)
    assert "must end in" in refusal("eval", path, "--plot", tmp_path / "chart.txt")
    whole = path.read_bytes()
    for size in (0, 40, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert "cut off" in refusal("eval", path)
