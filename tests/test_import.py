"""Importing keysift needs only PyTorch and NumPy, and builds nothing."""

import os
import subprocess
import sys

OPTIONAL = ("triton", "transformers", "cuda", "matplotlib", "typer")


def run(code, tmp_path):
    """Runs with no GPU and no compiler on the path, and gives what was printed."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": "", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_works_without_the_optional_packages(tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))  # importing any of these now fails
import torch, keysift, keysift.compat, keysift.parallel
keys = torch.arange(4.0).view(4, 1, 1)
print(keysift.select(torch.ones(1, 1, 1), keys, keysift.Rows(torch.tensor([4])), 2).tolist())
"""
    assert run(code, tmp_path) == "[[[2, 3]]]"


def test_import_loads_and_compiles_nothing(tmp_path):
    code = f"""
import sys, torch
before = set(sys.modules)
import keysift
new = set(sys.modules) - before
print([name for name in new if name.split(".")[0] in {OPTIONAL} or name.endswith((".portable", "._dynamo"))])
"""
    assert run(code, tmp_path) == "[]"
    assert not list(tmp_path.iterdir())
