"""`keysift info`: versions, the GPU, and the kernels that would run on it."""

import os
import platform
from importlib import import_module, metadata, util
from typing import Any

from keysift.cli.devices import DeviceOption, choose_device, device_name
from keysift.cli.terminal import JsonFlag, print_fields, print_json, print_line, print_table

_PACKAGES = ("torch", "triton", "cuda-bindings", "transformers")
_BACKEND_NAMES = {"hopper": "Hopper", "kernel": "Triton", "eager": "PyTorch"}

_SCORE, _RANK, _POOL = ("scoring", "score"), ("ranking", "rank"), ("quant", "pool")
# Each operation's steps, as the family and the function that is dispatched.
_STEPS = {
    "cumsum": [("scan", "cumsum")],
    "topk": [_RANK],
    "merge_topk": [_RANK],
    "quantize": [("quant", "append")],
    "append": [("quant", "append")],
    "pool_keys": [_POOL],
    "index_scores": [_SCORE],
    "select": [_SCORE, _RANK],
    "hisa_select": [_POOL, _SCORE, _RANK],
    "qsa_select": [_SCORE, _RANK, ("selection", "expand_blocks")],
    "sparse_attention": [("attention", "attend")],
    "paged_attention": [("attention", "attend")],
    "merge_attention": [("attention", "merge")],
}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _first_choice(family: str, function: str, backends: tuple[str, ...]) -> str:
    for backend in backends[:-1]:
        module = f"keysift.{family}.{backend}"
        if util.find_spec(module) and hasattr(import_module(module), function):
            return _BACKEND_NAMES[backend]
    return _BACKEND_NAMES[backends[-1]]


def info(device: DeviceOption = None, as_json: JsonFlag = False) -> None:
    """Show versions, the GPU, and which kernel each operation would use."""
    import torch

    import keysift
    from keysift.device import backend

    where = choose_device(device)
    versions = {"keysift": keysift.__version__, "python": platform.python_version()}
    facts: dict[str, Any] = {**versions, **{name: _version(name) for name in _PACKAGES}, "cuda": torch.version.cuda}
    facts |= {"device": device_name(where), backend.SWITCH: os.environ.get(backend.SWITCH, "auto")}
    if where.type == "cuda":
        gpu = torch.cuda.get_device_properties(where)
        facts |= {"capability": f"{gpu.major}.{gpu.minor}", "multiprocessors": gpu.multi_processor_count}
        facts["memory_mib"] = gpu.total_memory >> 20
    backends = backend.backends(where)
    kernels = {name: {step[1]: _first_choice(*step, backends) for step in steps} for name, steps in _STEPS.items()}
    if as_json:
        return print_json({**facts, "kernels": kernels})

    print_fields({name: "not installed" if value is None else value for name, value in facts.items()})
    rows = []
    for name, steps in kernels.items():
        kinds = set(steps.values())
        rows.append([name, kinds.pop() if len(kinds) == 1 else ", ".join(f"{a}: {b}" for a, b in steps.items())])
    print_line("")
    note = " (a call that no Hopper kernel covers runs in Triton)" if len(backends) > 1 else ""
    print_table(f"Kernels{note}", ["operation", "kernel"], rows, labels=2)
