"""A process group's connections and streams: how a call gets onto one, and how they end."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import distributed
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed.distributed_c10d import _world

from mc2emu.formats._dtypes import Array
from mc2emu.runtime._communicator import Communicator, from_transport, links_of
from mc2emu.runtime._errors import name_ranks
from mc2emu.runtime.transports._rendezvous import Meeting
from mc2emu.runtime.transports._socket_transport import SocketTransport
from mc2emu.runtime.transports._sockets import Sockets
from mc2emu.torch_npu import _clock, _dry
from mc2emu.torch_npu._rules import RefusedError, calling, rule
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.c10d._arrays import array_of
from mc2emu.torch_npu.c10d._calls import Calls
from mc2emu.torch_npu.c10d._dry_group import DryCalls, DryCommunicator, DryMessages
from mc2emu.torch_npu.c10d._messages import Messages, Post
from mc2emu.torch_npu.c10d._rules import check_tensors
from mc2emu.torch_npu.c10d._work import Handle, Queue, QueueEntry

Tensors = Sequence[Tensor]
Arrays = Sequence[Array]
Tasks = Iterable[Callable[[], object]]
_EXIT_SECONDS = 10.0  # that a process which ends waits for the calls of its open groups
_STAMPS = -1  # the tag of what goes with each message of an NPU tensor
_DEADLOCK = (
    "both ranks receive before they send, which hangs an NPU, as two ranks' messages run in order "
    "on one stream. Let one rank send first, or put both calls of both ranks in batch_isend_irecv"
)

_open_groups: weakref.WeakSet[GroupBase] = weakref.WeakSet()


class GroupBase(distributed.ProcessGroup):
    """A group with only its barrier and messages. It is its own backend object for every device."""

    supports_splitting = supports_coalescing = supports_time_estimate = False
    _backend_name = "mc2emu"

    def __init__(self, settings: Any, variables: Mapping[str, str] | None = None) -> None:
        """`variables` take the place of HCCL's environment variables for this group."""
        self._store, rank, size = settings.store, settings.group_rank, settings.group_size
        super().__init__(rank, size)
        self._timeout = settings.timeout.total_seconds()
        self._places = settings.global_ranks_in_group or range(size)
        self._communicators = [comm := self._connect()]
        if _clock.job().dry_ranks:
            self._calls: Calls = DryCalls(comm, self._places, variables or {})
            self._messages: Messages | DryMessages = DryMessages()
        else:
            connections = Meeting(self._store, rank, size, self._timeout).connect()
            self._calls = Calls(comm, self._places, variables or {})
            self._messages = Messages(Sockets(rank, connections))
        self._link_free = Counter[tuple[int, bool]]()  # by peer and direction, in predicted time
        self._posted = Counter[tuple[int, bool]]()  # by the same, how many messages have begun
        self._receives_ahead = Counter[int]()  # by peer, the last receive on the stream for it
        self._title = (
            f"the stream of process group {settings.group_id} ({name_ranks(self._places)})"
        )
        # As in torch_npu, each peer's messages have a stream of their own, unless they are batched.
        self._queue, self._peer_queues = Queue(self._title), dict[int, Queue]()
        self._is_batching = False
        # torch keeps a group's name in a native backend. This one refuses every call.
        (options := FakeProcessGroup.Options()).error_on_collective = True
        holder = FakeProcessGroup._create_internal(rank, size, options)
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in {"cpu", torch._C._get_accelerator().type}:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, holder)
        _open_groups.add(self)
        # This runs after the program's threads and its own exit hooks, and before the transports'.
        self._at_exit = weakref.finalize(self, self._close, _EXIT_SECONDS, True)

    def getBackendName(self) -> str:
        return self._backend_name

    def get_group_store(self) -> Any:
        return self._store

    def _set_group_desc(self, description: str) -> None:
        super()._set_group_desc(description)
        if description != "undefined":
            self._calls.ledger.description = self._calls.ledger.description or description

    def _get_backend(self, device: Any) -> GroupBase:
        return self

    def _get_sequence_number_for_group(self) -> int:
        return links_of(self._communicators[0]).phases

    @cached_property
    def _served(self) -> list[str]:
        """The types of device that the program made the group for. With no backend, the CPU too."""
        kinds = _world.pg_backend_config[self] + " cpu:" * (_world.pg_map[self][0] == "undefined")
        return [kind for kind in ("cpu", "npu") if f"{kind}:" in kinds]

    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, self._served))

    def shutdown(self) -> None:
        """Wait for the group's calls and close it. Raise an error that nothing has waited for."""
        self._close(None, raises=True)

    def abort(self) -> None:
        self._close(0, raises=False)

    def _drain(self, seconds: float | None) -> list[Queue]:
        """Wait for the group's calls, for at most `seconds`. Return the queues that are late."""
        deadline = None if seconds is None else time.monotonic() + seconds

        def left() -> float | None:
            return None if deadline is None else max(deadline - time.monotonic(), 0)

        late = [own for own in (self._queue, *self._peer_queues.values()) if not own.drain(left())]
        self._messages.drain(self._timeout if deadline is None else left() or 0)
        return late

    def _close(self, seconds: float | None, raises: bool) -> None:
        self._at_exit.detach()
        _open_groups.discard(self)
        late = self._drain(seconds)
        for comm in self._communicators if late else ():
            links_of(comm).interrupt("the process group was ended in the middle of a collective")
        self._messages.close()
        for own in late:
            own.drain(_EXIT_SECONDS)
        for comm in self._communicators:
            comm.close()
        for own in self._queue, *self._peer_queues.values():
            own.settle(raises and own not in late)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Handle:
        work = Handle("barrier", [])
        with self._queue.lock:
            if "npu" in self._served and torch.npu.is_initialized():
                self._queue.enter(work, _current_npu(), [], [])
                work.passes_all = True
            return self._run(work, [self._calls.barrier], opts)

    def monitored_barrier(self, timeout: timedelta | None = None, **options: bool) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Handle:
        return self._message(True, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Handle:
        return self._message(False, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Handle:
        return self._message(False, tensors, None, tag)

    def _start_coalescing(self, device: Any) -> None:
        """Put messages on the group's own stream. Each call still runs by itself."""
        self._is_batching = True

    def _end_coalescing(self, device: torch.device | str) -> Handle:
        work, self._is_batching = Handle("a batch of calls", []), False
        with self._queue.lock:
            if (device := torch.device(device)).type == "npu":
                self._queue.enter(work, _current_npu() if device.index is None else device, [], [])
            return self._queue.run(work, list, in_background=True)

    def _message(self, sends: bool, tensors: Tensors, peer: int | None, tag: int) -> Handle:
        other = "any rank" if peer is None else f"rank {peer}"
        name = f"send to {other}" if sends else f"recv from {other}"
        [x] = tensors = _plain(tensors, is_read=sends)
        reads, writes = (tensors, []) if sends else ([], tensors)
        with calling(name):
            on_npu = (device := check_tensors(name, reads, writes, self._served)).type == "npu"
            if peer is None:
                rule(not on_npu, "ProcessGroupHCCL does not support recv without src")
            elif not 0 <= peer < self.size():
                raise ValueError(f"the group has {self.size()} ranks")
            message = Handle(name, [] if on_npu else tensors, self._timeout)
            # HCCL ignores tags, and matches messages in order.
            post = Post(sends, array_of(x), peer, 0 if on_npu else tag, message, not on_npu)
        if peer is None or not on_npu:
            if peer is not None:
                self._calls.ledger.note_message(peer, x.nbytes, sends, message.pace)
            self._messages.post(post)
            return message
        queue = self._queue if self._is_batching else self._queue_for(peer)
        (work := Handle(name, tensors)).source = peer
        with queue.lock:
            queue.enter(work, device, reads, writes, overtakes=True)
            return queue.run(work, self._timed(post, peer, work), in_background=True)

    def _timed(self, post: Post, peer: int, work: Handle) -> Callable[[], None]:
        """Start a message and its stamp, and return what waits for them.

        A stamp has the sender's arrival, and how many receives its stream must finish first.
        """
        link, is_alone = (peer, post.sends), not self._is_batching
        sends_before, ahead = self._posted[peer, True], self._receives_ahead[peer]
        self._posted[link] += 1
        if is_alone and not post.sends:
            self._receives_ahead[peer] = self._posted[link]
        words = np.array([cast(QueueEntry, work.entry).clock[0], ahead * (is_alone and post.sends)])
        stamp = post._replace(x=words, tag=_STAMPS, work=Handle(work.name, [], self._timeout))
        self._messages.post(post)
        self._messages.post(stamp)

        def wait() -> None:
            post.work.join()
            stamp.work.join()
            arrival, senders_ahead = words.tolist()
            if is_alone and not post.sends:
                rule(senders_ahead <= sends_before, _DEADLOCK)
            pace = work.pace
            pace.now, pace.last_arrival = max(pace.now, self._link_free[link]), lambda: arrival
            self._calls.ledger.note_message(peer, post.x.nbytes, post.sends, pace)
            self._link_free[link] = pace.now

        return wait

    def _queue_for(self, peer: int) -> Queue:
        title = f"{self._title} for messages with rank {peer}"
        return self._peer_queues.get(peer) or self._peer_queues.setdefault(peer, Queue(title))

    def _connect(self) -> Communicator:
        if _clock.job().dry_ranks:
            return DryCommunicator(self.rank(), self._places)

        def transport(timeout: float) -> SocketTransport:
            made = SocketTransport(self._store, self.rank(), self.size(), timeout)
            made.places = self._places
            return made

        return from_transport(transport, self._timeout, None)

    def _collective(
        self,
        name: str,
        opts: Any,
        inputs: Tensors,
        outputs: Tensors,
        prepare: Callable[[Arrays, Arrays], Tasks],
    ) -> Handle:
        """Check a call and queue it. `prepare` takes its tensors as arrays, and gives its tasks."""
        in_place, outputs = inputs is outputs, _plain(outputs, is_read=False)
        inputs = outputs if in_place else _plain(inputs, is_read=True)
        try:
            device = check_tensors(name, inputs, () if in_place else outputs, self._served)
            sources = list(map(array_of, inputs))
            tasks = list(prepare(sources, sources if in_place else list(map(array_of, outputs))))
        except ValueError as error:
            raise RefusedError(f"{error}, in {name}") from None
        work = Handle(name, outputs or inputs)
        with self._queue.lock:
            if device.type == "npu":
                self._queue.enter(work, device, () if in_place else inputs, outputs)
                if _clock.job().dry_ranks and self.size() > 1:
                    _dry.forgotten(outputs)
            return self._run(work, tasks, opts)

    def _run(self, work: Handle, tasks: Tasks, opts: Any) -> Handle:
        def run() -> None:
            self._calls.pace = _clock.meeting(work.pace, links_of(self._communicators[0]))
            for task in tasks:
                task()

        return self._queue.run(work, run, getattr(opts, "asyncOp", True))


def _plain(tensors: Tensors, is_read: bool) -> Tensors:
    """Wait for the results of functional collectives, and apply a lazy conjugation or sign."""
    own = [x.trigger_wait() if hasattr(x, "trigger_wait") else x for x in tensors]
    if not any(x.is_conj() or x.is_neg() for x in own):
        return own
    if not is_read:
        raise RefusedError("a call cannot write to a conjugated or negated view; resolve it first")
    return [x.resolve_conj().resolve_neg() for x in own]


def _current_npu() -> torch.device:
    return torch.device("npu", torch.npu.current_device())


def _drain_in_a_child() -> None:
    """A process that multiprocessing has forked ends without its exit hooks, but runs this."""
    for group in list(_open_groups) if multiprocessing.parent_process() else ():
        group._drain(_EXIT_SECONDS)


def _forget_all() -> None:
    """In a forked child the groups have no sockets and no threads."""
    while _open_groups:
        _open_groups.pop()._at_exit.detach()


threading._register_atexit(_drain_in_a_child)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_all)
