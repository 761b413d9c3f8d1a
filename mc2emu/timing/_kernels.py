"""The time of one kernel on one device, from its sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

from mc2emu._operators import KERNELS
from mc2emu.calls._call import Call, Request
from mc2emu.machines._machine import Machine
from mc2emu.machines._measured import calibration_error
from mc2emu.machines._scope import Refusal
from mc2emu.machines._target import Target
from mc2emu.timing._timetable import Timetable


class KernelTime(NamedTuple):
    """A kernel's predicted time, and either its typical error or why it has none."""

    us: float
    typical_error: float | None
    uncalibrated: tuple[Refusal, ...]


def kernel_call(op: str, machine: Machine, **sizes: Any) -> Call:
    """Bind a matmul, a grouped_matmul, an attention or a vector kernel."""
    operator = KERNELS[op].check_options(sizes)
    return operator.family.bind(Request(operator, 1, sizes, Target(machine, True)))


def kernel_time(op: str, machine: Machine, **sizes: Any) -> KernelTime:
    """Predict a kernel's time. The arguments are those of `kernel_call`."""
    call = kernel_call(op, machine, **sizes)
    error, uncalibrated = calibration_error(call.measured_facts(), machine)
    us = Timetable(call.graph(), machine).time()
    return KernelTime(us, error.median_error if error else None, tuple(uncalibrated))
