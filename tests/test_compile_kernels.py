"""Every kernel compiles for the GPUs that it is meant for, with no C compiler, and fits in their shared memory."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from keysift.runtime.nvrtc import PACKAGE, Config

pytest.importorskip("triton")

SHARED_BYTES = {"80": 163 << 10, "90": 227 << 10, "100": 227 << 10, "120": 99 << 10, "hopper": 227 << 10}


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_kernels_compile_and_fit(target):
    script = Path(__file__).with_name("compile_only.py")
    no_compiler = os.environ | {"PATH": "", "CC": ""}
    done = subprocess.run(
        [sys.executable, script, target], capture_output=True, text=True, check=False, env=no_compiler
    )
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({kernel["call"] for kernel in built}) == 13
    assert [kernel for kernel in built if kernel["shared"] > SHARED_BYTES[target]] == []


def configs(kind):
    for each in kind.__subclasses__():
        yield each
        yield from configs(each)


def test_every_macro_of_a_config_is_in_the_sources():
    words = {word for path in PACKAGE.rglob("*.cu*") for word in re.findall(r"\w+", path.read_text())}
    fields = [field for config in configs(Config) for field in dataclasses.fields(config)]
    assert len(fields) > 80
    assert {field.name.upper() for field in fields if field.type in (int, bool, str)} - words == set()
