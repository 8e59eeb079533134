"""`keysift generate`, on a tiny model in a folder."""

import json

import pytest
import torch
import transformers
from tiny_models import VOCABULARY, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers

from keysift.cli import generate, main
from keysift.hf import load_cache, patch, save_cache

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
    def run(*options, text=DOCUMENT, model=folder, prompts=("w70 w71",)):
        file = tmp_path / "[bold]document.txt"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        capsys.readouterr()
        arguments = ["--model", str(model), "--file", str(file), "--max-new-tokens", "5"]
        arguments += [part for prompt in prompts for part in ("--prompt", prompt)]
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
        ("w1", ["--prompt", "w2 " * 100], "with prompt 2 has 103 tokens"),
        ("w1", ["--cache", "absent/cache"], "there is no folder absent"),
        ("w1", ["--cache", "."], "not a regular file"),
    ],
    ids=[
        "context",
        "far past it",
        "budget",
        "empty",
        "encoding",
        "absent",
        "option",
        "prompt",
        "second prompt",
        "no folder",
        "folder",
    ],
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
    assert run("--cache", str(tmp_path / "cache"), model=tmp_path / "nan")[0] == 1
    assert not (tmp_path / "cache").exists()


def test_a_comparison_that_is_not_finite_is_refused(run, monkeypatch):
    monkeypatch.setattr(generate, "_compare", lambda *args: {"kl_from_dense": torch.nan})
    status, out, err = run("--json", "--compare")
    assert (status, out) == (1, "")
    assert "kl_from_dense = nan" in err


def test_an_unsupported_model_is_refused_without_its_weights(run, tmp_path):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(n_layer=1, hidden_size=16, vocab_size=VOCABULARY))
    (save(tmp_path / "bloom", model) / "model.safetensors").unlink()
    status, _, err = run(model=tmp_path / "bloom")
    assert status == 1
    assert err.startswith("keysift: model is a BloomForCausalLM")


PROMPTS = ("w70 w71", "w80", "w70 w72 w73")


def reports(result):
    status, out, err = result
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


@pytest.fixture
def widths(monkeypatch):
    """The number of tokens in each call of a loaded model."""
    widths, load_model = [], generate.load_model

    def load(*args):
        model = load_model(*args)
        model.get_input_embeddings().register_forward_hook(lambda _, ids, out: widths.append(out.shape[1]))
        return model

    monkeypatch.setattr(generate, "load_model", load)
    return widths


@pytest.mark.parametrize(("name", "template"), [("mistral", None), ("qwen4", "<s> {{ messages[0].content }} w0")])
def test_several_prompts_share_a_prefill_and_get_the_answers_that_they_would_alone(
    run, tmp_path, widths, name, template
):
    model, options = save(tmp_path / name, tiny_model(name), template=template), ("--json", "-k", "8")
    together = reports(run(*options, model=model, prompts=PROMPTS))
    shared = 60 + bool(template) - (not template)  # with no template, the shortest prompt needs one of the document's
    assert [width for width in widths if width > 5] == [shared]
    assert [report["cached_tokens"] for report in together] == [0, shared, shared]
    for prompt, report in zip(PROMPTS, reports(run(*options, "--compare", model=model, prompts=PROMPTS)), strict=True):
        (alone,) = reports(run(*options, "--compare", model=model, prompts=[prompt]))
        assert (report["prompt"], report["answer"]) == (prompt, alone["answer"])
        assert report["kl_from_dense"] == pytest.approx(alone["kl_from_dense"], abs=1e-4)


SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}


def test_a_recurrent_layer_does_not_forget_the_document(run, tmp_path):
    layers = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    config = transformers.JambaConfig(**SMALL, **layers, num_key_value_heads=2, initializer_range=0.2)
    model = save(tmp_path / "jamba", transformers.JambaForCausalLM(config))
    for report in reports(run("--json", "--compare", model=model, prompts=PROMPTS)):
        assert report["kl_from_dense"] < 1e-5


def test_answers_are_parted_by_an_empty_line(run):
    assert run(prompts=PROMPTS)[1] == "\n".join(run(prompts=[prompt])[1] for prompt in PROMPTS)


def test_a_second_run_reads_only_its_prompt(run, tmp_path, widths):
    cache = tmp_path / "cache"
    assert run("--cache", str(cache))[1] == run()[1]
    expected, written = run(prompts=["w80"])[1], cache.stat()
    widths.clear()
    _, out, err = run("--cache", str(cache), prompts=["w80"])
    assert (out, max(widths)) == (expected, 2)
    assert "prompt: 63 tokens (61 cached)" in err
    assert (cache.stat().st_ino, cache.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert load_cache(patch(tiny_model("llama", max_position_embeddings=CONTEXT)), cache).get_seq_length() == 61


@pytest.mark.parametrize("changed", ["document", "model", "options", "bytes"])
def test_a_cache_that_is_out_of_date_is_made_again(run, tmp_path, changed):
    network, cache = tiny_model("llama"), tmp_path / "[bold]cache"
    options, inputs = ["--json"], {"model": save(tmp_path / "model", network)}
    reports(run(*options, "--cache", str(cache), **inputs))
    if changed == "document":
        inputs["text"] = DOCUMENT.replace("w33", "w34")
    elif changed == "model":
        network.model.layers[0].mlp.up_proj.weight.data[5, 3] += 1
        save(tmp_path / "model", network)
    elif changed == "options":
        options += ["--kv-dtype", "int8"]
    else:
        whole = cache.read_bytes()
        cache.write_bytes(whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:])
    first, second = (run(*options, "--cache", str(cache), **inputs) for _ in range(2))
    assert (f"{cache} is damaged" if changed == "bytes" else f"the {changed} changed since {cache}") in first[2]
    assert [report["cached_tokens"] for report in reports(first) + reports(second)] == [0, 61]
    assert len({reports(each)[0]["answer"] for each in (first, second, run(*options, **inputs))}) == 1


@pytest.mark.parametrize("kind", ["text", "empty", "weights", "save_cache"])
def test_a_file_that_it_did_not_write_is_left_alone(run, folder, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(generate, "load_model", lambda *args: pytest.fail("the weights were loaded"))
    path = tmp_path / "precious"
    if kind == "save_cache":
        patch(tiny_model("llama"))(torch.tensor([[3, 4]]), past_key_values=(cache := transformers.DynamicCache()))
        save_cache(cache, path)
    else:
        path.write_bytes({"text": b"notes", "empty": b"", "weights": (folder / "model.safetensors").read_bytes()}[kind])
    before = path.read_bytes()
    status, out, err = run("--cache", str(path))
    assert (status, out, path.read_bytes()) == (1, "", before)
    assert err.endswith("; remove it or name another file\n")


@pytest.mark.gpu
@pytest.mark.unpoisoned
def test_prompts_and_a_cache_on_the_gpu(run, tmp_path, device):
    options = ("--json", "--device", str(device))
    first, second = (reports(run(*options, "--cache", str(tmp_path / "cache"), prompts=PROMPTS)) for _ in range(2))
    assert [report["cached_tokens"] for report in first + second] == [0, 61, 61, 61, 61, 61]
    assert [report["answer"] for report in first] == [report["answer"] for report in second]
