"""A group's sends and receives. A thread moves their bytes, whether or not anyone waits."""

from __future__ import annotations

import os
import threading
from collections import deque
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import distributed

from mc2emu.formats._dtypes import Array
from mc2emu.runtime.transports._sockets import Message, Sockets
from mc2emu.torch_npu.c10d._arrays import bytes_of, fill
from mc2emu.torch_npu.c10d._work import Handle

_JOIN_SECONDS = 10


class Post(NamedTuple):
    """A send or a receive, and its handle."""

    sends: bool
    x: Array
    peer: int | None  # None receives from any rank
    tag: int
    work: Handle
    may_be_short: bool  # whether it takes a message that fills only the start of `x`, as Gloo does


class Messages:
    """One rank's messages in one group."""

    def __init__(self, sockets: Sockets) -> None:
        self._sockets, self._new = sockets, deque[Post]()
        self._moving: list[tuple[Post, Message]] = []
        self._sends: set[futures.Future[None]] = set()
        self._thread: threading.Thread | None = None
        self._lock, self._closed = threading.Lock(), False

    def post(self, post: Post) -> None:
        """Start a message."""
        with self._lock:
            if self._closed:
                raise ValueError("the process group has been destroyed")
            if self._thread is None:
                self._bell = os.eventfd(0, os.EFD_CLOEXEC)
                self._sockets.wake_on(self._bell)
                self._thread = threading.Thread(target=self._serve, name="mc2emu", daemon=True)
                self._thread.start()
            if post.sends:
                self._sends.add(post.work.outcome)
                post.work.outcome.add_done_callback(self._sends.discard)
            self._new.append(post)
            os.eventfd_write(self._bell, 1)

    def drain(self, seconds: float) -> None:
        """Wait this long for the sends."""
        futures.wait(list(self._sends), seconds)

    def close(self) -> None:
        """Fail whatever is unfinished."""
        with self._lock:
            thread, self._thread, self._closed = self._thread, None, True
            if thread:
                os.eventfd_write(self._bell, 1)
        if thread:
            thread.join(_JOIN_SECONDS)
        else:
            self._sockets.close()

    def _serve(self) -> None:
        sockets, is_last = self._sockets, False
        while not is_last:
            sockets.progress(None)
            is_last = self._closed
            while self._new:
                self._start(self._new.popleft())
            self._moving = [each for each in self._moving if not self._ends(*each, is_last)]
        sockets.close()
        with self._lock:
            os.close(self._bell)

    def _start(self, post: Post) -> None:
        start = self._sockets.send if post.sends else self._sockets.receive
        peer: Any = post.peer
        self._moving.append((post, start(bytes_of(post.x).data, peer, post.tag)))

    def _ends(self, post: Post, message: Message, is_last: bool) -> bool:
        if ends := message.size is not None or self._sockets.is_lost(post.peer) or is_last:
            post.work.run(partial(self._end, post, message))
        return ends

    def _end(self, post: Post, message: Message) -> None:
        if message.size is None or message.peer is None:
            cause = "the process group was destroyed" if self._closed else "that rank has left"
            raise distributed.DistBackendError(f"{post.work.name} failed: {cause}")
        post.work.source, room = message.peer, post.x.nbytes
        if message.size > room or (message.size < room and not post.may_be_short):
            raise ValueError(f"received {message.size:,} bytes for a tensor of {room:,} bytes")
        if not (post.sends or post.x.flags.c_contiguous):
            fill([post.x], np.asarray(message.view), ())
