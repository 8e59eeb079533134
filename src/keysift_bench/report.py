"""Records as tables, printed a row at a time so that an interrupted run loses nothing."""

import re
import statistics
from collections import defaultdict

from keysift.cli.terminal import print_line
from keysift_bench.launch import Record

# Each column's title and width. The first and the last are text.
_TIMES = {"workload": 44, "us": 9, "peer us": 9, "ratio": 6, "floor": 5, "scratch MiB": 11, "host us": 7, "beside": 0}
_SUMMARY = {"operation": 29, "shapes": 6, "geometric mean": 14, "worst": 6, "at": 0}
_DRAWN_SUITES = ("sweep", "edges")
_DRAWN_NAME_WIDTH = 88
_FIRST_CALLS = {"workload": 44, "first call s": 12, "cached s": 8, "notes": 0}


def failure(record: Record) -> str | None:
    """Why keysift has no result for this workload. A peer's trouble is not a failure."""
    wrong = [f"{c['name']}: {c['error']}" for c in record.get("calls", ()) if "error" in c and not c["peer"]]
    return record.get("error") or "; ".join(wrong) or None


def _number(value: float | None, pattern: str, unit: float = 1) -> str:
    return "" if value is None else pattern.format(value / unit)


def _us(value: float | None) -> str:
    return _number(value, "{:,.1f}" if value is None or value < 1000 else "{:,.0f}")


def _beside(call: Record) -> str:
    if "missing" in call or "error" in call:
        return f"{call['name']}: {'missing' if 'missing' in call else call['error'][:120]}"
    scratch = f", {call['scratch_bytes'] / 2**20:,.0f} MiB" if (call.get("scratch_bytes") or 0) >= 2**20 else ""
    outcome = f"{_us(call['us'])} us{scratch}" if "us" in call else "ran"
    return f"{call['name']} {outcome}{', with ANOTHER RESULT' if call.get('disagrees') else ''}"


def _cells(record: Record, timed: bool) -> list[str]:
    ours, *others = record.get("calls") or [{}]
    notes = [f"FAILED {reason}"] if (reason := failure(record)) else []
    notes += [_beside(call) for call in others if call["peer"] or "error" not in call]
    if timed:
        figures = [
            _us(ours.get("us")),
            _us(min((call["us"] for call in others if call["peer"] and "us" in call), default=None)),
            _number(record.get("ratio"), "{:.2f}x"),
            _number(record.get("floor_share"), "{:.0%}"),
            _number(ours.get("scratch_bytes"), "{:,.1f}", 2**20),
            _number(ours.get("host_us"), "{:,.0f}"),
        ]
    else:
        figures = [_number(ours.get(name), "{:.2f}") for name in ("first_call_s", "cached_first_call_s")]
    return [record["workload"], *figures, "; ".join(notes)]


def _summary(operation: str, records: list[Record]) -> list[str]:
    """A mean that leaves out a row or a peer flatters keysift, so those are counted."""
    rated = [record for record in records if "ratio" in record]
    worst = min(rated, key=lambda record: record["ratio"])
    peers = [[call for call in record.get("calls", ()) if call["peer"]] for record in records]
    counts = {
        "lost": sum(record["ratio"] < 1 for record in rated),
        "with no ratio": len(records) - len(rated),
        "lacking a peer": sum(any("us" not in call for call in calls) for calls in peers),
        "where a peer disagrees": sum(any("disagrees" in call for call in calls) for calls in peers),
    }
    notes = [
        worst["workload"].removeprefix(f"{operation} "),
        *(f"{count} {words}" for words, count in counts.items() if count),
    ]
    mean = statistics.geometric_mean(record["ratio"] for record in rated)
    return [operation, str(len(rated)), f"{mean:.2f}x", f"{worst['ratio']:.2f}x", "; ".join(notes)]


def _setting(record: Record) -> str:
    text = f"{record['device']}, keysift {record['keysift']}, torch {record['torch']}."
    if rates := record["ceilings"]:
        text += (
            f" Ceilings: memory {rates['read_bytes'] / 1e3:,.0f} GB/s,"
            f" bf16 {rates['bf16_flops'] / 1e6:,.0f} TFLOPS, fp8 {rates['fp8_flops'] / 1e6:,.0f} TFLOPS."
        )
    return text


def identity(record: Record) -> str:
    """What a later record of the same thing shares. It raises if the record cannot be shown."""
    if "device" in record:
        _setting(record)
        return record["device"]
    return f"{record['suite']}: {_cells(record, timed=True)[0]}"


class Printer:
    """A table for each suite, with the geometric means of its groups below it."""

    def __init__(self) -> None:
        self._table: tuple[str, bool] | None = None
        self._device: str | None = None
        self._groups: dict[str, list[Record]] = defaultdict(list)

    def add(self, record: Record) -> None:
        if "device" in record:
            if record["device"] != self._device:  # a worker that takes over goes on with the same table
                self.finish()
                print_line(_setting(record))
            self._device = record["device"]
            return
        calls = record.get("calls", ())
        timed = any("us" in call for call in calls) if calls and not failure(record) else None
        if timed is None:  # a failure fits either kind of table
            timed = self._table[1] if self._table else True
        columns = _TIMES if timed else _FIRST_CALLS
        if record["suite"] in _DRAWN_SUITES:
            columns = columns | {"workload": _DRAWN_NAME_WIDTH}
        if self._table != (record["suite"], timed):
            self.finish()
            self._table = (record["suite"], timed)
            self._heading(record["suite"], columns)
        self._row(_cells(record, timed), columns)
        if record.get("group"):
            self._groups[record["group"]].append(record)

    def finish(self) -> None:
        groups = {group: [r["ratio"] for r in records if "ratio" in r] for group, records in self._groups.items()}
        means = [
            f"{group} {statistics.geometric_mean(ratios):.2f}x ({len(ratios)} workloads)"
            for group, ratios in groups.items()
            if len(ratios) > 1
        ]
        if self._table and self._table[0] in _DRAWN_SUITES and any(groups.values()):
            self._heading(f"{self._table[0]}, by operation", _SUMMARY)
            for operation in filter(groups.get, groups):
                self._row(_summary(operation, self._groups[operation]), _SUMMARY)
        elif means:
            print_line(f"\nGeometric mean of the ratios: {'; '.join(means)}.")
        self._table = None
        self._groups.clear()

    def _heading(self, suite: str, columns: dict[str, int]) -> None:
        print_line("")
        self._row([suite, *list(columns)[1:]], columns, "bold")

    def _row(self, cells: list[str], columns: dict[str, int], style: str | None = None) -> None:
        first, *widths = columns.values()
        padded = [cells[0].ljust(first), *map(str.rjust, cells[1:], widths)]
        print_line("  ".join(padded).rstrip(), style)


class MarkdownPrinter(Printer):
    def _heading(self, suite: str, columns: dict[str, int]) -> None:
        print_line(f"\n### {suite}\n")
        self._row(list(columns), columns)
        print_line("| --- |" + " ---: |" * (len(columns) - 2) + " --- |")

    def _row(self, cells: list[str], columns: dict[str, int], style: str | None = None) -> None:
        escaped = [re.sub(r"([|<*`\[\\])", r"\\\1", cell) for cell in cells]
        print_line(f"| {' | '.join(escaped)} |")
