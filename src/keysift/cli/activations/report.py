"""The results of `keysift eval` as tables."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from keysift.cli.terminal import print_line, print_table

Figures = dict[str, Any]


def grouped(rows: list[Figures], *names: str) -> dict[tuple[Any, ...], list[Figures]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    return groups


def _mean(rows: list[Figures], name: str, digits: int = 1) -> str:
    return f"{fmean(row[name] for row in rows):.{digits}%}"


def _recall(rows: list[Figures]) -> tuple[str, str]:
    return _mean(rows, "recall"), f"{min(row['recall'] for row in rows):.1%}"


def _time(rows: list[Figures]) -> str:
    return f"{sum(row['us'] for row in rows) / sum(row['dense_us'] for row in rows):.2f}x"


def print_report(report: Figures) -> None:
    print_line(f"{report['model']}, {report['tokens']:,} tokens, on {report['device']}\n")
    print_table(
        "Exact selection (time: one decode step, over dense attention's)",
        ["layer", "k", "mass kept", "worst head", "output error", "time"],
        [
            [*key, _mean(rows, "mass"), _mean(rows, "worst_head_mass"), _mean(rows, "error"), _time(rows)]
            for key, rows in grouped(report["exact"], "layer", "k").items()
        ],
    )
    if report["sketch"]:
        print_table(
            "mass_select on a 2-bit sketch, averaged over layers (recall: of mass_select on the keys)",
            ["k", "recall", "worst layer", "mass kept", "with the keys", "output error", "time"],
            [
                [*key, *_recall(rows), *(_mean(rows, name) for name in ("mass", "keys_mass", "error")), _time(rows)]
                for key, rows in grouped(report["sketch"], "k").items()
            ],
            labels=0,
        )
    if report["hisa"]:
        print_table(
            f"HISA at k = {report['hisa'][0]['k']}, averaged over layers (recall: of the exact selection)",
            ["block size", "blocks", "recall", "worst layer", "mass kept", "output error", "time"],
            [
                [*key, *_recall(rows), _mean(rows, "mass"), _mean(rows, "error"), _time(rows)]
                for key, rows in grouped(report["hisa"], "block_size", "block_topk").items()
            ],
            labels=0,
        )
    print_table(
        f"Store formats, averaged over layers (recall: at k = {report['formats'][0]['k']})",
        ["format", "key error", "value error", "dense output error", "recall"],
        [
            [*key, *(_mean(rows, name, 2) for name in ("key_error", "value_error", "error", "recall"))]
            for key, rows in grouped(report["formats"], "format").items()
        ],
    )
    goal = f"keeps {report['target'] * 100:g}% of the attention mass in every layer"
    if report["budget"] is None:
        print_line(f"None of these budgets {goal}; try a larger -k.")
    else:
        print_line(f"k = {report['budget']} is the smallest of these budgets that {goal}.")
