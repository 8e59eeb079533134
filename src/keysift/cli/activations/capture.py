"""The options of `keysift capture`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from keysift.cli.devices import DeviceOption, choose_device
from keysift.cli.files import expect_destination, read_text
from keysift.cli.models import MAX_CHARACTERS, load_model, load_skeleton, tokenize
from keysift.cli.terminal import CommandError, JsonFlag, print_json, print_line, progress


def capture(
    model: Annotated[str, typer.Option(help="A model's name on the Hugging Face hub, or its folder.")],
    text: Annotated[Path, typer.Option(help="A UTF-8 text for the model to read.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")],
    layers: Annotated[str | None, typer.Option(help="Such as 2,15,27, or 'all'. By default three, spread out.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Read only the text's first tokens.")] = None,
    queries: Annotated[int, typer.Option(min=1, help="Keep the queries of this many last tokens.")] = 256,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Save a model's real queries, keys and values, for keysift eval."""
    expect_destination(output)
    content = read_text(text, MAX_CHARACTERS + 1)
    if len(content) > MAX_CHARACTERS and not tokens:
        raise CommandError(f"{text} has over {MAX_CHARACTERS:,} characters; pass --tokens")
    if not content.strip():
        raise CommandError(f"{text} is empty")
    if output.exists() and output.samefile(text):
        raise CommandError(f"--output is {output}, which would replace the text")
    where = choose_device(device)
    skeleton, tokenizer = load_skeleton(model)

    from keysift.cli.activations import file, recorder

    numbers = recorder.choose_layers(skeleton, layers)
    encode = partial(tokenizer.encode, split_special_tokens=True)
    ids = tokenize(skeleton, encode, content, f"{text} (which --tokens can shorten)", tokens)
    network = load_model(model, where)
    with progress() as bar:
        task = bar.add_task(f"Reading {len(ids):,} tokens", total=numbers[-1])
        recorded = recorder.record(network, ids, numbers, queries, lambda: bar.advance(task))
    file.save(output, file.Capture(model, recorded))

    queries, size = min(queries, len(ids)), output.stat().st_size
    if as_json:
        print_json({"file": str(output), "bytes": size, "layers": numbers, "tokens": len(ids), "queries": queries})
    else:
        listed = ", ".join(map(str, numbers))
        print_line(f"Wrote {output} ({size / 1e6:,.1f} MB): layers {listed}; {len(ids):,} tokens; {queries:,} queries.")
