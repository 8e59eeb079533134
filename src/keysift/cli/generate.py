"""`keysift generate`: a patched model answers questions about a long document."""

import copy
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
import typer

from keysift.arguments import MAX_K
from keysift.cli import kept_document
from keysift.cli.devices import DeviceOption, choose_device
from keysift.cli.files import read_text
from keysift.cli.models import MAX_CHARACTERS, Turn, context_of, load_model, load_skeleton, tokenize
from keysift.cli.terminal import CommandError, JsonFlag, errors, expect_finite, plain, print_json
from keysift.hf import cache_bytes, patch, versions


def _encode(tokenizer: Any, text: str) -> list[int]:
    """`text` as a user's turn. What looks like one of the model's special tokens in it stays ordinary text."""
    if not tokenizer.chat_template:
        return tokenizer.encode(text + "\n", split_special_tokens=True)
    turn = Turn.of(tokenizer)
    return turn.opening + turn.encode(text) + turn.closing


def _shared_tokens(document: list[int], turns: list[list[int]]) -> list[int]:
    """The start of the document's own turn that each of `turns` has too. Tokens may merge where the two part."""
    count = 0
    # Each keeps two tokens of its own, as a call with one would select where a prefill is dense.
    for token, *others in zip(document, *[turn[:-2] for turn in turns], strict=False):
        if any(other != token for other in others):
            break
        count += 1
    return document[:count]


