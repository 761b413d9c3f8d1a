"""Shared memory between processes: one sparse mapping, with a part for each rank.

It is a file in /dev/shm that is removed once the ranks have mapped it. The kernel keeps its pages
for as long as any process has an array in them, where freeing an MPI window would leave those
arrays dangling.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mc2emu._memory import address_room
from mc2emu.formats._dtypes import Bytes
from mc2emu.formats._layout import round_up
from mc2emu.runtime.transports import _forks
from mc2emu.runtime.transports._shared_memory import SharedMemory

_FOLDER = "/dev/shm"
_SMALLEST_PART = 32 << 20
_LEFT_FOR_MPI = 8 << 20  # for each rank; MPI touches its own segments only as it needs them
_HUGE_PAGE, _FEWEST_HUGE_PAGES = 2 << 20, 8

# Linux's numbers, which Python's mmap module lacks.
_PROT_NONE, _MAP_FIXED = 0, 0x10
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25

_libc = ctypes.CDLL(None)
_pointer, _size, _int = ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_int
_map = ctypes.CFUNCTYPE(_pointer, _pointer, _size, _int, _int, _int, ctypes.c_long)(("mmap", _libc))
_unmap = ctypes.CFUNCTYPE(_int, _pointer, _size)(("munmap", _libc))
_advise = ctypes.CFUNCTYPE(_int, _pointer, _size, _int)(("madvise", _libc))


def open_arena(rank: int, ranks: int, all_gather: Callable[[Any], Sequence[Any]]) -> Arena | None:
    """Map one arena on all `ranks` of a host, among which `all_gather` exchanges plain values."""
    members, sizes = zip(*all_gather((rank, _part_size(ranks))), strict=True)
    if ranks == 1 or not (size := min(sizes) * ranks):
        return None
    with _sparse_file(size) if rank == members[0] else nullcontext() as made:
        name = all_gather(made)[0]
        mapping = _map_file(name, size) if name else None
        all_gather(None)
    arena = None if mapping is None else Arena(mapping, members, rank)
    return arena if arena and arena.claim_flag() else None


def _part_size(ranks: int) -> int:
    """Return the size of each rank's part in bytes, or 0 if it would be too small to use."""
    size = int(min(_free_bytes() / 2, address_room() / 8)) // ranks // _HUGE_PAGE * _HUGE_PAGE
    return size if size >= _SMALLEST_PART else 0


@contextmanager
def _sparse_file(size: int) -> Iterator[str | None]:
    """Yield the name of a file that exists within the block, or None if none can be made."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.NamedTemporaryFile(dir=_FOLDER, prefix="mc2emu-"))
            file.truncate(size)
        except OSError:
            yield None
        else:
            yield file.name


def _map_file(name: str, size: int) -> Bytes | None:
    """Map a file's bytes at the start of a huge page, for as long as any view of them lasts."""
    reserved = size + _HUGE_PAGE
    if (area := _map(0, reserved, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)) == -1:
        return None
    start, mapped = round_up(area, _HUGE_PAGE), -1
    with suppress(OSError), Path(name).open("r+b") as file:
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        mapped = _map(start, size, access, flags, file.fileno(), 0)
    if mapped != start:
        _unmap(area, reserved)
        return None
    _advise(start, size, mmap.MADV_DONTDUMP)  # a core dump would fill every hole
    owner = (ctypes.c_uint8 * size).from_address(start)
    weakref.finalize(owner, _unmap, area, reserved).atexit = False
    return np.frombuffer(memoryview(owner), np.uint8)


