"""The options of `keysift eval`, and the settings that it tries."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from keysift.cli.activations.report import print_report
from keysift.cli.devices import DeviceOption, choose_device, device_name
from keysift.cli.files import expect_chart
from keysift.cli.terminal import CommandError, JsonFlag, expect_finite, print_json, progress

_BUDGETS = [128 << power for power in range(7)]
_BLOCK_SIZES = [16, 32, 64, 128]
_CANDIDATES_PER_K = (1, 2, 4)
_MAX_K = 1 << 18


def _hisa_settings(k: int, block_sizes: list[int], keep_first: int, keep_last: int) -> list[tuple[int, int]]:
    """Block sizes and counts that leave some blocks to choose, beside those that hold kept tokens."""
    settings = [(size, math.ceil(factor * k / size)) for size in block_sizes for factor in _CANDIDATES_PER_K]
    forced = {size: math.ceil(max(keep_first, 1) / size) + math.ceil(keep_last / size) + 1 for size in block_sizes}
    return [(size, count) for size, count in dict.fromkeys(settings) if count > forced[size]]


def evaluate(
    file: Annotated[Path, typer.Argument(help="What keysift capture wrote.")],
    k: Annotated[
        list[int] | None,
        typer.Option("-k", "--k", min=1, max=_MAX_K, help="A budget to try. By default 128 to 8192, in doublings."),
    ] = None,
    hisa_k: Annotated[
        int | None, typer.Option(min=1, max=_MAX_K, help="The budget for HISA and formats. By default the middle -k.")
    ] = None,
    block_size: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="A HISA block size to try. By default 16 to 128.")
    ] = None,
    keep_first: Annotated[int, typer.Option(min=0, help="Always select this many first tokens.")] = 4,
    keep_last: Annotated[int, typer.Option(min=0, help="Always select this many last tokens.")] = 64,
    target: Annotated[float, typer.Option(min=0, max=1, help="The attention mass that a budget should keep.")] = 0.95,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the budget, the selector and the store format that a model needs."""
    from keysift.cli.activations import metrics
    from keysift.cli.activations.file import load

    if math.isnan(target):  # it passes the range check, and every budget would meet it
        raise typer.BadParameter("nan is not a number.", param_hint="'--target'")
    if plot:
        expect_chart(plot)
    where, capture = choose_device(device), load(file)
    tokens, kept = min(len(layer.k) for layer in capture.layers.values()), keep_first + keep_last
    budgets = sorted(set(k or [budget for budget in _BUDGETS if kept <= budget < tokens]))
    if not budgets:
        raise CommandError(f"no default budget lies between the {kept} kept tokens and all {tokens}; pass -k")
    hisa_k = hisa_k or budgets[len(budgets) // 2]
    if (smallest := min(budgets[0], hisa_k)) < kept:
        raise CommandError(f"a budget of {smallest} cannot hold --keep-first + --keep-last, which is {kept}")
    settings = _hisa_settings(hisa_k, sorted(set(block_size or _BLOCK_SIZES)), keep_first, keep_last)

    report: dict[str, Any] = {"model": capture.model, "device": device_name(where), "tokens": tokens, "target": target}
    report |= {"exact": [], "hisa": [], "formats": [], "sketch": []}
    with progress() as bar:
        task = bar.add_task("Evaluating", total=len(capture.layers))
        for number, layer in capture.layers.items():
            judge = metrics.Judge(layer, where, keep_first, keep_last)
            formats = metrics.formats(math.gcd(layer.k.shape[2], layer.v.shape[2]))
            steps = [("exact", partial(judge.exact, budget)) for budget in budgets]
            if layer.k.shape[2] % 4 == 0:
                steps += [("sketch", partial(judge.sketch, budget)) for budget in budgets]
            steps += [("hisa", partial(judge.hisa, hisa_k, *setting)) for setting in settings]
            steps += [("formats", partial(judge.stored, hisa_k, *each)) for each in formats.items()]
            for section, step in steps:
                report[section].append({"layer": number, **step()})
                expect_finite(report[section][-1], f"layer {number} of {file}")
                bar.advance(task, 1 / len(steps))
    too_small = {row["k"] for row in report["exact"] if row["mass"] < target}
    report["budget"] = min(set(budgets) - too_small, default=None)

    (print_json if as_json else print_report)(report)
    if plot:
        from keysift.cli.activations.chart import draw

        draw(report, plot)
