"""Streams and events, under the vendor's names."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from .._factory import class_for
from ._devices import Device, index_of

__all__ = [
    "Event",
    "Stream",
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
    "synchronize",
]


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **ids: int) -> Any:
        if ids:
            return super().__new__(cls, **ids)
        return super().__new__(cls, torch.device("npu", index_of(device)), priority=priority)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, as __new__ has initialized the stream."""

    @property
    def npu_stream(self) -> int:
        return int(self.stream_id)


_Event = torch.Event  # a program may replace that name with ours


def _event(enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Any:
    """Make an event. Its `elapsed_time` is predicted device time, in milliseconds."""
    return _Event("npu", enable_timing=enable_timing)


Event = class_for(_Event, _event)


def current_stream(device: Device = None) -> Stream:
    own = torch.accelerator.current_stream(index_of(device))
    return _stream_with_id(own.stream_id, own)


def default_stream(device: Device = None) -> Stream:
    return _stream_with_id(0, current_stream(device))


def set_stream(stream: Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: Stream | None) -> Any:
    return nullcontext() if stream is None else stream


def synchronize(device: Device = None) -> None:
    """Wait for all streams of an NPU, those of process groups included."""
    torch._C._accelerator_synchronizeDevice(index_of(device))


def _stream_with_id(number: int, like: Any) -> Stream:
    return Stream(stream_id=number, device_index=like.device_index, device_type=like.device_type)
