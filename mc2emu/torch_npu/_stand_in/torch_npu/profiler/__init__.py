"""The vendor's profiler. It writes the predicted timeline, and measures nothing."""

from __future__ import annotations

import enum
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch.profiler import ProfilerAction

from mc2emu.files._atomic import write_atomically
from mc2emu.files._trace import write_trace
from mc2emu.job._ledger import ProcessLog, profiled, read_ledger
from mc2emu.job._profile import write_profile
from mc2emu.job._timeline import timelines
from mc2emu.machines._setting import usual_machine
from mc2emu.torch_npu import _clock

from .._missing import placeholder

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
# Settings that change nothing here.
ProfilerLevel = enum.Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Text Db")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB MemoryAccess "
    "ResourceConflictRatio L2Cache",
)
_ExperimentalConfig = SimpleNamespace
__getattr__ = partial(placeholder, __name__)
_RECORDING = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE


def supported_activities() -> set[Any]:
    return set(ProfilerActivity)


def schedule(wait: int, active: int, warmup: int = 0, **others: int) -> Callable[[int], Any]:
    return torch.profiler.schedule(wait=wait, active=active, warmup=warmup, **others)  # type: ignore[no-any-return]


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, *args: Any, **kwargs: Any
) -> Callable[[profile], None]:
    def save(profiler: profile) -> None:
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        root = dir_name or os.environ.get("ASCEND_WORK_PATH") or "."
        folder = Path(root, f"{worker}_{time.time_ns()}_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        profiler.export_chrome_trace(folder / "trace_view.json")
        write_profile(folder, (profiler._logs or [ProcessLog()])[0], _marked_clock())

    return save


class profile:
    def __init__(self, *, schedule: Any = None, on_trace_ready: Any = None, **others: Any) -> None:
        self._action = schedule or (lambda step: ProfilerAction.RECORD)
        self._on_trace_ready, self.step_num = on_trace_ready, 0
        self._folder: Path | None = None
        self._recording = ExitStack()
        self._logs: list[ProcessLog] = []

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        if not self._folder and self._action(self.step_num) in _RECORDING:
            _settle()
            self._recording.callback(_clock.reset)
            self._folder = self._recording.enter_context(profiled())
            _clock.reset()

    def step(self) -> None:
        if self._action(self.step_num) == ProfilerAction.RECORD_AND_SAVE:
            self.stop()
        self.step_num += 1
        self.start()

    def stop(self) -> None:
        folder, self._folder = self._folder, None
        if not folder:
            return
        with self._recording:
            _settle()
            self._logs = read_ledger(folder, only_marked=False)
        if self._on_trace_ready:
            self._on_trace_ready(self)

    def export_chrome_trace(self, output_path: str | os.PathLike[str]) -> None:
        write = partial(write_trace, timelines(self._logs), _marked_clock())
        write_atomically(Path(output_path), write)

    def add_metadata(self, key: str, value: str) -> None:
        """Do nothing."""

    add_metadata_json = add_metadata

    def __getattr__(self, name: str) -> type:
        return placeholder("torch_npu.profiler.profile", name)


def _marked_clock() -> str:
    return f"predicted for {usual_machine().name}"


def _settle() -> None:
    torch.npu.synchronize()
    _clock.flush()
