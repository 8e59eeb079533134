"""The process that runs workloads. A kernel that faults or hangs ends only this, and the command starts another.

It takes a `Request` as JSON, and prints JSON lines: announcements of workloads and peers, and each workload's record.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch

import keysift
from keysift.cli.terminal import describe
from keysift.cli.timing import CpuTimer, GpuTimer
from keysift_bench.launch import Record, Request
from keysift_bench.measure import ceilings, measure
from keysift_bench.prebuild import prebuild
from keysift_bench.suites import workloads
from keysift_bench.workload import Peer


@dataclass
class _Announcer:
    record: Record
    send: Callable[[Record], None]
    peer: str | None = None

    def __call__(self, peer: str | None) -> None:
        self.peer = peer
        self.send({"starting": self.record | ({"peer": peer} if peer else {})})


def _unless_barred(peer: Peer, record: Record, request: Request) -> Peer:
    def refuse() -> NoReturn:
        raise RuntimeError(f"it ended a worker on {barred['workload']}: {barred['cause']}")

    for barred in request.barred:
        if (barred["suite"], barred["group"], barred["peer"]) == (record["suite"], record["group"], peer.name):
            return peer._replace(prepare=refuse)
    return peer


def run(request: Request, send: Callable[[Record], None]) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())
    new_timer = GpuTimer if on_gpu else CpuTimer
    timer = new_timer()
    rates = ceilings(timer) if on_gpu and request.timed else {}
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    send({"device": name, "keysift": keysift.__version__, "torch": torch.__version__, "ceilings": rates})

    chosen = workloads(request.suites, request.match, request.small, request.seed)[request.first : request.stop]
    if request.prebuild:
        prebuild([workload for suite, workload in chosen if suite != "host"], device)  # those run as they are built
        torch.cuda.empty_cache()

    for suite, workload in chosen:
        record: Record = {"suite": suite, "workload": workload.name, "group": workload.group}
        record |= {"context": workload.context} | ({"kind": workload.kind} if workload.kind else {})
        announce = _Announcer(record, send)
        announce(None)
        signal.alarm(request.timeout)  # its default action ends the process, even inside a driver call
        torch.manual_seed(0)
        try:
            with device:
                case = workload.build()
            case = case._replace(peers=[_unless_barred(peer, record, request) for peer in case.peers if request.peers])
            record |= measure(case, timer, device, rates, request.timed, announce)
            del case
        except Exception as error:
            if announce.peer:
                print(describe(error), file=sys.stderr, flush=True)
                os._exit(1)  # the command bars the peer, and runs the workload again
            send(record | {"error": describe(error)[:400]})
            return  # a failed capture or a fault leaves CUDA in no state to go on
        send(record)
        if on_gpu:
            torch.cuda.synchronize()
            free, total = torch.cuda.mem_get_info()
            if free < total // 2:  # a capture cannot reclaim cached memory
                timer = new_timer()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    # Peers print to standard output, so the records get a descriptor of their own.
    records = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    run(Request(**json.loads(sys.argv[1])), lambda record: print(json.dumps(record), file=records, flush=True))
    os._exit(0)  # tearing CUDA down takes seconds
