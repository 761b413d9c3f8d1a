"""Free memory. Linux grants almost any allocation, and kills the process when it is filled."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path

# Smaller needs are not worth the time of a look.
LARGE = 64 << 20

_ROOT = Path("/")
# For versions 2 and 1 of cgroups, by controller: the folder, the files of the limit and of the
# usage, and the statistics of the file cache, which counts as used until the room is needed.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "(?:in)?active_file"),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_(?:in)?active_file",
    ),
}


class TooLargeError(ValueError, MemoryError):
    """Something would not fit into the free memory."""


def require_memory(size: float, purpose: str) -> None:
    """Raise unless `size` more bytes are free."""
    if size >= LARGE and size > (free := free_memory()):
        raise TooLargeError(
            f"{purpose} would take {_spelt(size)} of memory, but {_spelt(free)} is free"
        )


def free_memory() -> float:
    """Return the bytes that the host, and any container or Slurm job around us, can still give."""
    meminfo = _read(_ROOT / "proc/meminfo")
    host = 1024 * _total("MemAvailable:|SwapFree:", meminfo) if meminfo else math.inf
    return max(0, min([host, *_cgroup_room()]))


def _cgroup_room() -> Iterator[int]:
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controller, own = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit_file, usage_file, cache = _CGROUPS[controller]
            group = Path(own.lstrip("/"))
            for folder in (_ROOT / "sys/fs/cgroup" / mount / g for g in (group, *group.parents)):
                if (limit := _read(folder / limit_file).strip()).isdecimal():
                    used = int(_read(folder / usage_file) or 0)
                    yield int(limit) - used + _total(cache, _read(folder / "memory.stat"))


def _total(names: str, table: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names}) +(\d+)", table, re.MULTILINE)))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _spelt(size: float) -> str:
    if size >= 2**70:
        return "more than 2^70 bytes"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
