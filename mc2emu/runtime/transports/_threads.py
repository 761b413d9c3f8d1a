"""The transport between threads of one process."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from mc2emu.formats._dtypes import Bytes
from mc2emu.runtime.transports._shared_memory import SharedMemory
from mc2emu.runtime.transports._transport import ExitNotice, Transport

# The worlds of split communicators, by name. A world's ranks keep it alive until all have found it.
_subworlds: WeakValueDictionary[str, ThreadWorld] = WeakValueDictionary()
_subworlds_lock = threading.Lock()
_LARGEST_BUFFER = 1 << 56


@dataclass(slots=True)
class _ThreadRequest:
    buffer: Bytes
    done: bool = False
    awaited: bool = False


class ThreadWorld:
    """The state that all thread ranks of a communicator share.

    There is no lock, as hundreds of threads would queue for it: each change is one dict operation,
    which is atomic.
    """

    def __init__(self, size: int) -> None:
        # By source, destination, tag and number among the messages with those three.
        self.unmatched: dict[tuple[int, int, int, int], _ThreadRequest] = {}
        self.wakeups: list[queue.SimpleQueue[None]] = [queue.SimpleQueue() for _ in range(size)]
        self.exit_notices: dict[int, ExitNotice] = {}
        self.exposed: list[list[Bytes]] = [[] for _ in range(size)]
        self.abandoned: set[int] = set()


class _ProcessMemory(SharedMemory):
    """An address is a buffer's number and an offset in it, so a view keeps its buffer alive."""

    def __init__(self, world: ThreadWorld, rank: int) -> None:
        super().__init__(peer for peer in range(len(world.wakeups)) if peer != rank)
        self._world, self._rank = world, rank

    def allocate(self, size: int) -> None:
        return None

    def holds(self, buffer: Bytes) -> bool:
        return False

    def expose(self, buffer: Bytes) -> int:
        (own := self._world.exposed[self._rank]).append(buffer)
        return (len(own) - 1) * _LARGEST_BUFFER

    def view(self, peer: int, address: int, size: int) -> Bytes:
        number, start = divmod(address, _LARGEST_BUFFER)
        return self._world.exposed[peer][number][start : start + size]

    def has_abandoned(self, peer: int) -> bool:
        return peer in self._world.abandoned

    def _withdraw(self) -> None:
        self._world.exposed[self._rank].clear()

    def _abandon(self) -> None:
        self._world.abandoned.add(self._rank)


class ThreadTransport(Transport[_ThreadRequest]):
    """Whichever side of a message comes second copies it, straight from buffer to buffer."""

    shares_process = True

    def __init__(self, world: ThreadWorld, rank: int) -> None:
        super().__init__(rank, len(world.wakeups))
        self.on_same_thread = WeakSet([self])  # closed when the rank's thread ends
        self._world = world
        self._posted: dict[tuple[int, int, int], int] = {}
        self._exits_seen = 0

    def send(self, buffer: Bytes, to: int, tag: int) -> _ThreadRequest:
        return self._post(buffer, self.rank, to, tag)

    def receive(self, buffer: Bytes, source: int, tag: int) -> _ThreadRequest:
        return self._post(buffer, source, self.rank, tag)

    def wait(self, requests: Sequence[_ThreadRequest], seconds: float) -> list[int]:
        deadline = time.monotonic() + seconds
        # Only the awaited request wakes this thread. Start with the last, which is likely to finish
        # last.
        for request in reversed(requests):
            request.awaited = True
            while not request.done:
                left = deadline - time.monotonic()
                if left <= 0 or self._someone_left():
                    return [index for index, other in enumerate(requests) if not other.done]
                with contextlib.suppress(queue.Empty):
                    self._world.wakeups[self.rank].get(timeout=left)
        self._exits_seen = 0
        return []

    def exit_notice(self, peer: int) -> ExitNotice | None:
        return self._world.exit_notices.get(peer)

    def subgroup(self, members: Sequence[int], name: str, timeout: float) -> ThreadTransport:
        with _subworlds_lock:
            world = _subworlds.setdefault(name, ThreadWorld(len(members)))
        transport = ThreadTransport(world, members.index(self.rank))
        transport.on_same_thread = self.on_same_thread
        self.on_same_thread.add(transport)
        return transport

    def share_memory(self, timeout: float) -> SharedMemory:
        return _ProcessMemory(self._world, self.rank)

    def _someone_left(self) -> bool:
        seen, self._exits_seen = self._exits_seen, len(self._world.exit_notices)
        return self._exits_seen > seen

    def _post(self, buffer: Bytes, source: int, to: int, tag: int) -> _ThreadRequest:
        number = self._posted[source, to, tag] = self._posted.get((source, to, tag), 0) + 1
        request = _ThreadRequest(buffer)
        other = self._world.unmatched.setdefault((source, to, tag, number), request)
        if other is not request:
            del self._world.unmatched[source, to, tag, number]
            sends = source == self.rank
            np.copyto(*((other.buffer, buffer) if sends else (buffer, other.buffer)))
            request.done = other.done = True
            if other.awaited:
                self._world.wakeups[to if sends else source].put(None)
        return request

    def _leave(self, notice: ExitNotice, abandoned: Sequence[_ThreadRequest]) -> None:
        self._world.exit_notices[self.rank] = notice
        for wakeup in self._world.wakeups:
            wakeup.put(None)
