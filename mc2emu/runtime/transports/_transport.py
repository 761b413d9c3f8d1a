"""The interface of a transport, which moves bytes between ranks."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from mc2emu.formats._dtypes import Bytes
from mc2emu.runtime.transports._shared_memory import SharedMemory

Request = TypeVar("Request")

# MPI guarantees tags up to 32767. Those from TAGS upward are reserved for the transport.
TAGS = 32000
UNSENT_TAG = 32767  # no message has it
_EXIT_NOTICE = struct.Struct("<q?500s")
EXIT_NOTICE_BYTES = _EXIT_NOTICE.size


class ExitNotice(NamedTuple):
    """What a rank sends its peers when it closes its communicator, fails or exits."""

    phases: int  # how many phases it completed; all their messages have been sent
    cause: str  # the root cause, which may be on another rank
    timed_out: bool

    def to_bytes(self) -> bytes:
        """Serialize it into EXIT_NOTICE_BYTES bytes. A long cause is truncated."""
        return _EXIT_NOTICE.pack(self.phases, self.timed_out, self.cause.encode(errors="replace"))

    @staticmethod
    def from_bytes(note: bytes | bytearray) -> ExitNotice:
        """Undo to_bytes."""
        phases, timed_out, cause = _EXIT_NOTICE.unpack(note)
        return ExitNotice(phases, cause.rstrip(b"\0").decode(errors="replace"), timed_out)


class Transport(ABC, Generic[Request]):
    """One rank's endpoint. Messages with the same source, destination and tag match in order."""

    allows_threads = True  # whether any thread may call it, one at a time
    shares_process = False  # whether all ranks are threads of one process

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.places: Sequence[int] = range(size)  # each rank's number in the whole job
        self.phases = 0
        self.closed = False

    @abstractmethod
    def send(self, buffer: Bytes, to: int, tag: int) -> Request:
        """Start a send."""

    @abstractmethod
    def receive(self, buffer: Bytes, source: int, tag: int) -> Request:
        """Start a receive of exactly the buffer's size."""

    @abstractmethod
    def wait(self, requests: Sequence[Request], seconds: float) -> list[int]:
        """Wait for all of these requests, and return the indices of unfinished ones.

        It returns after about `seconds` at the latest, and soon after a peer has left.
        """

    @abstractmethod
    def exit_notice(self, peer: int) -> ExitNotice | None:
        """Return a peer's exit notice, or None if it has not left."""

    @abstractmethod
    def subgroup(self, members: Sequence[int], name: str, timeout: float) -> Transport[Request]:
        """Connect `members`, numbered in that order. All of them call, with the same new name."""

    def copies_twice(self) -> bool:
        """Tell whether a large message within a host is copied through an intermediate buffer."""
        return False

    def share_memory(self, timeout: float) -> SharedMemory | None:
        """Open shared memory with this host's ranks, or return None. All ranks call, once."""
        return None

    def close(self, cause: str, timed_out: bool = False, abandoned: Sequence[Request] = ()) -> None:
        """Send the exit notice, once, without waiting for any peer."""
        if not self.closed:
            self.closed = True
            self._leave(ExitNotice(self.phases, cause, timed_out), abandoned)

    @abstractmethod
    def _leave(self, notice: ExitNotice, abandoned: Sequence[Request]) -> None: ...
