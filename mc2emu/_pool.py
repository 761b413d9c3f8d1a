"""Reuses the memory of dropped arrays, because page faults on new memory cost more than a sum."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from mc2emu import _memory

# The C library reuses smaller blocks by itself.
SMALLEST = 256 << 10
_MOST_BLOCKS, _SHARE_OF_FREE = 128, 1 / 16
_LOOSEST_FIT = 1.5
CACHE_LINE = 64

_Block = NDArray[np.uint8]


class Pool:
    """Hands out blocks of bytes, and takes each back when its last view has been dropped.

    It has no lock, because a garbage collection or a fork could happen while the lock is held. A
    block belongs to the thread that pops it from the dict, which is atomic.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._idle: dict[int, _Block] = {}  # by id, least recently used first
        _memory.caches.add(self)

    def take(self, size: int, allocate: Callable[[int], _Block | None]) -> _Block | None:
        """Return `size` bytes of an idle block or of a new one, or None if `allocate` fails."""
        if (block := self._reuse(size)) is None and (block := allocate(size)) is None:
            return None
        # NumPy makes the base of a view the array that owns the data, but stops at a memoryview.
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, self._keep, block, min(self._most_bytes, _bound())).atexit = False
        return lent

    def clear(self) -> None:
        """Free the idle blocks."""
        self._idle.clear()

    def _reuse(self, size: int) -> _Block | None:
        blocks = sorted(self._idle.copy().values(), key=len)
        for block in blocks:
            if size <= len(block) <= size * _LOOSEST_FIT and self._claim(block):
                return block
        # Free smaller blocks, so that a tensor that keeps growing does not fill the pool.
        freed = 0
        for block in reversed(blocks):
            if len(block) < size and freed < size and self._claim(block):
                freed += len(block)
        return None

    def _keep(self, block: _Block, bound: float) -> None:
        if len(block) > bound:
            return
        self._idle[id(block)] = block
        blocks = list(self._idle.copy().values())
        while len(blocks) > _MOST_BLOCKS or sum(map(len, blocks)) > bound:
            self._claim(blocks.pop(0))

    def _claim(self, block: _Block) -> bool:
        return self._idle.pop(id(block), None) is not None


def aligned_bytes(size: int) -> _Block:
    """Allocate bytes that are aligned to a cache line."""
    block = np.empty(size + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:size]


@cache
def _bound() -> float:
    return _memory.room() * _SHARE_OF_FREE


RESULTS = Pool(512 << 20)
