"""The chart of a run: time against context for `layer`, or else the sweep's ratios, or else each workload's ratio."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from keysift.cli.drawing import drawing
from keysift.cli.terminal import CommandError, plain
from keysift_bench.launch import Record
from keysift_bench.shapes import KINDS
from keysift_bench.workload import short

_STYLES: dict[str, dict[str, Any]] = {
    "keysift": {"color": "#0b62a4", "marker": "o", "linewidth": 2.2, "zorder": 3},
    "keysift HISA": {"color": "#1a9e77", "marker": "s", "linewidth": 2.2, "zorder": 3},
    "keysift dense": {"color": "#8a8a8a", "marker": "x", "linestyle": ":"},
    "DeepGEMM + SGLang + FlashMLA": {"color": "#7b3294", "marker": "v", "linestyle": "--"},
}
_KIND_STYLES = dict(zip(KINDS, (("#0b62a4", "o"), ("#1a9e77", "s"), ("#7b3294", "v"), ("#d95f02", "^")), strict=True))
_PEER_STYLE: dict[str, Any] = {"color": "#d95f02", "marker": "^", "linestyle": "--"}


def _panel(axes: Axes, title: str, lines: dict[str, list[tuple[int, float]]]) -> None:
    for name, points in lines.items():
        axes.loglog(*zip(*sorted(points), strict=True), label=plain(name), **_STYLES.get(name, _PEER_STYLE))
    contexts = sorted({context for points in lines.values() for context, _ in points})
    axes.set_xticks(contexts, map(short, contexts))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set(title=plain(title), xlabel="context, tokens", ylabel="ms")
    axes.grid(alpha=0.25)


def _layers(records: list[Record], devices: str, path: Path) -> None:
    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for call in record["calls"]:
            if "us" in call:
                panels[record["group"]][call["name"]].append((record["context"], call["us"] / 1e3))
    height = min(len(panels), 2)
    width = -(-len(panels) // height)
    with drawing(path, max(3.7 * width, 8), 2.9 * height + 0.8) as figure:
        figure.suptitle(f"Selection plus attention in one layer, on {devices}")
        for number, panel in enumerate(panels.items()):
            _panel(figure.add_subplot(height, width, number % height * width + number // height + 1), *panel)
        lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
        figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)


def _operation(axes: Axes, operation: str, records: list[Record]) -> None:
    for kind, (color, marker) in _KIND_STYLES.items():
        points = [(r["calls"][0]["us"] * r["ratio"], r["ratio"]) for r in records if r["kind"] == kind]
        axes.scatter([us for us, _ in points], [ratio for _, ratio in points], c=color, marker=marker, label=kind)
    ratios = [record["ratio"] for record in records]
    title = f"{plain(operation)}\nmean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"
    axes.set(title=title, xscale="log", yscale="log", xlabel="the best peer's time, us")
    axes.set_ylim(min(*ratios, 0.55) / 1.15, max(*ratios, 1.8) * 1.15)
    axes.axhline(1, color="black", linewidth=0.8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    least, most = axes.dataLim.intervalx
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 30 * least else (1,)))
    axes.yaxis.set_major_locator(LogLocator(base=2))
    axes.minorticks_off()
    axes.grid(alpha=0.25)


def _sweep(records: list[Record], devices: str, path: Path) -> None:
    operations: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        operations[record["group"]].append(record)
    width = min(len(operations), 4)
    height = -(-len(operations) // width)
    with drawing(path, max(3.2 * width, 8), 3 * height + 0.8) as figure:
        figure.suptitle(f"The best peer's time over keysift's, on {devices}")
        for number, operation in enumerate(operations.items(), 1):
            _operation(figure.add_subplot(height, width, number), *operation)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)


def _ratios(records: list[Record], devices: str, path: Path) -> None:
    places = range(len(records))
    with drawing(path, 9, 1.3 + 0.24 * len(records)) as figure:
        axes = figure.add_subplot()
        bars = axes.barh(places, [record["ratio"] for record in records], color=_STYLES["keysift"]["color"])
        axes.set_yticks(places, [plain(f"{record['suite']}: {record['workload']}") for record in records])
        axes.bar_label(bars, fmt="%.2fx", padding=2)
        axes.axvline(1, color=_PEER_STYLE["color"])
        axes.set(title=devices, xlabel="the fastest peer's time over keysift's", ylim=(len(records) - 0.4, -0.6))


def draw(records: list[Record], path: Path) -> None:
    layers = [r for r in records if r.get("context") and any("us" in call for call in r.get("calls", ()))]
    ratios = [record for record in records if "ratio" in record]
    if not layers and not ratios:
        raise CommandError("there is nothing to plot: that takes times from the layer suite, or from a peer")
    devices = ", ".join(dict.fromkeys(plain(record["device"]) for record in records if "device" in record))
    drawn = [record for record in ratios if record.get("kind") in KINDS]
    (_layers if layers else _sweep if drawn else _ratios)(layers or drawn or ratios, devices, path)
