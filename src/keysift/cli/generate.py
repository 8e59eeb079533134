"""`keysift generate`: a patched model answers a question about a long document."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from keysift.cli.devices import DeviceOption, choose_device
from keysift.cli.files import read_text
from keysift.cli.models import MAX_CHARACTERS, load_model, load_skeleton, tokenize
from keysift.cli.terminal import CommandError, JsonFlag, errors, expect_finite, plain, print_json
from keysift.hf import cache_bytes, patch

_EVERY_TOKEN = 1 << 20


def _encode(tokenizer: Any, text: str) -> list[int]:
    """`text` as a user's turn. What looks like one of the model's special tokens in it stays ordinary text."""
    if not tokenizer.chat_template:
        return tokenizer.encode(text + "\n", split_special_tokens=True)
    turn = [{"role": "user", "content": "\0"}]
    before, _, after = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True).partition("\0")
    return [
        token
        for part, is_users in ((before, False), (text, True), (after, False))
        for token in tokenizer.encode(part, add_special_tokens=False, split_special_tokens=is_users)
    ]


def _finite_logits(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Greedy decoding would turn NaN into tokens."""
    expect_finite({"the largest logit": logits.max().item()}, "the model")
    return logits


def _answer(model: Any, tokenizer: Any, ids: Any, most: int, *, streams: bool, keeps_logits: bool) -> tuple[Any, dict]:
    """What `generate` returns, and the report on it."""
    from transformers import TextStreamer

    times = []  # of the prompt, then of each token as it reaches the host

    class Streamer(TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            if streams:
                print(plain(text), end="\n" * stream_end, flush=True)

    model.generation_config.cache_implementation = None
    result = model.generate(
        ids,
        attention_mask=ids.new_ones(ids.shape),
        max_new_tokens=most,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        logits_processor=[_finite_logits],
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        return_dict_in_generate=True,
        output_logits=keeps_logits,
    )
    answer = result.sequences[0, ids.shape[1] :]
    return result, {
        "answer": tokenizer.decode(answer, skip_special_tokens=True),
        "prompt_tokens": ids.shape[1],
        "answer_tokens": len(answer),
        "prefill_tokens_per_second": ids.shape[1] / (times[1] - times[0]),
        "decode_tokens_per_second": (len(answer) - 1) / (times[-1] - times[1]) if len(answer) > 1 else None,
        "cache_bytes": cache_bytes(result.past_key_values),
    }


def _compare(model: Any, result: Any) -> dict[str, float]:
    """Runs the same tokens again, with attention to all of an unquantised cache."""
    sparse = torch.cat(result.logits).float().log_softmax(-1)
    logits = patch(model, k=_EVERY_TOKEN)(result.sequences[:, :-1], logits_to_keep=len(sparse), use_cache=False).logits
    dense = logits[0].float().log_softmax(-1)
    return {
        "kl_from_dense": max((dense.exp() * (dense - sparse)).sum(-1).mean().item(), 0.0),
        "same_top_token": (dense.argmax(-1) == sparse.argmax(-1)).float().mean().item(),
    }


def _summary(report: dict[str, Any]) -> str:
    rate = report["decode_tokens_per_second"]
    return (
        f"\nprompt: {report['prompt_tokens']} tokens, {report['prefill_tokens_per_second']:.0f} tokens/s\n"
        f"answer: {report['answer_tokens']} tokens{'' if rate is None else f', {rate:.1f} tokens/s'}\n"
        f"cache: {report['cache_bytes'] / 2**20:.1f} MiB"
    )


def generate(
    model: Annotated[str, typer.Option(help="A model's name on the Hugging Face hub, or its folder.")],
    file: Annotated[Path, typer.Option(help="The document, as UTF-8 text.")],
    prompt: Annotated[str, typer.Option(help="What to ask about it.")],
    selector: Annotated[Literal["exact", "hisa"], typer.Option(help="hisa is hierarchical and approximate.")] = "exact",
    k: Annotated[
        int | None,
        typer.Option("-k", "--k", min=1, help="Tokens to attend to. By default the indexer's number, or else 2048."),
    ] = None,
    kv_dtype: Annotated[
        Literal["int8", "fp8", "float16", "bfloat16"] | None,
        typer.Option(help="The cache's format. By default the model's."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also report KL from dense attention and top-token agreement.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Stream a model's greedy answer about a long document, with sparse attention."""
    document = read_text(file, MAX_CHARACTERS + 1)
    if len(document) > MAX_CHARACTERS:
        raise CommandError(f"{file} has over {MAX_CHARACTERS:,} characters")
    if not (document := document.strip()):
        raise CommandError(f"{file} has no text")
    if prompt.encode(errors="replace").decode() != prompt:
        raise CommandError("--prompt is not UTF-8 text")

    where = choose_device(device)
    skeleton, tokenizer = load_skeleton(model)
    try:
        patch(skeleton, selector=selector, k=k, kv_dtype=kv_dtype)
    except NotImplementedError as error:
        raise CommandError(str(error)) from None
    tokens = tokenize(skeleton, partial(_encode, tokenizer), f"{document}\n\n{prompt}", f"{file} with the prompt")
    network = patch(load_model(model, where), selector=selector, k=k, kv_dtype=kv_dtype)
    room = network.config.get_text_config().max_position_embeddings - len(tokens) + 1

    ids = torch.tensor([tokens], device=network.device)
    result, report = _answer(
        network, tokenizer, ids, min(max_new_tokens, room), streams=not as_json, keeps_logits=compare
    )
    if not as_json:
        errors.print(_summary(report))
    if report["answer_tokens"] == room < max_new_tokens:
        errors.print("the answer stops at the end of the model's context")
    if compare:
        report |= _compare(network, result)
        expect_finite(report, "--compare")
    if as_json:
        print_json(report)
    elif compare:
        errors.print(f"KL from dense: {report['kl_from_dense']:.4f}\nsame top token: {report['same_top_token']:.1%}")
