"""Checks of free memory. Linux grants almost any allocation, and kills the process later."""

from __future__ import annotations

import math
import re
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

# Smaller allocations are not checked, as reading /proc would cost too much.
LARGE = 64 << 20


class Cache(Protocol):
    """Memory that is held only for speed."""

    def clear(self) -> None:
        """Free it."""


caches: WeakSet[Cache] = WeakSet()  # cleared before an allocation is refused

_ROOT = Path("/")
# The limits of `ulimit -v` and `ulimit -d`, and the figures that count against them.
_RLIMITS = {resource.RLIMIT_AS: "VmSize:", resource.RLIMIT_DATA: "VmData:"}
# For cgroups v2 and v1, by controller: the file of the limit, the file of the usage, and the
# statistics of the page cache, which counts as used but can be reclaimed.
_CGROUPS = {
    "": ("memory.max", "memory.current", "(?:in)?active_file"),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_(?:in)?active_file",
    ),
}


class TooLargeError(ValueError, MemoryError):
    """Something would not fit into the free memory."""


def require_memory(size: float, purpose: str, in_this_process: bool = True) -> None:
    """Raise unless `size` more bytes are free."""
    if size < LARGE or size <= room(in_this_process):
        return
    _clear_caches()
    if size > (free := room(in_this_process)):
        raise TooLargeError(
            f"{purpose} would take {_size_text(size)} of memory, but {_size_text(free)} is free"
        )


@contextmanager
def within_free_memory() -> Iterator[None]:
    """Make an allocation beyond what is free now raise MemoryError, on any thread."""
    _clear_caches()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if (free := free_memory()) < address_room():
        resource.setrlimit(resource.RLIMIT_DATA, (_in_use("VmData:") + int(free), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def start_thread(thread: threading.Thread) -> None:
    """Start a thread, or raise. Python hangs if a thread runs out of memory as it starts."""
    if address_room() >= LARGE:
        with suppress(RuntimeError):
            return thread.start()
    raise TooLargeError(f"this process's limits (ulimit) leave no room for {thread.name!r}")


def room(in_this_process: bool = True) -> float:
    """Return the free memory in bytes, capped by ulimit if it is needed `in_this_process`."""
    return min(free_memory(), address_room() if in_this_process else math.inf)


def free_memory() -> float:
    """Return the host's free bytes, capped by the cgroup of any container or Slurm job."""
    meminfo = _read(_ROOT / "proc/meminfo")
    host = 1024 * _total("MemAvailable:|SwapFree:", meminfo) if meminfo else math.inf
    return max(0, min([host, *_cgroup_room()]))


def _clear_caches() -> None:
    for cache in caches.copy():
        cache.clear()


def address_room() -> float:
    """Return how many more bytes `ulimit -v` and `ulimit -d` allow this process."""
    limits = {figure: resource.getrlimit(kind)[0] for kind, figure in _RLIMITS.items()}
    rooms = (most - _in_use(figure) for figure, most in limits.items() if most >= 0)
    return max(0, min(rooms, default=math.inf))


def _in_use(figure: str) -> int:
    return 1024 * _total(figure, _read(Path("/proc/self/status")))


def _cgroup_room() -> Iterator[int]:
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        for controller in _CGROUPS.keys() & controllers.split(","):
            limit_file, usage_file, cache = _CGROUPS[controller]
            group = Path(own.lstrip("/"))
            # Controllers that are mounted together have one folder, usually with a link for each.
            for mount, part in product({controller, controllers}, (group, *group.parents)):
                folder = _ROOT / "sys/fs/cgroup" / mount / part
                if (limit := _read(folder / limit_file).strip()).isdecimal():
                    used = int(_read(folder / usage_file) or 0)
                    yield int(limit) - used + _total(cache, _read(folder / "memory.stat"))


def _total(names: str, table: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names})\s+(\d+)", table, re.MULTILINE)))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _size_text(size: float) -> str:
    if size >= 2**70:
        return "more than 2^70 bytes"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
