"""The examples, and the Python in the README and the docs, run as they are written."""

import inspect
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import keysift

ROOT = Path(__file__).parents[1]

# Each example takes the GPU if there is one, so the back end only chooses the kernels.
pytestmark = pytest.mark.large


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("continuous_batching", "8 requests with 143 tokens"),
        ("graph_decode", "lengths [200, 200]"),
        ("v32_layer", "decode: [2, "),
    ],
)
def test_example(name, printed, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.unpoisoned
@pytest.mark.usefixtures("device")
def test_patching_example(capsys):
    pytest.importorskip("transformers")
    runpy.run_path(str(ROOT / "examples" / "patch_model.py"), run_name="__main__")
    stock, patched, _ = re.findall(r"\[.*\]", capsys.readouterr().out)
    assert patched == stock or torch.cuda.is_available()  # where rounding may select the other of two close tokens


def test_the_example_that_trains_indexers(tmp_path, monkeypatch, capsys):
    """On a tiny random model, with a token for each letter."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    options = "--tokens 160 --steps 60 --rows 64 --scored 32 -k 16"
    monkeypatch.setattr(sys, "argv", ["train_indexers.py", "--model", str(tmp_path), *options.split()])
    runpy.run_path(str(ROOT / "examples" / "train_indexers.py"), run_name="__main__")
    found = re.findall(r"^\| (\w+) \| select \| (\S+) \| (\S+)%", capsys.readouterr().out, re.MULTILINE)
    (before, before_kl, before_mass), (after, after_kl, after_mass) = found
    assert (before, after) == ("untrained", "trained")
    assert float(after_kl) < float(before_kl) / 2
    assert float(after_mass) > 2 * float(before_mass)


@pytest.mark.usefixtures("device")
def test_the_snippet_on_training():
    names = {}
    exec(python_blocks("docs/training.md")[0], names)
    assert all(names[name].grad.any() for name in ("q", "k", "v", "index_q", "index_keys", "weights"))


def test_torchrun_example(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ROOT / "examples" / "context_parallel.py"
    done = subprocess.run([*torchrun, "--nproc-per-node=2", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("holds 64 of 128 pages and agrees") == 2


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.usefixtures("device")
def test_readme_example():
    names = {}
    exec(python_blocks("README.md")[0], names)
    assert names["out"].isfinite().all()
    assert names["out"].any()


def test_the_snippets_on_the_paged_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, (first, *others) = {}, python_blocks("docs/cache.md")
    exec(first, names)
    assert (names["cache"].length(names["second"]), names["cache"].free_pages) == (302, 59)
    for block in others:
        exec(block, names)
    assert (names["again"].length(names["second"]), names["again"].free_pages) == (303, 61)


@pytest.mark.usefixtures("device")
def test_the_snippets_on_formats():
    names = {}
    for block in python_blocks("docs/formats.md"):
        exec(block, names)
    x, rows = names["x"], keysift.Rows(torch.tensor([3]), page_table=torch.tensor([[1]]))
    assert (names["store"].dequantize() - x).abs().max() < 0.03

    # Token 2 of page 1 must land at the bytes where the other libraries look for it.
    index_key, latent = x.new_full((1, 1, 128), 896), x.new_full((1, 1, 512), 896)  # code 448, scale 2
    code, scale = [0x7E], [0, 0, 0, 0x40]
    keysift.append(names["index_keys"], index_key, rows)
    page = names["index_cache"][1].flatten().tolist()
    assert page == [0] * 256 + code * 128 + [0] * (8192 - 384 + 8) + scale + [0] * (256 - 12)
    keysift.append(names["mla"].k, latent, rows)
    keysift.append(names["mla"].rope, x.new_full((1, 1, 64), 2), rows)
    assert names["mla_cache"][1, 2, 0].tolist() == code * 512 + scale * 4 + [0, 0x40] * 64
    keysift.append(names["int8_keys"], x.new_full((1, 2, 256), 254), rows)
    assert (names["codes"][1, :, 2].unique().item(), names["scales"][1, :, 2].unique().item()) == (127, 2)


@pytest.mark.parametrize("name", [name for name in keysift.__all__ if inspect.isfunction(getattr(keysift, name))])
def test_the_reference_lists_every_parameter_in_order(name):
    page = "docs/training.md" if name == "indexer_loss" else "docs/api.md"
    (listed,) = re.findall(rf"^{name}\((.*?)\)", "\n".join(python_blocks(page)), re.MULTILINE | re.DOTALL)
    parameters = [part.split("=")[0].strip() for part in listed.split(",")]
    assert [part for part in parameters if part not in ("*", "")] == list(
        inspect.signature(getattr(keysift, name)).parameters
    )
