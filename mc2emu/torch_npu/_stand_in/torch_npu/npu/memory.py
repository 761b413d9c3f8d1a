"""The device's memory statistics. They count the blocks of tensors, and no kernel's workspace."""

from __future__ import annotations

from functools import partial
from typing import Any

# vllm-ascend replaces the functions of torch.accelerator with these, but not those of this module.
from torch.accelerator import memory as _memory

from .._missing import placeholder
from ._devices import Device, index_of

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]
__getattr__ = partial(placeholder, __name__)


def empty_cache(*args: Any, **kwargs: Any) -> None:
    """Do nothing, as freed blocks are not kept."""


set_per_process_memory_fraction = empty_cache


def memory_stats(device: Device = None) -> dict[str, int]:
    return dict(_memory.memory_stats(index_of(device)))


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    held, most = memory_allocated(device), max_memory_allocated(device)
    return f"npu:{index_of(device)} holds {held:,} bytes, and has held at most {most:,}"


def reset_peak_memory_stats(device: Device = None) -> None:
    _memory.reset_peak_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the free bytes of the machine's NPU, and its capacity."""
    free, capacity = _memory.get_memory_info(index_of(device))
    return free, capacity


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
