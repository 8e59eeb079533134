"""The results of `keysift eval` as a chart."""

from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes

from keysift.cli.activations.report import Figures, grouped
from keysift.cli.drawing import drawing
from keysift.cli.terminal import plain

_MOST_LABELS = 8


def _panel(axes: Axes, title: str, xlabel: str, lines: dict[str, dict[int, float]]) -> None:
    for label, points in lines.items():
        axes.semilogx(list(points), list(points.values()), marker="o", label=label)
    ticks = sorted({x for points in lines.values() for x in points})
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:.1%}")
    axes.set(title=title, xlabel=xlabel)
    axes.grid(alpha=0.25)
    if len(lines) <= _MOST_LABELS:
        axes.legend(frameon=False)


def _by_block_size(rows: list[Figures], name: str) -> dict[str, dict[int, float]]:
    lines: dict[str, dict[int, float]] = {}
    for (size, count), layers in grouped(rows, "block_size", "block_topk").items():
        lines.setdefault(f"blocks of {size}", {})[size * count] = fmean(row[name] for row in layers)
    return lines


def draw(report: Figures, path: Path) -> None:
    layers = grouped(report["exact"], "layer")
    exact = {f"layer {number}": {row["k"]: row["mass"] for row in rows} for (number,), rows in layers.items()}
    panels = [("Exact: attention mass kept", "k", exact)]
    if budgets := grouped(report["sketch"], "k"):
        lines = {
            label: {k: fmean(row[name] for row in rows) for (k,), rows in budgets.items()}
            for label, name in (("from the keys", "keys_mass"), ("from a 2-bit sketch", "mass"))
        }
        panels.append(("mass_select: mass kept", "k", lines))
    if hisa := report["hisa"]:
        for name, title in (("recall", "recall"), ("mass", "mass kept")):
            panels.append((f"HISA, k = {hisa[0]['k']}: {title}", "tokens in kept blocks", _by_block_size(hisa, name)))
    with drawing(path, max(3.8 * len(panels), 6), 3.7) as figure:
        figure.suptitle(plain(f"{report['model']}, {report['tokens']:,} tokens"))
        for number, panel in enumerate(panels, 1):
            _panel(figure.add_subplot(1, len(panels), number), *panel)
