"""The chart of a run: time against context for the `layer` suite or, without that, each workload's ratio."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from keysift.cli.bench.launch import Record
from keysift.cli.bench.workload import short
from keysift.cli.files import replacing
from keysift.cli.terminal import CommandError, plain

_STYLES: dict[str, dict[str, Any]] = {
    "keysift": {"color": "#0b62a4", "marker": "o", "linewidth": 2.2, "zorder": 3},
    "keysift HISA": {"color": "#1a9e77", "marker": "s", "linewidth": 2.2, "zorder": 3},
    "keysift dense": {"color": "#8a8a8a", "marker": "x", "linestyle": ":"},
}
_PEER_STYLE: dict[str, Any] = {"color": "#d95f02", "marker": "^", "linestyle": "--"}


def _layers(records: list[Record]) -> Figure:
    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for call in record["calls"]:
            if "us" in call:
                panels[record["group"]][call["name"]].append((record["context"], call["us"] / 1e3))
    height = min(len(panels), 2)
    width = -(-len(panels) // height)
    figure = Figure(figsize=(max(3.7 * width, 7), 2.9 * height + 0.8), layout="constrained")
    handles = {}
    for number, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(height, width, number % height * width + number // height + 1)
        for name, points in lines.items():
            (handles[plain(name)],) = axes.loglog(*zip(*sorted(points), strict=True), **_STYLES.get(name, _PEER_STYLE))
        contexts = sorted({context for points in lines.values() for context, _ in points})
        axes.set_xticks(contexts, map(short, contexts))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set(title=plain(title), xlabel="context, tokens", ylabel="ms")
        axes.grid(alpha=0.25, which="both")
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _ratios(records: list[Record]) -> Figure:
    figure = Figure(figsize=(9, 1.3 + 0.24 * len(records)), layout="constrained")
    axes = figure.add_subplot()
    bars = axes.barh(range(len(records)), [record["ratio"] for record in records], color=_STYLES["keysift"]["color"])
    axes.set_yticks(range(len(records)), [plain(f"{record['suite']}: {record['workload']}") for record in records])
    axes.bar_label(bars, fmt="%.2fx", padding=2)
    axes.axvline(1, color=_PEER_STYLE["color"])
    axes.set(xlabel="the fastest peer's time over keysift's", ylim=(len(records) - 0.4, -0.6))
    return figure


def draw(records: list[Record], path: Path) -> None:
    layers = [r for r in records if r.get("context") and any("us" in call for call in r.get("calls", ()))]
    ratios = [record for record in records if "ratio" in record]
    if not layers and not ratios:
        raise CommandError("there is nothing to plot: that takes times from the layer suite, or from a peer")
    devices = ", ".join(dict.fromkeys(plain(record["device"]) for record in records if "device" in record))
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = _layers(layers) if layers else _ratios(ratios)
        figure.suptitle(f"Selection plus attention in one layer, on {devices}" if layers else devices)
        with replacing(path) as draft:
            figure.savefig(draft, dpi=130)
