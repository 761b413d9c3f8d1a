"""Tagged messages over a stream socket to each peer. They move only within this module's calls."""

from __future__ import annotations

import os
import select
import socket
import struct
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from weakref import WeakSet

_HEADER = struct.Struct("<qq")  # the tag, and the size in bytes


@dataclass(slots=True)
class Message:
    """A send or a receive. A receive's `peer` may be None, for any, until it is done."""

    peer: int | None
    view: memoryview
    size: int | None = None  # of what was sent, once it is done; it may differ from the view's


class Sockets:
    """One rank's connections, for one thread at a time.

    Messages with the same ends and tag match in order. One that comes before its receive is kept.
    """

    def __init__(self, rank: int, connections: Mapping[int, socket.socket]) -> None:
        self._rank, self._open = rank, dict(connections)
        self._peers = {own.fileno(): peer for peer, own in connections.items()}
        self._poller = select.poll()
        self._unsent = {peer: deque[tuple[list[memoryview], Message]]() for peer in connections}
        self._posted: dict[tuple[int | None, int], deque[Message]] = defaultdict(deque)
        self._early: dict[tuple[int, int], deque[memoryview]] = defaultdict(deque)
        self._headers = {peer: memoryview(bytearray(_HEADER.size)) for peer in connections}
        self._readers = {peer: self._buffers_for(peer) for peer in connections}
        self._unfilled = {peer: next(reader) for peer, reader in self._readers.items()}
        for own in connections.values():
            own.setblocking(False)
            self._poller.register(own, select.POLLIN)
        _all.add(self)

    def send(self, view: memoryview, peer: int, tag: int) -> Message:
        """Start a send of bytes. It is done once the kernel has them all."""
        message = Message(peer, view)
        if peer == self._rank:
            self._deliver(memoryview(bytes(view)), peer, tag)
            message.size = len(view)
        elif peer in self._open:
            self._unsent[peer].append(([memoryview(_HEADER.pack(tag, len(view))), view], message))
            if len(self._unsent[peer]) == 1 and not self._write(peer):
                self._poller.modify(self._open[peer], select.POLLIN | select.POLLOUT)
        return message

    def receive(self, view: memoryview, peer: int | None, tag: int) -> Message:
        """Start a receive. It takes as many of the message's bytes as fit."""
        self._posted[peer, tag].append(message := Message(peer, view))
        for source in [*self._unsent, self._rank] if peer is None else [peer]:
            if early := self._early.get((source, tag)):
                self._deliver(early.popleft(), source, tag)
                break
        return message

    def is_lost(self, peer: int | None) -> bool:
        """Tell whether nothing more can come from a peer. None stands for all of them."""
        return not self._open if peer is None else peer != self._rank and peer not in self._open

    def wake_on(self, descriptor: int) -> None:
        """Make `progress` return when this eventfd is written."""
        self._poller.register(descriptor, select.POLLIN)

    def progress(self, seconds: float | None) -> bool:
        """Wait at most this long until bytes can move, and move them. Tell whether any could."""
        ready = self._poller.poll(seconds and 1000 * seconds)
        for descriptor, events in ready:
            if (peer := self._peers.get(descriptor)) is None:
                os.eventfd_read(descriptor)
                continue
            if events & select.POLLOUT and self._write(peer):
                self._poller.modify(descriptor, select.POLLIN)
            if events & ~select.POLLOUT:
                self._read(peer)
        return bool(ready)

    def close(self) -> None:
        """Close the sockets. What the kernel has is still delivered."""
        for peer in list(self._open):
            self._drop(peer)

    def _write(self, peer: int) -> bool:
        """Send what the socket takes, and tell whether that was all."""
        unsent = self._unsent[peer]
        try:
            while unsent:
                views, message = unsent[0]
                count = self._open[peer].sendmsg(views, (), socket.MSG_NOSIGNAL)
                while views and count >= len(views[0]):
                    count -= len(views.pop(0))
                if views:
                    views[0] = views[0][count:]
                    return False
                message.size = len(unsent.popleft()[1].view)
        except BlockingIOError:
            return False
        except OSError:  # the peer has gone, but what it sent before can still be read
            unsent.clear()
        return True

    def _read(self, peer: int) -> None:
        """Read as much as has come, up to the end of a message."""
        view = self._unfilled[peer]
        try:
            while count := self._open[peer].recv_into(view):
                self._unfilled[peer] = view = view[count:] or next(self._readers[peer])
                if view is self._headers[peer]:
                    return
        except BlockingIOError:
            return
        except OSError:
            pass
        self._drop(peer)

    def _buffers_for(self, peer: int) -> Iterator[memoryview]:
        """Yield the buffers that a peer's bytes fill, one after the other."""
        header = self._headers[peer]
        while True:
            yield header
            tag, size = _HEADER.unpack(header)
            posted = self._posted.get((peer, tag))
            if posted and len(posted[0].view) == size:
                message = posted.popleft()
                if size:
                    yield message.view
                message.size = size
            else:
                data = memoryview(bytearray(size))
                if size:
                    yield data
                self._deliver(data, peer, tag)

    def _deliver(self, data: memoryview, peer: int, tag: int) -> None:
        if posted := self._posted.get((peer, tag)) or self._posted.get((None, tag)):
            message = posted.popleft()
            message.view[: len(data)] = data[: len(message.view)]
            message.peer, message.size = peer, len(data)
        else:
            self._early[peer, tag].append(data)

    def _drop(self, peer: int) -> None:
        self._poller.unregister(own := self._open.pop(peer))
        del self._peers[own.fileno()], self._readers[peer], self._unfilled[peer]
        self._unsent[peer].clear()
        own.close()


def _close_all() -> None:
    for each in list(_all):
        each.close()


# A forked child must neither speak for its parent, nor hide its death by keeping a socket open.
_all = WeakSet[Sockets]()
os.register_at_fork(after_in_child=_close_all)
