"""Random test tensors, and a decorator that limits a test to certain chips."""

from __future__ import annotations

import os
import unittest
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mc2emu.machines._setting import chosen_machines
from mc2emu.torch_npu import npu_format_cast
from mc2emu.torch_npu._tensors import FRACTAL_NZ

# The 950's name before its release.
_ALIASES = {"Ascend910_95": "Ascend950"}


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = "npu"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Make uniform values from [dtype, format or -1, shape], on the CPU and on the NPU."""
    dtype, npu_format, shape = item
    # The vendor's tests seed NumPy's global generator.
    values = torch.from_numpy(np.random.uniform(minValue, maxValue, shape).astype(dtype))  # noqa: NPY002
    moved = values.to(device or "npu")
    # Of the memory formats only NZ changes what is accepted, and none changes a value.
    return values, npu_format_cast(moved, npu_format) if npu_format == FRACTAL_NZ else moved


def SupportedDevices(supported_devices: Sequence[str]) -> Any:
    """Skip a test unless a selected machine has one of these chips, or the rules are relaxed."""
    names = tuple(_ALIASES.get(name, name) for name in supported_devices)
    machines = chosen_machines()
    runs = not machines or any(machine.soc.startswith(names) for machine in machines)
    return unittest.skipUnless(runs, f"it is for {' or '.join(supported_devices)}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Any:
    """Run a test whatever release of CANN it needs, as the newest is the one emulated."""
    return lambda test: test
