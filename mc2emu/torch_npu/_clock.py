"""The device's predicted time, as Python sees it: each kernel's price, and the log of kernels."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import torch

from mc2emu.calls._profiled import cells_of
from mc2emu.job._ledger import PROFILED, Batch, KernelCost, Pace, write_batch
from mc2emu.job._settings import JobSettings
from mc2emu.machines._machine import Machine
from mc2emu.machines._setting import usual_machine
from mc2emu.runtime._links import Links
from mc2emu.timing._kernels import kernel_time
from mc2emu.torch_npu._costs import CPU_ATTENTION, Kernel, Operand, kernel_of

job = cache(JobSettings.from_environment)
_FREE = -1, 0
_FLAG = 3  # the last role in a signature, after tensors that are read, updated and written
_kinds: dict[KernelCost, int] = {}
_lock = threading.RLock()


@dataclass
class FusedLaunch:
    """One kernel of the NPU that is many operators here."""

    name: str
    device: torch.device
    is_due: bool  # whether its time is still to be charged

    def charge(self, kernel: Callable[[], Kernel | None]) -> None:
        """Let its time pass on the current stream."""
        if self.is_due:
            torch.ops.mc2emu.charge.default(self.device, *_priced(self.name, kernel()))


_launch: ContextVar[FusedLaunch | None] = ContextVar("launch", default=None)


@contextmanager
def fused(name: str, device: torch.device) -> Iterator[FusedLaunch]:
    """Within this, the device takes torch's operators as parts of one kernel."""
    is_named = device.type == "npu"
    outer = is_named and torch.ops.mc2emu.name_function.default(name)
    token = _launch.set(launch := FusedLaunch(name, device, is_named and not outer))
    try:
        with torch._C._DisableAutocast():
            yield launch
    finally:
        _launch.reset(token)
        if is_named:
            torch.ops.mc2emu.name_function.default(outer)


@contextmanager
def communicating(links: Links) -> Iterator[Pace]:
    """Time the kernel in progress by its calls. It holds its stream until they have ended."""
    if not ((launch := _launch.get()) and launch.is_due):
        yield off_device()
        return
    launch.is_due, pace = False, Pace(*torch.ops.mc2emu.arrive.default(launch.device))
    yield meeting(pace, links)
    torch.ops.mc2emu.hold.default(launch.device, pace.now)


def meeting(pace: Pace, links: Links) -> Pace:
    """Have the calls on these links start when the last rank has arrived."""
    if pace.stream and job().ledgers:  # so a rank that is killed loses only its last kernels
        flush()
    links.arrival_ns, pace.last_arrival = pace.now, lambda: links.arrival_ns
    return pace


def off_device() -> Pace:
    """Return the pace of a call on CPU tensors."""
    return Pace("", torch.ops.mc2emu.span() if job().range else 1)


def reset() -> None:
    """Apply the job's settings, and forget the prices of any earlier machine."""
    is_kept = bool(job().ledgers or PROFILED)
    torch.ops.mc2emu.set_timeline(is_kept, round(1000 * job().host_launch_us))


def flush() -> None:
    """Write the kernels that the device has logged."""
    with _lock:
        kernels, streams, peak, reads = torch.ops.mc2emu.take_timeline()
        if torch.npu.is_initialized() and (kernels or reads or peak):
            batch = Batch(int(os.environ.get("RANK", 0)), [*_kinds], kernels, streams, peak, reads)
            write_batch([*job().ledgers, *PROFILED], batch)


def price(op: str, signature: Sequence[int]) -> tuple[int, int]:
    """Return the kind and the nanoseconds of one of torch's operators."""
    numbers, roles = iter(signature), list[list[Any]]([[], [], [], []])
    for role, code, axes in zip(numbers, numbers, numbers, strict=True):
        layout = tuple(islice(numbers, axes)), tuple(islice(numbers, axes))
        roles[role].append(code if role == _FLAG else Operand(_DTYPES[code], *layout))
    return _priced(op.replace(CPU_ATTENTION, "scaled_dot_product_attention"), kernel_of(op, *roles))


def _priced(name: str, kernel: Kernel | None) -> tuple[int, int]:
    if kernel is None:
        return _FREE
    us, error, reasons = _timed(machine := usual_machine(), kernel.op, **kernel.sizes)
    if kernel.uncalibrated:
        error, reasons = None, (kernel.uncalibrated,)
    cells = (kernel.type, *cells_of(kernel.inputs), *cells_of(kernel.outputs)) if PROFILED else ()
    with _lock:
        kind = _kinds.setdefault(KernelCost(name, error, reasons, cells), len(_kinds))
    return kind, round(1000 * (us + job().drifts * machine.gap_us))


@lru_cache(maxsize=4096)
def _timed(
    machine: Machine, op: str, /, **sizes: Any
) -> tuple[float, float | None, tuple[str, ...]]:
    us, error, gaps = kernel_time(op, machine, **sizes)
    return us, error, tuple(f"{gap.subject} {gap.rule}" for gap in gaps)


# By torch's number for each. An operator that takes an int takes a dtype for its number.
_DTYPES = {
    torch.ops.aten.add.int(dtype, 0): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
