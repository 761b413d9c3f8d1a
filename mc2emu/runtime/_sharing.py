"""Decides, with all ranks, whether a communicator uses shared memory, and allocates in it."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from mc2emu._pool import Pool
from mc2emu.formats._dtypes import UINT8, Array, Bytes, DType, new_array
from mc2emu.formats._rows import row_arrays
from mc2emu.formats._tensor import as_tensor
from mc2emu.runtime._control import share_record
from mc2emu.runtime._links import Links
from mc2emu.runtime.transports._shared_memory import SharedMemory

_SWITCH = "MC2EMU_SHARED_MEMORY"
_MOST_IDLE_BYTES = 64 << 20


def wants_shared_memory() -> bool:
    """Read the environment variable that turns shared memory on or off."""
    if (value := os.environ.get(_SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{_SWITCH} must be 0 (off) or 1 (on), got {value!r}")
    return value == "1"


class Sharing:
    """A communicator's shared memory. It is opened when a call first needs it."""

    def __init__(self, links: Links, wanted: bool) -> None:
        self._links, self._wanted = links, wanted and not links.paced
        self._open_on_any_rank: bool | None = None
        self._staging_pays: bool | None = None
        self.memory: SharedMemory | None = None
        self._pool = Pool(_MOST_IDLE_BYTES)

    def staging_pays(self) -> bool:
        """Tell whether messages would cost more than staging a tensor does. All ranks must call."""
        if self._staging_pays is None:
            self._staging_pays = any(self._vote(self._links.copies_twice()))
        return self._staging_pays

    def open(self) -> bool:
        """Open shared memory on first use, and tell whether any rank has it. All must call."""
        if self._open_on_any_rank is None:
            self._open_on_any_rank = False
            if self._links.size > 1 and all(self._vote(self._wanted)):
                with self._links:
                    memory = self._links.share_memory()
                opened = self._vote(memory is not None)
                if memory and all(opened[peer] for peer in memory.peers):
                    self.memory = memory
                self._open_on_any_rank = any(opened)
        return self._open_on_any_rank

    def close(self) -> None:
        """Let go of the shared memory. The arrays that are in it keep it mapped."""
        self.memory = None
        self._pool.clear()

    def new_array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Allocate an array, in the shared memory if that is open and has room."""
        block = self._allocate(math.prod(shape) * dtype.itemsize)
        return new_array(shape, dtype) if block is None else np.ndarray(shape, dtype, block)

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Like new_array, for a short-lived array whose memory is then reused."""
        block = self._pool.take(math.prod(shape) * dtype.itemsize, self._allocate)
        return new_array(shape, dtype) if block is None else np.ndarray(shape, dtype, block)

    def outbox(self, size: int) -> Bytes:
        """Allocate a temporary staging buffer of `size` bytes."""
        return self.temporary((size,), UINT8)

    def holds(self, *tensors: Any) -> bool:
        """Tell whether any of these tensors is in memory shared by new_array(). None is not."""
        if self.memory is None:
            return False
        arrays = (x for tensor in tensors for x in row_arrays(as_tensor(tensor)))
        return any(self.memory.holds(x) for x in arrays if x.size)

    def _allocate(self, size: int) -> Bytes | None:
        return self.memory.allocate(size) if self.memory and size else None

    def _vote(self, own: bool) -> list[bool]:
        return [record == b"\1" for record in share_record(self._links, bytes([own]))]
