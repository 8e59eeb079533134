"""Choosing a device."""

from typing import TYPE_CHECKING, Annotated

import typer

from keysift.cli.terminal import CommandError

if TYPE_CHECKING:
    import torch

DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]


def choose_device(name: str | None) -> "torch.device":
    """The named device, which becomes the current one."""
    import torch

    count = torch.cuda.device_count()
    choices = ["cpu", *["cuda"] * bool(count), *(f"cuda:{number}" for number in range(count))]
    if name is not None and name not in choices:
        raise CommandError(f"--device is {name!r}; here it must be one of: {', '.join(choices)}")
    if name == "cpu" or not count:
        return torch.device("cpu")
    device = torch.device("cuda:0" if name in (None, "cuda") else str(name))
    torch.cuda.set_device(device)
    return device


def device_name(device: "torch.device") -> str:
    import torch

    from keysift.runtime.backend import gpu

    if device.type != "cuda":
        return "CPU"
    return torch.cuda.get_device_name(device) + f" acting as sm_{gpu(device).capability}" * gpu(device).is_acted
