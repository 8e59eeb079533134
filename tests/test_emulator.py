"""The emulator notices the mistakes that it is there to find."""

import pytest
import torch

from emulator import AVAILABLE, HERE, EmulationError, emulated
from keysift.buffer import Buffer
from keysift.runtime.nvrtc import Config
from keysift.runtime.operation import Checked, Operation

pytestmark = pytest.mark.skipif(not AVAILABLE, reason="needs g++ on x86-64")

NONE, NO_BARRIER, DEADLOCK, MISALIGNED, OUT_OF_BOUNDS, UNWRITTEN, NO_WAIT, RACE = range(8)
TOTAL = 2 * sum(range(128))


class Sample(Config):
    source = str(HERE / "sample.cu")


def _check(out: Buffer, fault: int):
    return Checked({"out": out, "fault": fault}, ())


SAMPLE = Operation("sample", _check, lambda program, job: program.launch(Sample(), (2,), 128, 24, 2, **job), results=0)


def run(fault, races=False):
    out = torch.zeros(8, dtype=torch.int32)
    with emulated(races=races):
        SAMPLE(out, fault)
    return out


@pytest.mark.parametrize("races", [False, True])
def test_a_correct_kernel_runs(races):
    assert run(NONE, races)[0] == TOTAL


def test_a_race_is_named():
    with pytest.raises(EmulationError, match=r"a race: it \w+ byte 4 of shared memory"):
        run(RACE, races=True)


def test_a_missing_barrier_changes_the_result(monkeypatch):
    monkeypatch.setattr("emulator.FINDS_RACES", False)
    assert run(NO_BARRIER)[0] != TOTAL


def test_shared_memory_starts_as_nan():
    assert run(UNWRITTEN).view(torch.float32)[1].isnan()


@pytest.mark.parametrize(
    ("fault", "message"),
    [(DEADLOCK, "from thread 32: __syncthreads"), (MISALIGNED, "misaligned"), (OUT_OF_BOUNDS, "index 4 is out")],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(EmulationError, match=message):
        run(fault)


def test_a_dependent_launch_must_wait():
    with pytest.raises(EmulationError, match="never waited"):
        run(NO_WAIT)