def _finite_logits(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Greedy decoding would turn NaN into tokens."""
    expect_finite({"the largest logit": logits.max().item()}, "the model")
    return logits


def _document_cache(model: Any, tokens: list[int], path: Path | None, options: dict[str, Any]) -> tuple[Any, float]:
    """The cache of `tokens`, and the seconds of its prefill, which are 0 if it came from `path`."""
    digests = {} if path is None else kept_document.digests(model, tokens, options)
    if path is not None and (cache := kept_document.load(path, model, digests)) is not None:
        return cache, 0.0
    start, ids = time.perf_counter(), torch.tensor([tokens], device=model.device)
    result = _greedy(model, ids, 1)  # its check of the logits keeps NaN out of the file
    seconds = time.perf_counter() - start
    if path is not None:
        kept_document.save(path, result.past_key_values, digests)
    return result.past_key_values, seconds


def _greedy(model: Any, ids: torch.Tensor, most: int, past: Any = None, **options: Any) -> Any:
    if past is not None:
        options[versions.argument_names(type(model).forward)[1] or "past_key_values"] = past
    model.generation_config.cache_implementation = None
    return model.generate(
        ids,
        attention_mask=ids.new_ones(ids.shape),
        max_new_tokens=most,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        logits_processor=[_finite_logits],
        return_dict_in_generate=True,
        **options,
    )


class _Progress(NamedTuple):
    """What was done for a prompt before its own `generate`."""

    since: float
    shared_tokens: int
    prefill_seconds: float = 0.0  # of those; 0 if they come from the file or from an earlier prompt

    @property
    def cached_tokens(self) -> int:
        return 0 if self.prefill_seconds else self.shared_tokens


def _answer(
    model: Any,
    tokenizer: Any,
    tokens: list[int],
    most: int,
    progress: _Progress,
    *,
    past: Any,
    streams: bool,
    keeps_logits: bool,
) -> tuple[Any, dict]:
    """What `generate` returns, and the report on it."""
    from transformers import TextStreamer

    from keysift.hf.cache_layers import recurrent_layers

    times = []  # of the prompt, then of each token as it reaches the host

    class Streamer(TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            if streams:
                print(plain(text), end="\n" * stream_end, flush=True)

    start, ids = time.perf_counter(), torch.tensor([tokens], device=model.device)
    if past is not None and recurrent_layers(past):
        # Some, such as Jamba's, forget their state when they are given several tokens.
        for stop in range(progress.shared_tokens + 1, len(tokens)):
            _greedy(model, ids[:, :stop], 1, past)
    streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    result = _greedy(model, ids, most, past, streamer=streamer, output_logits=keeps_logits)
    prefill_seconds = progress.prefill_seconds + times[1] - start
    answer = result.sequences[0, ids.shape[1] :]
    return result, {
        "answer": tokenizer.decode(answer, skip_special_tokens=True),
        "prompt_tokens": ids.shape[1],
        "answer_tokens": len(answer),
        "cached_tokens": progress.cached_tokens,
        "first_token_seconds": times[1] - progress.since,
        "prefill_tokens_per_second": (len(tokens) - progress.cached_tokens) / prefill_seconds,
        "decode_tokens_per_second": (len(answer) - 1) / (times[-1] - times[1]) if len(answer) > 1 else None,
        "cache_bytes": cache_bytes(result.past_key_values),
    }


def _compare(model: Any, result: Any) -> dict[str, float]:
    """Runs the same tokens again, with attention to all of an unquantised cache."""
    sparse = torch.cat(result.logits).float().log_softmax(-1)
    logits = patch(model, k=MAX_K)(result.sequences[:, :-1], logits_to_keep=len(sparse), use_cache=False).logits
    dense = logits[0].float().log_softmax(-1)
    return {
        "kl_from_dense": max((dense.exp() * (dense - sparse)).sum(-1).mean().item(), 0.0),
        "same_top_token": (dense.argmax(-1) == sparse.argmax(-1)).float().mean().item(),
    }


def _summary(report: dict[str, Any]) -> str:
    rate = report["decode_tokens_per_second"]
    cached = f" ({report['cached_tokens']} cached)" if report["cached_tokens"] else ""
    return (
        f"\nprompt: {report['prompt_tokens']} tokens{cached}, {report['prefill_tokens_per_second']:.0f} tokens/s\n"
        f"first token: after {report['first_token_seconds']:.2f} s\n"
        f"answer: {report['answer_tokens']} tokens{'' if rate is None else f', {rate:.1f} tokens/s'}\n"
        f"cache: {report['cache_bytes'] / 2**20:.1f} MiB"
    )


def generate(
    model: Annotated[str, typer.Option(help="A model's name on the Hugging Face hub, or its folder.")],
    file: Annotated[Path, typer.Option(help="The document, as UTF-8 text.")],
    prompts: Annotated[list[str], typer.Option("--prompt", help="What to ask about it. Several share one prefill.")],
    selector: Annotated[
        Literal["exact", "sketch", "hisa"],
        typer.Option(help="sketch is for models with no indexer. hisa is hierarchical."),
    ] = "exact",
    k: Annotated[
        int | None,
        typer.Option("-k", "--k", min=1, help="Tokens to attend to. By default as in keysift.hf.patch."),
    ] = None,
    kv_dtype: Annotated[
        Literal["int8", "fp8", "float16", "bfloat16"] | None,
        typer.Option(help="The cache's format. By default the model's."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also report KL from dense attention and top-token agreement.")
    ] = False,
    cache: Annotated[Path | None, typer.Option(help="A file that keeps the document's prefill for later runs.")] = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Stream a model's greedy answers about a long document, with sparse attention."""
    document = read_text(file, MAX_CHARACTERS + 1)
    if len(document) > MAX_CHARACTERS:
        raise CommandError(f"{file} has over {MAX_CHARACTERS:,} characters")
    if not (document := document.strip()):
        raise CommandError(f"{file} has no text")
    if any(prompt.encode(errors="replace").decode() != prompt for prompt in prompts):
        raise CommandError("--prompt is not UTF-8 text")
    if cache is not None:
        kept_document.saved_digests(cache)

    where = choose_device(device)
    options: dict[str, Any] = {"selector": selector, "k": k, "kv_dtype": kv_dtype}
    skeleton, tokenizer = load_skeleton(model)
    try:
        patch(skeleton, **options)
    except NotImplementedError as error:
        raise CommandError(str(error)) from None
    encode = partial(_encode, tokenizer)
    names = ["the prompt"] if len(prompts) == 1 else [f"prompt {number + 1}" for number in range(len(prompts))]
    turns = [
        tokenize(skeleton, encode, f"{document}\n\n{prompt}", f"{file} with {name}")
        for prompt, name in zip(prompts, names, strict=True)
    ]
    shared = _shared_tokens(encode(document), turns) if cache is not None or len(prompts) > 1 else []
    network = patch(load_model(model, where), **options)

    since = time.perf_counter()
    past, seconds = _document_cache(network, shared, cache, options) if shared else (None, 0.0)
    progress = _Progress(since, len(shared), seconds)
    for number, (prompt, tokens) in enumerate(zip(prompts, turns, strict=True), 1):
        room = context_of(network) - len(tokens) + 1
        # Each continues a copy, as a crop could not bring back a window's old pages or a recurrent state.
        result, report = _answer(
            network,
            tokenizer,
            tokens,
            min(max_new_tokens, room),
            progress,
            streams=not as_json,
            keeps_logits=compare,
            past=past if number == len(prompts) else copy.deepcopy(past),
        )
        if not as_json:
            errors.print(_summary(report))
        if report["answer_tokens"] == room < max_new_tokens:
            errors.print("the answer stops at the end of the model's context")
        if compare:
            report |= _compare(network, result)
            expect_finite(report, "--compare")
            patch(network, **options)
        if as_json:
            print_json({"prompt": prompt, **report})
        elif compare:
            errors.print(
                f"KL from dense: {report['kl_from_dense']:.4f}\nsame top token: {report['same_top_token']:.1%}"
            )
        if number < len(prompts) and not as_json:
            print(flush=True)
        del result  # frees this prompt's cache before the next copy
        progress = _Progress(time.perf_counter(), len(shared))
