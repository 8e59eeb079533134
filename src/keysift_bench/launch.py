"""Runs workloads in worker processes, and yields their records as they come."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from keysift.cli.terminal import CommandError

Record = dict[str, Any]
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH")  # the tuned kernels are kept in Triton's cache


class Request(NamedTuple):
    """Workloads `first` to `stop` of those that `suites`, `match` and `seed` choose."""

    suites: Sequence[str]
    match: Sequence[str]
    small: bool
    timed: bool
    timeout: int
    peers: bool = True
    seed: int = 0
    first: int = 0
    stop: int = 0
    prebuild: bool = False
    barred: Sequence[Record] = ()  # peers that ended a worker: the suite, the group, the `peer` and the `cause`


def _cause(status: int, log: str, timeout: int) -> str:
    if status == -signal.SIGALRM:
        return f"no result in {timeout} s"
    return f"the process ended with status {status}: {''.join(log.strip().splitlines()[-1:])[:400]}"


def records(request: Request, environment: dict[str, str] | None = None) -> Iterator[Record]:
    """One record for each workload, after one that describes the device for each worker that it takes.

    If a peer's first call ends a worker, that workload runs again, and the rest of its group, without the peer.
    """
    while request.first < request.stop:
        command = [sys.executable, "-P", "-m", "keysift_bench.worker", json.dumps(request._asdict())]
        running, finished = None, 0
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as worker:
                assert worker.stdout is not None
                try:
                    for record in map(json.loads, worker.stdout):
                        running = record.get("starting")
                        if running is None:
                            finished += "workload" in record
                            yield record
                except BaseException:
                    worker.kill()
                    raise
            log.seek(0)
            cause = _cause(worker.returncode, log.read(), request.timeout)
        if running is not None and "peer" in running:
            request = request._replace(barred=[*request.barred, running | {"cause": cause}])
        elif running is not None:
            finished += 1
            yield running | {"error": cause}
        elif not finished and not request.prebuild:
            raise CommandError(f"the benchmark could not start: {cause}")
        request = request._replace(first=request.first + finished, prebuild=False)


def _first_calls(request: Request) -> Record:
    """A workload's first call in a new process: with empty kernel caches, and then with what that left on disk."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | dict.fromkeys(_CACHE_VARIABLES, folder)
        cold, cached = (list(records(request, environment))[-1] for _ in range(2))
    if "calls" in cold and "calls" in cached:
        cold["calls"][0]["cached_first_call_s"] = cached["calls"][0].get("first_call_s")
    return cold


def compile_records(request: Request) -> Iterator[Record]:
    """Each workload gets processes of its own, so that none profits from a kernel that another has built."""
    request = request._replace(timed=False, peers=False)
    singles = [request._replace(first=number, stop=number + 1) for number in range(request.first, request.stop)]
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        yield from pool.map(_first_calls, singles)
