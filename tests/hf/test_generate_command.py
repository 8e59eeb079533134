"""`keysift generate`, on a tiny model in a folder."""

import json

import pytest
import torch
import transformers
from tiny_models import VOCABULARY, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers

from keysift.cli import generate, main

CONTEXT = 100
WORDS = [f"w{number}" for number in range(VOCABULARY - 4)]
DOCUMENT = "\n".join(" ".join(WORDS[first : first + 10]) for first in range(0, 60, 10))


def save(folder, model, words=WORDS, template="<s> {{ messages[0].content }} w0"):
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", "\r", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace() if words is WORDS else pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), tiny_model("llama", max_position_embeddings=CONTEXT))


@pytest.fixture
def run(folder, tmp_path, capsys):
    def run(*options, text=DOCUMENT, model=folder):
        file = tmp_path / "[bold]document.txt"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        capsys.readouterr()
        arguments = ["--model", str(model), "--file", str(file), "--prompt", "w70 w71", "--max-new-tokens", "5"]
        with pytest.raises(SystemExit) as stop:
            main(["generate", *arguments, "--device", "cpu", *options])
        return stop.value.code, *capsys.readouterr()

    return run


def test_it_streams_stocks_answer_and_reports_on_standard_error(run, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(f"<s> {DOCUMENT} w70 w71 w0")])
    expected = tiny_model("llama").generate(ids, max_new_tokens=5, eos_token_id=None)[0, -5:]
    status, out, err = run("--compare")
    assert (status, out) == (0, tokenizer.decode(expected, skip_special_tokens=True) + "\n")
    for line in (
        "prompt: 64 tokens",
        "answer: 5 tokens",
        "tokens/s",
        "cache: 0.1 MiB",
        "dense: 0.0000",
        "token: 100.0%",
    ):
        assert line in err


def test_compare_shows_what_a_small_k_costs(run):
    full = json.loads(run("--json")[1])
    small = json.loads(run("--json", "--compare", "-k", "8", "--selector", "hisa", "--kv-dtype", "int8")[1])
    assert small["kl_from_dense"] > 0.01
    assert 0.2 <= small["same_top_token"] < 1  # the first token comes from the dense prefill
    assert small["cache_bytes"] < full["cache_bytes"] / 3


def test_a_model_with_an_indexer_and_no_chat_template(run, tmp_path):
    report = json.loads(run("--json", "--compare", model=save(tmp_path / "glm", tiny_model("glm"), template=None))[1])
    assert (report["prompt_tokens"], report["answer_tokens"]) == (62, 5)
    assert report["kl_from_dense"] > 0.01


def test_a_file_saved_on_windows_gives_the_same_answer(run):
    assert run(text="\ufeff" + DOCUMENT.replace("\n", "\r\n"))[:2] == run()[:2]


def test_special_tokens_in_the_document_stay_text(run):
    assert json.loads(run("--json", text=DOCUMENT + " <s>")[1])["prompt_tokens"] == 64 + len(["<", "s", ">"])


def test_escapes_in_the_answer_do_not_reach_the_terminal(run, tmp_path):
    out = run(model=save(tmp_path / "escapes", tiny_model("llama"), [f"\x1b[{word}" for word in WORDS]))[1]
    assert "\\x1b[w" in out
    assert "\x1b" not in out


def test_the_answer_stops_with_the_context(run):
    status, out, err = run("--json", text="w1 " * (CONTEXT - 4))
    assert (status, json.loads(out)["answer_tokens"]) == (0, 1)
    assert "end of the model's context" in err


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("w1 " * 200, [], "[bold]document.txt with the prompt has 204 tokens, but the model's context is 100"),
        ("w1 " * 200_000, [], "has at least 86360 tokens, but the model's context is 100"),
        ("w1", ["-k", str(1 << 30)], "k is 1073741824"),
        (" \n", [], "has no text"),
        (b"\xff\xfe", [], "not UTF-8"),
        ("w1", ["--file", "absent.txt"], "absent.txt: No such file"),
        ("w1", ["--selector", "fast"], "--selector"),
        ("w1", ["--prompt", "caf\udce9"], "--prompt is not UTF-8"),
    ],
    ids=["context", "far past the context", "budget", "empty", "encoding", "absent", "option", "prompt"],
)
def test_bad_input_gives_one_line_before_the_weights_load(run, text, options, message, monkeypatch):
    monkeypatch.setattr(generate, "load_model", lambda *args: pytest.fail("the weights were loaded"))
    status, out, err = run(*options, text=text)
    assert status
    assert not out
    assert message in err
    assert err.count("\n") == 1


def test_a_huge_document_is_refused_unread(run, tmp_path):
    huge = tmp_path / "huge.txt"
    with huge.open("wb") as file:
        file.seek(1 << 30)  # a sparse file
        file.write(b"\xff")  # reading this far would be another error
    assert run("--file", str(huge)) == (1, "", f"keysift: {huge} has over 33,554,432 characters\n")


def test_logits_that_are_not_finite_give_no_answer(run, tmp_path):
    model = tiny_model("llama")
    model.model.norm.weight.data[0] = torch.nan
    status, out, err = run("--json", model=save(tmp_path / "nan", model))
    assert (status, out) == (1, "")
    assert "the largest logit = nan" in err


def test_a_comparison_that_is_not_finite_is_refused(run, monkeypatch):
    monkeypatch.setattr(generate, "_compare", lambda *args: {"kl_from_dense": torch.nan})
    status, out, err = run("--json", "--compare")
    assert (status, out) == (1, "")
    assert "kl_from_dense = nan" in err


def test_an_unsupported_model_is_refused_without_its_weights(run, tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=VOCABULARY))
    (save(tmp_path / "gpt2", model) / "model.safetensors").unlink()
    status, _, err = run(model=tmp_path / "gpt2")
    assert status == 1
    assert err.startswith("keysift: model is a GPT2LMHeadModel")
