"""torch_npu.npu, which is torch.npu too."""

from __future__ import annotations

from typing import TypeAlias

import torch

from mc2emu.machines._files import parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._setting import chosen_machines

_Device: TypeAlias = int | str | torch.device | None
_current = 0


def _machine() -> Machine:
    """Return the machine to pass for, which is Atlas A2 unless one was picked."""
    return next(iter(chosen_machines()), parse_machine("atlas-a2"))


def is_available() -> bool:
    return True


def device_count() -> int:
    return _machine().ranks_per_server


def get_device_name(device: _Device = None) -> str:
    return _machine().soc


def set_device(device: _Device) -> None:
    global _current
    index = device if isinstance(device, int) else torch.device(device).index or 0
    if chosen_machines() and index >= device_count():
        raise RuntimeError(f"there is no NPU {index}: a server has {device_count()}")
    _current = index


def current_device() -> int:
    return _current


def synchronize(device: _Device = None) -> None:
    """Return at once, as every call has finished when it returns."""


def empty_cache() -> None:
    """Return at once, as there is no memory but the host's."""


def manual_seed(seed: int) -> None:
    """Seed the one generator that there is, the CPU's."""
    torch.default_generator.manual_seed(seed)


# torch asks every device module for these.
manual_seed_all = manual_seed


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False
