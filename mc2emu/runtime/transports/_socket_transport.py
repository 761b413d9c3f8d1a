"""The transport between the processes of a torch.distributed group, over sockets of its own."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from mc2emu._extras import require_extra
from mc2emu._limits import rank_count
from mc2emu.formats._dtypes import Bytes
from mc2emu.runtime.transports._arena import Arena, open_arena
from mc2emu.runtime.transports._rendezvous import Meeting
from mc2emu.runtime.transports._sockets import Message, Sockets
from mc2emu.runtime.transports._transport import EXIT_NOTICE_BYTES, TAGS, ExitNotice, Transport

_EXIT_TAG = TAGS
# Waking from a sleep takes longer than a small collective, so a wait polls at first.
_SPIN_SECONDS, _POLL_SECONDS = 1e-3, 0.05


class SocketTransport(Transport[Message]):
    """One of `size` ranks that meet through a torch.distributed store."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, rank_count(size, "the number of ranks"))
        self._store = store
        self._meeting = Meeting(store, rank, size, timeout)
        self._sockets = Sockets(rank, connections := self._meeting.connect())
        self._notices = {
            peer: self._sockets.receive(memoryview(bytearray(EXIT_NOTICE_BYTES)), peer, _EXIT_TAG)
            for peer in connections
        }
        self._missed: set[int | None] = set()  # peers that were lost before a message was done
        # Importing torch has registered weakref's exit hook, so this runs after the program's own.
        self._at_exit = weakref.finalize(self, self.close, f"rank {rank} exited")

    def send(self, buffer: Bytes, to: int, tag: int) -> Message:
        return self._sockets.send(buffer.data, to, tag)

    def receive(self, buffer: Bytes, source: int, tag: int) -> Message:
        return self._sockets.receive(buffer.data, source, tag)

    def wait(self, requests: Sequence[Message], seconds: float) -> list[int]:
        start, sockets = time.monotonic(), self._sockets
        for request in requests:
            while request.size is None:
                waited = time.monotonic() - start
                if not sockets.progress(0 if waited < _SPIN_SECONDS else _POLL_SECONDS):
                    os.sched_yield()
                if request.size is None and waited > min(seconds, _POLL_SECONDS):
                    left = [index for index, each in enumerate(requests) if each.size is None]
                    self._missed.update(filter(sockets.is_lost, (requests[i].peer for i in left)))
                    return left
        return []

    def exit_notice(self, peer: int) -> ExitNotice | None:
        if (notice := self._notices[peer]).size is not None:
            return ExitNotice.from_bytes(notice.view.tobytes())
        if peer in self._missed:
            return ExitNotice(0, f"the connection to rank {peer} was lost", timed_out=False)
        return None

    def subgroup(self, members: Sequence[int], name: str, timeout: float) -> SocketTransport:
        from torch import distributed

        store = distributed.PrefixStore(name, self._store)
        return SocketTransport(store, members.index(self.rank), len(members), timeout)

    def copies_twice(self) -> bool:
        return True

    def share_memory(self, timeout: float) -> Arena | None:
        ranks = self._meeting.neighbours
        return open_arena(self.rank, len(ranks), partial(self._meeting.all_gather, ranks=ranks))

    def _leave(self, notice: ExitNotice, abandoned: Sequence[Message]) -> None:
        self._at_exit.detach()
        # Behind a message that is only partly sent the notice is dropped, and the peer finds the
        # connection lost.
        for peer in self._notices:
            self._sockets.send(memoryview(notice.to_bytes()), peer, _EXIT_TAG)
        self._sockets.close()


def transport_on(group: Any, timeout: float) -> SocketTransport:
    """Connect the ranks of a process group, or of the default one."""
    require_extra("torch", "torch", "Communicator.from_torch")
    from torch import distributed

    if not distributed.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    group = distributed.group.WORLD if group is None else group
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"group must be a process group with this rank in it, got {group!r}")
    transport = SocketTransport(group.get_group_store(), group.rank(), group.size(), timeout)
    transport.places = distributed.get_process_group_ranks(group)
    return transport
