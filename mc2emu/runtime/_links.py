"""One rank's links to its peers: a transport with timeouts, pacing and a count of bytes."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from mc2emu._arguments import number_above
from mc2emu.formats._dtypes import Array, Bytes
from mc2emu.runtime._errors import RankExitError, RankTimeoutError, name_ranks
from mc2emu.runtime._timeline import HostTimeline
from mc2emu.runtime.transports._shared_memory import SharedMemory
from mc2emu.runtime.transports._transport import TAGS, UNSENT_TAG, Transport

# The tag of messages that are neither counted nor paced; payloads use those below it.
CONTROL = TAGS - 1

_TWO_CALLERS = "two threads used one communicator at once; give each thread its own"
_UNTIMED, _REQUEST = nullcontext(), itemgetter(0)


@dataclass
class Stats:
    """What a rank has sent: data and scale bytes, once per destination, and no control messages."""

    bytes_sent: int = 0


def check_settings(timeout: float, link_gb_per_s: float | None) -> None:
    """Raise unless these are valid arguments for Links."""
    number_above(timeout, "timeout", 0)
    if link_gb_per_s is not None:
        number_above(link_gb_per_s, "link_gb_per_s", 1e-9)


class Links:
    """Transfers happen in phases, each a `with` block that all ranks go through together.

    A rank that fails within a phase leaves its messages half exchanged. So it sends its peers an
    exit notice, and raises again on every later use.
    """

    def __init__(
        self, transport: Transport[Any], timeout: float, link_gb_per_s: float | None
    ) -> None:
        self.rank, self.size = transport.rank, transport.size
        self.peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self.places = tuple(transport.places)
        self.shares_process = transport.shares_process
        self.copies_twice = transport.copies_twice
        self.stats = Stats()
        self.paced = link_gb_per_s is not None
        self.timeline: HostTimeline | None = None
        # When this rank reaches its next call, in predicted time; once agreed, the last rank's.
        self.arrival_ns = 0
        self._interrupted, self._interruption = threading.Event(), ""
        self._caller = threading.RLock()
        self._transport, self._timeout = transport, timeout
        self._seconds_per_byte = 1e-9 / link_gb_per_s if link_gb_per_s else 0.0
        self._busy_until: dict[tuple[int, int], float] = {}
        # The transport's pending requests, each with its peer.
        self._sends: list[tuple[Any, int]] = []
        self._receives: list[tuple[Any, int]] = []
        self._payload_senders: list[int] = []  # of the receives that are pending
        self._failure: Exception | None = None
        self._root_cause = ""
        dropped = f"rank {self.rank} dropped its communicator"
        weakref.finalize(self, transport.close, dropped).atexit = False

    @property
    def phases(self) -> int:
        """How many phases this rank has completed."""
        return self._transport.phases

    @property
    def closed(self) -> bool:
        """Whether this rank has sent its exit notice."""
        return self._transport.closed

    def __enter__(self) -> None:
        """Begin a phase: a set of transfers that every rank takes part in."""
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        if self._transport.closed:
            raise ValueError("the communicator is closed")

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self._transport.phases += 1
            return
        if isinstance(error, RankTimeoutError | RankExitError):
            self._failure = type(error)(*error.args)
        else:
            self._failure = RuntimeError(f"an earlier call was interrupted by {error!r}")
        self.close(error)

    def multiplied(self, rows: slice | Array, accumulator: Array) -> None:
        """Show a matmul's accumulator to the timeline, if there is one."""
        if self.timeline:
            self.timeline.multiplied(rows, accumulator)

    def send(self, buffer: Bytes, to: int, tag: int) -> None:
        """Start a send, which a later wait() completes."""
        self._sends.append((self._transport.send(buffer, to, tag), to))
        if tag != CONTROL:
            self.count(to, buffer.size)

    def count(self, to: int, size: int) -> None:
        """Count payload bytes that go to a peer, in a message or through shared memory."""
        if size:
            self.stats.bytes_sent += size
            if self.paced:
                self._occupy(self.rank, to, size)
            if self.timeline:
                self.timeline.sending(to, size)

    def receive(self, buffer: Bytes, source: int, tag: int) -> None:
        """Start a receive, which the next wait() completes."""
        self._receives.append((self._transport.receive(buffer, source, tag), source))
        if tag != CONTROL:
            self._payload_senders.append(source)
            if self.paced:
                self._occupy(source, self.rank, buffer.size)

    def wait(self, for_sends: bool = True) -> None:
        """Complete the transfers that were started. Paced links also wait out their delay.

        Without `for_sends`, sends on links that are not paced are left to a later wait.
        """
        if for_sends := for_sends or self.paced:
            self._receives += self._sends
            self._sends.clear()
        self._complete(self._receives)
        # If a sender has failed, its caller may have changed the buffer before it was read.
        if self._payload_senders:
            self._check_exits(self._payload_senders)
            self._payload_senders.clear()
        if for_sends:
            if self._busy_until:
                self._interrupted.wait(max(self._busy_until.values()) - time.monotonic())
                self._busy_until.clear()
            if self.timeline:
                self.timeline.delivered()
        self._check_interrupt()

    def share_memory(self) -> SharedMemory | None:
        """Open shared memory with this host's ranks. All must call this, just after an exchange."""
        return self._transport.share_memory(self._timeout)

    def raise_for(self, peer: int) -> None:
        """Wait for the exit notice of a peer that is known to have failed, and raise its cause."""
        self.receive(np.empty(0, np.uint8), peer, UNSENT_TAG)
        self.wait()

    @contextmanager
    def longer_timeout(self, factor: float = math.inf) -> Iterator[None]:
        """Multiply the timeout by `factor`. By default, wait until the peer answers or leaves."""
        timeout, self._timeout = self._timeout, self._timeout * factor
        try:
            yield
        finally:
            self._timeout = timeout

    def lock_for_call(self) -> threading.RLock:
        """Begin a call, and return the lock to release at its end.

        If two threads' calls overlap, both fail, because other ranks may order them differently.
        """
        if not self._caller.acquire(blocking=False):
            self.interrupt(_TWO_CALLERS)
            raise RuntimeError(_TWO_CALLERS)
        return self._caller

    def interrupt(self, cause: str) -> None:
        """From another thread, make the current wait and all later waits raise."""
        self._interruption = cause
        self._interrupted.set()

    def require_threads(self) -> None:
        """Raise unless a thread other than the main one may use the links."""
        if not self._transport.allows_threads:
            raise RuntimeError(
                "a fused operator communicates from a second thread, so MPI must be started with "
                "MPI_THREAD_SERIALIZED or better; leave mpi4py.rc.thread_level at its default"
            )

    def timed(self, track: str, name: str, turn: int | None = None) -> AbstractContextManager[None]:
        """Record the block on the timeline, if there is one."""
        return self.timeline.engine(track, name, turn) if self.timeline else _UNTIMED

    def close(self, error: BaseException | None = None) -> None:
        """Send the peers an exit notice, which names `error` as the cause if it is given."""
        if error is None:
            cause = f"rank {self.rank} closed its communicator"
        elif isinstance(error, RankTimeoutError | RankExitError):
            cause = self._root_cause or str(error)
        else:
            cause = f"rank {self.rank} raised {error!r}"
        abandoned = [request for request, _ in (*self._receives, *self._sends)]
        self._transport.close(cause, isinstance(error, RankTimeoutError), abandoned)

    def _complete(self, transfers: list[tuple[Any, int]]) -> None:
        progressed, interval = time.monotonic(), min(self._timeout / 8, 1)
        while unfinished := self._transport.wait([*map(_REQUEST, transfers)], interval):
            self._check_interrupt()
            if len(unfinished) < len(transfers):
                progressed = time.monotonic()
                transfers[:] = [transfers[index] for index in unfinished]
            awaited = [peer for _, peer in transfers]
            if time.monotonic() - progressed > self._timeout:
                raise RankTimeoutError(
                    f"rank {self.rank} timed out after {self._timeout:g} s waiting for "
                    + name_ranks(awaited)
                )
            self._check_exits(awaited)
        transfers.clear()

    def _occupy(self, source: int, to: int, size: int) -> None:
        free = max(self._busy_until.get((source, to), 0.0), time.monotonic())
        self._busy_until[source, to] = free + size * self._seconds_per_byte

    def _check_interrupt(self) -> None:
        if self._interrupted.is_set():
            raise RuntimeError(self._interruption)

    def _check_exits(self, awaited: list[int]) -> None:
        for peer in dict.fromkeys(awaited):
            notice = self._transport.exit_notice(peer)
            if notice and notice.phases <= self.phases:
                self._root_cause = notice.cause
                kind = RankTimeoutError if notice.timed_out else RankExitError
                raise kind(
                    f"rank {peer} left while rank {self.rank} was waiting for it: {notice.cause}"
                )
