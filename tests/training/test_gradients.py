"""Gradients and the indexer's loss against float64 autograd."""

import pytest

from core.cases import ATTENDERS, INDEXERS, Attender, Indexer, named
from keysift.training import loss, plan, tiles
from scenes import BF16, F16, F32, FP8, PACKED, SINGLE, Scene, causal
from training import problems
from training.problems import SMALL, SMALL_INDEXER, SMALL_MLA, scene_for

ATTENTION = {
    "gqa": (SMALL, {"index_heads": 2, "sink": True, "gate": True, "softcap": 2.0, "scale": 0.4}),
    "mla": (Attender(20, 1, 48, F32, "f32", 7, "odd", rope=8), {"sink": True}),
    "frozen int8 cache": (Attender(4, 2, 16, BF16, "int8/8", 16), {}),
    "half": (Attender(7, 1, 24, F16, "f16", 4, "hnd"), {"gate": True}),
    "qwen": (ATTENDERS["qwen"], {"gate": True}),
    "smollm": (ATTENDERS["smollm"], {"index_heads": 3}),
    "mla-128": (ATTENDERS["mla-128"], {}),
    "mla-8": (ATTENDERS["mla-8"], {}),
    "frozen fp8 latents": (ATTENDERS["mla-16-fp8"], {}),
}


@pytest.mark.parametrize("case", named(ATTENTION, simulated=["gqa", "mla", "frozen int8 cache", "half"]))
def test_sparse_attention(device, case):
    attender, options = case
    problems.attention(scene_for(device, attender.page_size), attender, 41, **options).check(attender.dtype)


@pytest.mark.large
@pytest.mark.parametrize("name", ["gqa", "mla", "frozen int8 cache", "smollm"])
def test_dense_attention(device, name):
    attender, options = ATTENTION[name]
    problems.attention(scene_for(device, attender.page_size), attender, None, **options).check(attender.dtype)


SCORES = {
    "small": SMALL_INDEXER,
    "two key heads": Indexer(6, 24, F16, "f16", 7, key_heads=2, weighted=False, relu=False, layout="odd"),
    "fp8, with only weights to learn": Indexer(20, 32, FP8, "fp8", 16),
    "glm": INDEXERS["glm-bf16"],
    "frozen keys": INDEXERS["bf16-on-fp8"],
}


@pytest.mark.parametrize("case", named(SCORES, simulated=list(SCORES)[:3]))
def test_index_scores(device, case):
    problems.scores(scene_for(device, case.page_size), case).check(BF16 if case.dtype == FP8 else case.dtype)


LOSSES = {
    "gqa with sinks": (SMALL_INDEXER, SMALL, {"sink": True, "scale": 0.7}),
    "mla, given lse": (SMALL_INDEXER._replace(weighted=False, relu=False), SMALL_MLA, {"gives_lse": True}),
    "sinks, given lse": (SMALL_INDEXER, SMALL_MLA, {"sink": True, "gives_lse": True}),
    "v32": (Indexer(64, 128, BF16, "bf16", 64), ATTENDERS["mla-128"], {}),
    "int8 teacher": (INDEXERS["glm-bf16"], ATTENDERS["7-per-head"], {}),
}


@pytest.mark.parametrize("width", [41, None], ids=["sparse", "dense"])
@pytest.mark.parametrize("case", named(LOSSES, simulated=list(LOSSES)[:2]))
def test_indexer_loss(device, case, width):
    indexer, teacher, options = case
    problems.loss(scene_for(device, teacher.page_size), indexer, teacher, width, **options).check(indexer.dtype)


@pytest.mark.parametrize("kind", named({x: x for x in problems.EVERY_KIND}, simulated=["sparse loss", "dense loss"]))
def test_many_pieces_and_tiles(device, kind, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE", 8)
    monkeypatch.setattr(tiles, "PIECE", 600)
    monkeypatch.setattr(loss, "SCRATCH_BYTES", 8 * 256 * 3 if kind == "dense loss" else 8 * 20 * 3)
    problems.EVERY_KIND[kind](Scene(device, causal((5, 45), (3, 3), window=30), PACKED)).check(F32)


@pytest.mark.parametrize("kind", ["attention", "sparse loss", "dense loss"])
def test_several_tiles_of_heads_keys_and_rows_in_triton(device, kind, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(plan, "_SUMS", 1)  # so that every tile is the smallest
    monkeypatch.setattr("keysift.training.triton_loss._BLOCK", 16)
    monkeypatch.setattr("keysift.training.triton_scores._SHARING_ROWS", 2)
    scene, teacher = Scene(device, causal((2, 50), (1, 19)), PACKED), SMALL_MLA._replace(heads=20)
    if kind == "attention":
        problems.attention(scene, teacher, 37).check(F32)
    else:
        problems.loss(scene, SMALL_INDEXER._replace(heads=20), teacher, 37 if kind == "sparse loss" else None).check(
            F32
        )


@pytest.mark.large
@pytest.mark.parametrize("kind", problems.EVERY_KIND)
def test_documents_packed_as_ranges_of_one_sequence(device, kind):
    spans = [(0, first, end + 1) for first, stop in ((0, 3), (3, 280), (280, 300)) for end in range(first, stop)]
    problems.EVERY_KIND[kind](Scene(device, spans, SINGLE)).check(F32)
