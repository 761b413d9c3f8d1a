"""Which NPUs there are, and which is the current one."""

from __future__ import annotations

import os
import re
from typing import TypeAlias

import torch

from mc2emu.job._settings import NPUS
from mc2emu.machines._setting import chosen_machines, usual_machine

__all__ = [
    "_admit",
    "_is_in_bad_fork",
    "current_device",
    "device",
    "device_count",
    "get_device_name",
    "init",
    "is_available",
    "is_initialized",
    "set_device",
]

Device: TypeAlias = int | str | torch.device | None
_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"

_process: int | None = None  # that has used an NPU; a forked child inherits this


def device_count() -> int:
    """Count the NPUs of a server that ASCEND_RT_VISIBLE_DEVICES leaves, as torch_npu reads it."""
    present = int(os.environ.get(NPUS) or usual_machine().ranks_per_server)
    if (text := os.environ.get(_VISIBLE)) is None:
        return present
    # It reads up to the first thing that is no number, and takes those before one that is absent.
    numbers = list(map(int, re.split(r"[^\d,]|,,|^,", text)[0].replace(",", " ").split()))
    for count, number in enumerate(numbers):
        if count and number <= numbers[count - 1]:
            return 0
        if number >= present:
            return count
    return len(numbers)


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return _process == os.getpid()


def _is_in_bad_fork() -> bool:
    return _process not in (None, os.getpid()) and bool(chosen_machines())


def _admit(index: int) -> None:
    """Raise unless this process may use an NPU. The device calls this at its first use of each."""
    global _process
    if _is_in_bad_fork():
        raise RuntimeError(
            "Cannot re-initialize NPU in forked subprocess: its parent has used an NPU. Start it "
            "with the 'spawn' method"
        )
    if index >= (count := device_count()) and chosen_machines():
        cause = "see mc2emu exec --npus"
        if _VISIBLE in os.environ:
            cause = f"{_VISIBLE} is {os.environ[_VISIBLE]!r}, and its numbers must ascend"
        raise RuntimeError(f"there is no NPU {index}: this process sees {count}; {cause}")
    _process = os.getpid()


def init() -> None:
    _admit(0)


def get_device_name(device: Device = None) -> str:
    return usual_machine().soc


def current_device() -> int:
    _admit(index := int(torch._C._accelerator_getDeviceIndex()))
    return index


def index_of(device: Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return int(torch._C._accelerator_getDeviceIndex()) if index is None or index < 0 else index


def set_device(device: Device) -> None:
    _admit(index := index_of(device))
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
