import os
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
from commands import forbid, printed, refusal, report, unwritable
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from keysift.cli import models
from keysift.cli.terminal import CommandError

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXT = "a b c\nd e\n" * 6
LOAD_WEIGHTS = "transformers.AutoModelForCausalLM.from_pretrained"


def save_model(folder, config=transformers.LlamaConfig, **options):
    """A tiny model whose tokens are characters."""
    vocabulary = {character: number for number, character in enumerate("?abcde \n")}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 8, "num_hidden_layers": 6, "max_position_embeddings": 64, "initializer_range": 0.2}
    transformers.AutoModelForCausalLM.from_config(config(**sizes, **options)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def command(model, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return ("capture", "--model", model, "--text", tmp_path / "text.txt", "-o", tmp_path / "out", "--device", "cpu")


def test_the_file_reproduces_the_models_attention(command, model, tmp_path):
    result = report(*command, "--queries", 7, "--tokens", 50)
    assert (result["layers"], result["tokens"], result["queries"]) == ([1, 3, 5], 50, 7)
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "text.txt").stat().st_mode
    with safe_open(tmp_path / "out", "pt") as file:
        assert file.metadata() == {"format": "keysift-capture", "version": "1", "model": str(model)}
        q, k, v, scale = (file.get_tensor(f"layers.3.{name}").float() for name in ("q", "k", "v", "scale"))

    stock, seen = transformers.AutoModelForCausalLM.from_pretrained(model), []
    stock.model.layers[3].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    stock(transformers.AutoTokenizer.from_pretrained(model)(TEXT[:50], return_tensors="pt").input_ids)
    logits = torch.einsum("thd,phd->htp", q, k.repeat_interleave(2, 1)) * scale
    weights = (logits + torch.full((7, 50), -torch.inf).triu(44)).softmax(-1)
    out = torch.einsum("htp,phd->thd", weights, v.repeat_interleave(2, 1)).flatten(1)
    torch.testing.assert_close(out, seen[0][-7:], atol=0.02, rtol=0)

    figures = report("eval", tmp_path / "out", "-k", 16, "--keep-last", 4, "--block-size", 16, "--device", "cpu")
    assert [row["layer"] for row in figures["exact"]] == [1, 3, 5]


def test_a_windows_text_gives_the_same_capture(command, tmp_path):
    printed(*command, "--layers", "0, 2")
    clean = load_file(tmp_path / "out")
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    printed(*command, "--layers", "2,0")
    torch.testing.assert_close(load_file(tmp_path / "out"), clean, atol=0, rtol=0)


def test_a_failed_write_leaves_the_old_file(command, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("keysift.cli.activations.file.save_file", fill_the_disk)
    (tmp_path / "out").write_bytes(b"old")
    assert "No space left" in refusal(*command)
    assert (tmp_path / "out").read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "text.txt"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (TEXT.encode(), ["--layers", "6"], "from 0 to 5"),
        (TEXT.encode(), ["--layers", "first"], "'first'"),
        (TEXT.encode() * 2, [], "120 tokens, but the model's context is 64"),
        (TEXT.encode() * 2, ["--tokens", "65"], "has 65 tokens"),
        (TEXT.encode() * 9000, [], "has at least 261120 tokens, but the model's context is 64"),
        (b" \n", [], "is empty"),
        (
            b"a" * 9000 + b" caf\xe9 b",
            [],
            "not UTF-8 text: invalid continuation byte at the end of b'aaaaaaaaaaaaaaaa caf",
        ),
    ],
    ids=["layer", "layer name", "context", "tokens", "far past the context", "empty", "encoding"],
)
def test_bad_input_is_named_before_the_weights_load(command, text, options, cause, tmp_path, monkeypatch):
    forbid(monkeypatch, LOAD_WEIGHTS)
    (tmp_path / "text.txt").write_bytes(text)
    assert cause in refusal(*command, *options)
    assert not (tmp_path / "out").exists()


def test_wrong_paths_and_models_are_named(command, tmp_path):
    assert "would replace the text" in refusal(*command, "-o", tmp_path / "text.txt")
    assert "No such file" in refusal(*command, "--text", tmp_path / "absent")
    for folder in (tmp_path, tmp_path / "absent"):
        assert "not a folder with a config.json" in refusal(*command, "--model", folder)


def test_an_unwritable_output_is_refused_before_the_weights_load(command, tmp_path, monkeypatch):
    forbid(monkeypatch, LOAD_WEIGHTS)
    assert "cannot be written: No such file" in refusal(*command, "-o", unwritable(tmp_path / "link"))


def test_a_windowed_layer_is_refused_after_one_token(command, tmp_path):
    windowed, lengths = save_model(tmp_path / "windowed", transformers.MistralConfig, sliding_window=8), set()

    def note_length(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            lengths.add(inputs[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note_length):
        assert "only its last 8 tokens" in refusal(*command, "--model", windowed)
    assert lengths == {1}
    assert report(*command, "--model", windowed, "--tokens", 8)["tokens"] == 8


def test_only_the_start_of_a_huge_text_is_read(command, tmp_path):
    printed(*command, "--tokens", 50)
    expected = load_file(tmp_path / "out")
    os.truncate(tmp_path / "text.txt", 1 << 30)  # a sparse file
    with (tmp_path / "text.txt").open("ab") as file:
        file.write(b"\xff")  # reading this far would be an error
    printed(*command, "--tokens", 50)
    torch.testing.assert_close(load_file(tmp_path / "out"), expected, atol=0, rtol=0)
    assert "over 33,554,432 characters; pass --tokens" in refusal(*command)


@pytest.mark.parametrize(
    "text",
    [topics["specialnames"][:20_000], (" " * 200 + "x") * 1000, "自然言語\U0001f600" * 1000],
    ids=["prose", "long tokens", "several tokens a character"],
)
def test_a_prefix_gives_the_tokens_of_the_whole_text(text, monkeypatch):
    encode = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").encode
    model, whole = SimpleNamespace(config=transformers.LlamaConfig(max_position_embeddings=1 << 20)), encode(text)
    monkeypatch.setattr(models, "_FIRST_PREFIX", 999)
    at_cuts = [len(encode(text[: 999 << power])) for power in range(4)]
    for most in (1, *at_cuts, len(whole), len(whole) + 1, None):
        assert models.tokenize(model, encode, text, "the text", most) == whole[:most]


def test_a_text_with_no_tokens_is_refused():
    with pytest.raises(CommandError, match="the text has no tokens"):
        models.tokenize(SimpleNamespace(config=transformers.LlamaConfig()), lambda text: [], "abc", "the text")


def test_tokens_beyond_the_size_limit_are_refused(command, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_FIRST_PREFIX", 8)
    monkeypatch.setattr(models, "MAX_CHARACTERS", 32)
    assert "has over 32 characters" in refusal(*command, "--tokens", 50)


def test_damaged_weights_are_refused(command, tmp_path):
    file = save_model(tmp_path / "damaged") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if ".layers.5." not in name}, file)
    assert "lacks 9 weights, such as model.layers.5." in refusal(*command, "--model", file.parent)
    file.write_bytes(file.read_bytes()[:-100])
    assert "cannot load the model" in refusal(*command, "--model", file.parent)


@pytest.mark.parametrize("kind", ["full_attention", "qwen_sparse_attention"])
def test_linear_attention_layers_are_not_chosen(kind):
    from keysift.cli.activations.recorder import choose_layers

    config = SimpleNamespace(num_hidden_layers=4, layer_types=["linear_attention", kind] * 2)
    model = SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: config))
    assert choose_layers(model, None) == choose_layers(model, "all") == [1, 3]
