"""The transport between the processes of a torch.distributed group, over Gloo.

A Gloo request completes only when it is waited on. That wait cannot be interrupted, and if it times
out, Gloo closes all connections. So a separate thread waits, and the connections are private.
"""

from __future__ import annotations

import atexit
import time
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from mc2emu._extras import require_extra
from mc2emu._limits import rank_count
from mc2emu.formats._dtypes import Bytes
from mc2emu.runtime._errors import RankTimeoutError, name_ranks
from mc2emu.runtime.transports._transport import EXIT_NOTICE_BYTES, TAGS, ExitNotice, Transport

_POLL_SECONDS = 0.05
_FOREVER = timedelta(days=365)
_EXIT_TAG = TAGS
_UNUSED_TAG = TAGS + 1
# Gloo drops what a socket has yet to send when it closes, so an exiting rank waits for its peers.
# It cannot wait long, as it may have failed while they are in a barrier of their own.
_LINGER = 2.0


class _GlooRequest(NamedTuple):
    peer: int
    arrived: futures.Future[bool]  # False if the connection was lost


class GlooTransport(Transport[_GlooRequest]):
    """One of `size` ranks that meet through a torch.distributed store."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        import torch

        super().__init__(rank, rank_count(size, "the number of ranks"))
        _transports[:] = [t for t in _transports if not t._all_have_left()]
        self._tensor, self._store = torch.from_numpy, store
        self._gloo = self._connect(store, timedelta(seconds=min(timeout, _FOREVER.total_seconds())))
        self._waiter = futures.ThreadPoolExecutor(1, f"mc2emu gloo {rank}")
        self._lost: set[int] = set()
        # Gloo fills a buffer even if nobody waits on it. An extra last byte becomes 1 on arrival.
        self._notices = {
            p: np.zeros(EXIT_NOTICE_BYTES + 1, np.uint8) for p in range(size) if p != rank
        }
        self._posted = [
            self._gloo.recv([self._tensor(note)], peer, _EXIT_TAG)
            for peer, note in self._notices.items()
        ]
        _transports.append(self)

    def send(self, buffer: Bytes, to: int, tag: int) -> _GlooRequest:
        # torch warns of a read-only array.
        return self._post(self._gloo.send, np.require(buffer, requirements="W"), to, tag)

    def receive(self, buffer: Bytes, source: int, tag: int) -> _GlooRequest:
        return self._post(self._gloo.recv, buffer, source, tag)

    def wait(self, requests: Sequence[_GlooRequest], seconds: float) -> list[int]:
        futures.wait([request.arrived for request in requests[-1:]], min(seconds, _POLL_SECONDS))
        unfinished = []
        for index, (peer, arrived) in enumerate(requests):
            if not (done := arrived.done()) or not arrived.result():
                unfinished.append(index)
                if done:
                    self._lost.add(peer)
        return unfinished

    def exit_notice(self, peer: int) -> ExitNotice | None:
        if self._notices[peer][-1]:
            return ExitNotice.from_bytes(self._notices[peer][:-1].tobytes())
        if peer in self._lost:
            return ExitNotice(0, f"the connection to rank {peer} was lost", timed_out=False)
        return None

    def subgroup(self, members: Sequence[int], name: str, timeout: float) -> GlooTransport:
        from torch import distributed

        store = distributed.PrefixStore(name, self._store)
        return GlooTransport(store, members.index(self.rank), len(members), timeout)

    def _connect(self, store: Any, timeout: timedelta) -> Any:
        from torch import distributed

        # Each rank counts its own communicators on this store, and so all agree on the number.
        counters = [f"mc2emu/count/{rank}" for rank in range(self.size)]
        number = store.add(counters[self.rank], 1)
        own = distributed.PrefixStore(f"mc2emu/{number}", store)
        try:
            return distributed.ProcessGroupGloo(own, self.rank, self.size, timeout)
        except RuntimeError:  # each kind of store has its own way to time out
            if not (late := [r for r, key in enumerate(counters) if store.add(key, 0) < number]):
                raise
            raise RankTimeoutError(
                f"rank {self.rank} timed out after {timeout.total_seconds():g} s waiting for "
                f"{name_ranks(late)} to create the Communicator"
            ) from None

    def _post(self, start: Any, buffer: Bytes, peer: int, tag: int) -> _GlooRequest:
        work = None
        with suppress(RuntimeError):
            work = start([self._tensor(buffer)], peer, tag)
        return _GlooRequest(peer, self._waiter.submit(_arrives, work))

    def _leave(self, notice: ExitNotice, abandoned: Sequence[_GlooRequest]) -> None:
        note = self._tensor(np.frombuffer(bytearray(notice.to_bytes() + b"\1"), np.uint8))
        for peer in self._notices:
            with suppress(RuntimeError):
                self._posted.append(self._gloo.send([note], peer, _EXIT_TAG))
        if not all(request.arrived.done() for request in abandoned):
            # Force a timeout. Nothing else releases the waiting thread, which would keep the
            # process alive.
            for peer in self._notices:
                with suppress(RuntimeError):
                    never = self._gloo.recv([note.clone()], peer, _UNUSED_TAG)
                    never.wait(timedelta(seconds=_POLL_SECONDS))
            self._lost.update(self._notices)
        self._waiter.shutdown(wait=False)

    def _all_have_left(self) -> bool:
        return self.closed and all(map(self.exit_notice, self._notices))


def transport_on(group: Any, timeout: float) -> GlooTransport:
    """Connect the ranks of a process group, or of the default one."""
    require_extra("torch", "torch", "Communicator.from_torch")
    from torch import distributed

    if not distributed.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    group = distributed.group.WORLD if group is None else group
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"group must be a process group with this rank in it, got {group!r}")
    transport = GlooTransport(group.get_group_store(), group.rank(), group.size(), timeout)
    transport.places = distributed.get_process_group_ranks(group)
    return transport


def _arrives(work: Any) -> bool:
    with suppress(RuntimeError):
        return work is not None and work.wait(_FOREVER)
    return False


# The open transports, and closed ones whose messages a peer may still need.
_transports: list[GlooTransport] = []


@atexit.register
def _finish() -> None:
    for transport in _transports:
        transport.close(f"rank {transport.rank} exited")
    deadline = time.monotonic() + _LINGER
    while not all(t._all_have_left() for t in _transports) and time.monotonic() < deadline:
        time.sleep(0.005)
    _transports.clear()
