"""The options of `keysift demo`, and its table."""

from typing import Annotated

import typer

from keysift.cli.devices import DeviceOption, choose_device, device_name
from keysift.cli.terminal import CommandError, JsonFlag, expect_finite, print_json, print_line, print_table, progress


def demo(
    context: Annotated[
        int | None,
        typer.Option(min=256, max=1 << 24, help="Tokens. By default 1,048,576 on a GPU, and 65,536 without."),
    ] = None,
    needles: Annotated[int, typer.Option(min=1, help="How many short passages to plant.")] = 32,
    k: Annotated[int, typer.Option("-k", "--k", min=1, max=1 << 18, help="How many tokens to attend to.")] = 2048,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find needles in a long synthetic context, and compare with dense attention."""
    from keysift.cli.demo.haystack import NEEDLE_TOKENS, Haystack

    where = choose_device(device)
    context = context or (1 << 20 if where.type == "cuda" else 1 << 16)
    if needles * NEEDLE_TOKENS > context:
        raise CommandError(f"{needles} needles of {NEEDLE_TOKENS} tokens do not fit in a context of {context}")
    with progress() as bar:
        bar.add_task("Filling the cache, compiling and timing", total=None)
        haystack = Haystack(context, needles, where)
        results = haystack.compare(min(k, context))  # more would only be padding
    for row in results:
        expect_finite(row, f"the {row['method']} method")

    setting = {"device": device_name(where), "context": context, "needles": needles, "k": k}
    if as_json:
        return print_json({**setting, "cache_bytes": haystack.cache_bytes, "results": results})
    print_line(f"{needles} needles of {NEEDLE_TOKENS} tokens lie among {context:,}, in shuffled pages.")
    print_line(f"The cache takes {haystack.cache_bytes / 2**20:,.0f} MiB on {setting['device']}.\n")
    print_table(
        "One decode step",
        ["method", "attends to", "needles found", "error against dense", "time", "speed-up"],
        [
            [
                row["method"],
                f"{row['tokens']:,}",
                f"{row['found']} of {needles}",
                f"{row['error']:.2%}",
                f"{row['us']:,.0f} us",
                f"{results[0]['us'] / row['us']:.1f}x",
            ]
            for row in results
        ],
    )
