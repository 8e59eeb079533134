"""The suites, in the order in which they run."""

from collections.abc import Sequence

from keysift.cli.terminal import CommandError
from keysift_bench.suites import (
    adapters,
    attention,
    costs,
    edges,
    host,
    layers,
    minimax,
    prefixes,
    ranking,
    selection,
    sketches,
    sweep,
    training,
    v4,
)
from keysift_bench.workload import Sizes, Workload

SUITES = {
    "scan": ranking.scan,
    "topk": ranking.topk,
    "scores": selection.scores,
    "select": selection.select,
    "hisa": selection.hisa,
    "qsa": selection.qsa,
    "gqa": attention.gqa,
    "dense": attention.dense,
    "mla": attention.mla,
    "prefix": prefixes.prefixes,
    "v4": v4.attention,
    "minimax": minimax.layer,
    "invariant": costs.invariant,
    "llama": layers.llama,
    "sketch": sketches.steps,
    "layer": layers.layer,
    "compat": adapters.adapters,
    "training": training.training,
    "sweep": sweep.sweep,
    "edges": edges.edges,
    "host": host.host,
    "compile": costs.first_calls,
}
_ON_REQUEST = ("sketch", "training", "sweep", "edges", "compile")


def workloads(suites: Sequence[str], match: Sequence[str], small: bool, seed: int = 0) -> list[tuple[str, Workload]]:
    """The chosen workloads, each with its suite's name."""
    for suite in suites:
        if suite not in SUITES:
            raise CommandError(f"there is no suite {suite!r}; the suites are {', '.join(SUITES)}")
    chosen = [suite for suite in SUITES if (suite in suites if suites else suite not in _ON_REQUEST)]
    every = [(suite, workload) for suite in chosen for workload in SUITES[suite](Sizes(small, seed))]
    return [(suite, each) for suite, each in every if any(text in each.name for text in match or [""])]