class Arena(SharedMemory):
    """An address is an offset in the mapping. The first byte of a part is its failure flag."""

    def __init__(self, mapping: Bytes, members: Sequence[int], rank: int) -> None:
        super().__init__(member for member in members if member != rank)
        self._mapping, self._base, self._process = mapping, mapping.ctypes.data, os.getpid()
        size = len(mapping) // len(members)
        self._flags = {member: index * size for index, member in enumerate(members)}
        self._flag = self._flags[rank]
        first = self._base + self._flag
        self._gaps = [(first + 1, first + size)]  # each one's start and stop, in order
        # A garbage collection may release a block at any time, so only allocate() changes the gaps.
        self._freed: deque[tuple[int, int]] = deque()
        self._inherited: deque[tuple[int, int, int]] = deque()  # dropped, but a child may read them
        _forks.watch()

    def claim_flag(self) -> bool:
        """Allocate the page of this rank's failure flag, and tell whether that worked."""
        flag = self._base + self._flag
        return _populate(flag - flag % mmap.PAGESIZE, mmap.PAGESIZE)

    def allocate(self, size: int) -> Bytes | None:
        # A peer that reads a little of a huge page has all of it in its resident size.
        page = _HUGE_PAGE if size >= _FEWEST_HUGE_PAGES * _HUGE_PAGE else mmap.PAGESIZE
        whole = round_up(max(size, 1), page)
        self._reclaim()
        if (whole + _LEFT_FOR_MPI) * len(self._flags) > _free_bytes():
            return None
        if (start := self._take_gap(whole, page)) is None:
            return None
        extent = start, start + whole, _forks.count()
        if not _populate(start, whole):
            self._release(*extent)
            return None
        if page == _HUGE_PAGE:
            _advise(start, whole, _MADV_COLLAPSE)
        # Views of an array over a memoryview refer to that array, and not to the whole mapping.
        block = np.frombuffer(self._mapping[start - self._base :][:size].data, np.uint8)
        weakref.finalize(block, self._release, *extent).atexit = False
        return block

    def holds(self, buffer: Bytes) -> bool:
        return self.expose(buffer) is not None

    def expose(self, buffer: Bytes) -> int | None:
        address = buffer.ctypes.data - self._base if buffer.size else 0
        return address if 0 <= address < len(self._mapping) else None

    def view(self, peer: int, address: int, size: int) -> Bytes:
        return self._mapping[address : address + size]

    def _withdraw(self) -> None:
        pass

    def _abandon(self) -> None:
        self._mapping[self._flag] = 1

    def has_abandoned(self, peer: int) -> bool:
        return bool(self._mapping[self._flags[peer]])

    def _take_gap(self, size: int, alignment: int) -> int | None:
        for index, (first, stop) in enumerate(self._gaps):
            if (start := round_up(first, alignment)) + size <= stop:
                rest = (first, start), (start + size, stop)
                self._gaps[index : index + 1] = [gap for gap in rest if gap[0] < gap[1]]
                return start
        return None

    def _reclaim(self) -> None:
        for _ in range(len(self._inherited)):
            self._release(*self._inherited.popleft())
        while self._freed:
            start, stop = self._freed.popleft()
            first = last = bisect.bisect(self._gaps, (start, stop))
            if first and self._gaps[first - 1][1] == start:
                start, first = self._gaps[first - 1][0], first - 1
            if last < len(self._gaps) and self._gaps[last][0] == stop:
                stop, last = self._gaps[last][1], last + 1
            self._gaps[first:last] = [(start, stop)]

    def _release(self, start: int, stop: int, forks: int) -> None:
        # A forked child shares the pages with its parent, and after a failure a peer may use them.
        if os.getpid() != self._process or self._mapping[self._flag]:
            return
        if _forks.has_child_since(forks):
            self._inherited.append((start, stop, forks))
        else:
            _advise(start, stop - start, mmap.MADV_REMOVE)
            self._freed.append((start, stop))


def _populate(start: int, size: int) -> bool:
    """Allocate pages now. If /dev/shm is full, touching them later would raise SIGBUS."""
    return bool(_advise(start, size, _MADV_POPULATE_WRITE) == 0)


def _free_bytes() -> int:
    with suppress(OSError):
        return shutil.disk_usage(_FOLDER).free
    return 0
