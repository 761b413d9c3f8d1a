"""Which NPUs there are, and which is the current one."""

from __future__ import annotations

import os
from typing import TypeAlias

import torch

from mc2emu.job._settings import NPUS
from mc2emu.machines._setting import chosen_machines, usual_machine

__all__ = ["current_device", "device", "device_count", "get_device_name", "set_device"]

Device: TypeAlias = int | str | torch.device | None


def device_count() -> int:
    return int(os.environ.get(NPUS) or usual_machine().ranks_per_server)


def get_device_name(device: Device = None) -> str:
    return usual_machine().soc


def current_device() -> int:
    return int(torch._C._accelerator_getDeviceIndex())


def index_of(device: Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None or index < 0 else index


def set_device(device: Device) -> None:
    if (index := index_of(device)) >= device_count() and chosen_machines():
        raise RuntimeError(
            f"there is no NPU {index}: a server has {device_count()}; see mc2emu exec --npus"
        )
    torch._C._accelerator_setDeviceIndex(index)


class device:
    """Makes an NPU the current one within a `with` block."""

    def __init__(self, device: Device) -> None:
        self.idx = index_of(device)

    def __enter__(self) -> None:
        self._before = current_device()
        set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        set_device(self._before)
