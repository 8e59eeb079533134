from types import SimpleNamespace

import pytest
import torch
from commands import printed, refusal, report
from safetensors import safe_open
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXT = "a b c\nd e\n" * 6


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
        (b" \n", [], "is empty"),
        (b"a\xff", [], "not UTF-8"),
    ],
)
def test_bad_input_is_named(command, text, options, cause, tmp_path):
    (tmp_path / "text.txt").write_bytes(text)
    assert cause in refusal(*command, *options)
    assert not (tmp_path / "out").exists()


def test_wrong_paths_and_models_are_named(command, tmp_path):
    assert "would replace the text" in refusal(*command, "-o", tmp_path / "text.txt")
    assert "No such file" in refusal(*command, "--text", tmp_path / "absent")
    for folder in (tmp_path, tmp_path / "absent"):
        assert "not a folder with a config.json" in refusal(*command, "--model", folder)
    windowed = save_model(tmp_path / "windowed", transformers.MistralConfig, sliding_window=8)
    assert "only its last 8 tokens" in refusal(*command, "--model", windowed)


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
