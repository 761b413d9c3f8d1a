"""The device's memory, which is the host's and is not counted."""

from __future__ import annotations

from collections import defaultdict
from functools import cache, partial
from typing import Any

import psutil

from .._missing import placeholder
from ._devices import Device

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
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]
__getattr__ = partial(placeholder, __name__)


def empty_cache(*args: Any, **kwargs: Any) -> None:
    """Do nothing."""


reset_peak_memory_stats = reset_max_memory_allocated = reset_max_memory_cached = empty_cache
set_per_process_memory_fraction = empty_cache


def memory_allocated(device: Device = None) -> int:
    return 0


max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated
memory_cached = max_memory_cached = memory_allocated


def memory_stats(device: Device = None) -> dict[str, int]:
    return defaultdict(int)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the host's free memory, and as the capacity what was free at the first call."""
    return min(psutil.virtual_memory().available, _capacity()), _capacity()


@cache
def _capacity() -> int:
    return int(psutil.virtual_memory().available)
