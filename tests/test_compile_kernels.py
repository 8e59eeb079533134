"""Every kernel compiles for the GPUs that it is meant for, with no C compiler, and fits in their shared memory."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from absent_gpu import GPUS
from keysift.runtime.nvrtc import PACKAGE, Config

pytest.importorskip("triton")

FROM_AMPERE = {
    "decode_maxima",
    "clear",
    "cumsum",
    "topk_short",
    "topk_long",
    "expand",
    "pack_rows",
    "sketch_logits",
    "sum_heads",
    "decode",
    "scores",
}
ONLY_HOPPER = {"mla_persistent", "mla_weights", "mla_sums", "mla_chain", "allot_pages"}


@pytest.mark.parametrize("target", GPUS)
def test_kernels_compile_and_fit(target):
    script = Path(__file__).with_name("compile_only.py")
    no_compiler = os.environ | {"PATH": "", "CC": ""}
    done = subprocess.run(
        [sys.executable, script, str(target)], capture_output=True, text=True, check=False, env=no_compiler
    )
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    names = {kernel["kernel"] for kernel in built}
    assert names & FROM_AMPERE == (set() if GPUS[target].amd else FROM_AMPERE)
    assert ("mla_wide" in names, "_attend" in names) == (target == 90, True)
    assert ("topk_cluster" in names) == (GPUS[target].largest_cluster > 1)
    assert names & ONLY_HOPPER == (ONLY_HOPPER if target == 90 else set())
    assert ("mla_ampere" in names) == (isinstance(target, int) and target != 90)
    assert [kernel for kernel in built if kernel["shared"] > GPUS[target].shared_bytes] == []


def configs(kind):
    for each in kind.__subclasses__():
        yield each
        yield from configs(each)


def test_every_macro_of_a_config_is_in_the_sources():
    words = {word for path in PACKAGE.rglob("*.cu*") for word in re.findall(r"\w+", path.read_text())}
    fields = [field for config in configs(Config) for field in dataclasses.fields(config)]
    assert len(fields) > 80
    assert {field.name.upper() for field in fields if field.type in (int, bool, str)} - words == set()
