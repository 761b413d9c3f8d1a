"""The transport between MPI processes. It polls, as a blocking call could not be timed out."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, cast

from mc2emu._limits import rank_count
from mc2emu.formats._dtypes import Bytes
from mc2emu.runtime._errors import RankExitError, RankTimeoutError, name_ranks
from mc2emu.runtime.transports._arena import Arena, open_arena
from mc2emu.runtime.transports._mpi import (
    MpiComm,
    abort,
    allows_cross_memory_attach,
    exiting_after,
    wait_for_every_rank_to_start_mpi,
)
from mc2emu.runtime.transports._transport import EXIT_NOTICE_BYTES, TAGS, ExitNotice, Transport

if TYPE_CHECKING:
    from mpi4py import MPI

_POLL_SECONDS = 0.05
_SPIN_SECONDS = 0.02
_SLEEP_SECONDS = 0.0005
_EXIT_TAG = TAGS
_ROLL_CALL_TAG = TAGS + 1
_SUBGROUP_TAG = TAGS + 2
# How long an exiting rank waits for ranks that it has already timed out on.
_EXIT_WAIT_SECONDS = 10.0


class MpiTransport(Transport["MPI.Request"]):
    """Point-to-point messages on a private duplicate of an MPI communicator."""

    def __init__(self, parent: MpiComm | None, timeout: float) -> None:
        world = wait_for_every_rank_to_start_mpi(timeout)
        _close_transports_at_exit()
        from mpi4py import MPI

        if parent is None:
            parent = world
        elif not isinstance(parent, MPI.Intracomm) or parent == MPI.COMM_NULL:
            raise TypeError(f"mpi_comm must be an intracommunicator with this rank, got {parent!r}")
        super().__init__(parent.Get_rank(), rank_count(parent.Get_size(), "the number of ranks"))
        own, job = parent.Get_group(), world.Get_group()
        if MPI.UNDEFINED not in (places := own.Translate_ranks(range(self.size), job)):
            self.places = places
        for group in own, job:
            group.Free()
        for transport in list(_transports):
            transport._free_if_quiet()
        self._test_all, self._mpi_error = MPI.Request.Testall, MPI.Exception
        self.allows_threads = MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        self._stalled = False
        self._comm = self._duplicate(parent, timeout)
        self._notices = {
            p: bytearray(EXIT_NOTICE_BYTES) for p in range(self.size) if p != self.rank
        }
        self._notice_receives = {
            p: self._comm.Irecv(n, p, _EXIT_TAG) for p, n in self._notices.items()
        }
        self._notice_sends: list[MPI.Request] = []
        self._abandoned: Sequence[MPI.Request] = ()
        self._timed_out = False
        _transports.append(self)
        vendor, version = MPI.get_vendor()
        if self.size == world.Get_size() and vendor == "Open MPI" and version < (5,):
            _exit_barrier_on[:] = [world]

    def send(self, buffer: Bytes, to: int, tag: int) -> MPI.Request:
        return self._comm.Isend(buffer, to, tag)

    def receive(self, buffer: Bytes, source: int, tag: int) -> MPI.Request:
        return self._comm.Irecv(buffer, source, tag)

    def wait(self, requests: Sequence[MPI.Request], seconds: float = _POLL_SECONDS) -> list[int]:
        # A blocking wait spins, and starves the ranks with work when ranks outnumber cores. So
        # this yields the core between tests, and sleeps once nothing has finished for a while.
        start = time.monotonic()
        try:
            while not self._test_all(requests):
                waited = time.monotonic() - start
                if waited > seconds or waited > _POLL_SECONDS:
                    left = [index for index, request in enumerate(requests) if not request.Test()]
                    self._stalled = len(left) == len(requests)
                    return left
                if waited < _SPIN_SECONDS and not self._stalled:
                    os.sched_yield()
                else:
                    time.sleep(_SLEEP_SECONDS)
        except self._mpi_error as error:
            # A large message is read from its sender's memory, which may be gone by then.
            raise RankExitError(
                f"MPI failed a request of rank {self.rank}, as it does when a rank has died or "
                f"too many communicators are open: {error}"
            ) from error
        self._stalled = False
        return []

    def exit_notice(self, peer: int) -> ExitNotice | None:
        has_left = self._notice_receives[peer].Test()
        return ExitNotice.from_bytes(self._notices[peer]) if has_left else None

    def subgroup(self, members: Sequence[int], name: str, timeout: float) -> MpiTransport:
        # Create_group has no nonblocking form, but all members have just answered a message.
        group = (everyone := self._comm.Get_group()).Incl(members)
        with exiting_after(timeout):
            parent = self._comm.Create_group(group, _SUBGROUP_TAG)
        transport = MpiTransport(parent, timeout)
        for handle in everyone, group, parent:
            handle.Free()
        return transport

    def copies_twice(self) -> bool:
        return not allows_cross_memory_attach()

    def share_memory(self, timeout: float) -> Arena | None:
        from mpi4py import MPI

        # These calls block, but all ranks have just answered.
        with exiting_after(timeout):
            host = self._comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
            arena = open_arena(self.rank, host.Get_size(), cast(MpiComm, host).allgather)
            host.Free()
        return arena

    def _leave(self, notice: ExitNotice, abandoned: Sequence[MPI.Request]) -> None:
        note = notice.to_bytes()
        # The library may still use the buffers of abandoned requests, so those must stay alive.
        self._abandoned, self._timed_out = abandoned, notice.timed_out
        self._notice_sends = [self._comm.Isend(note, peer, _EXIT_TAG) for peer in self._notices]

    def _free_if_quiet(self) -> None:
        """Free the duplicate if no message is pending; a later communicator would receive it."""
        if not self.closed or self._abandoned:
            return
        if self._test_all([*self._notice_sends, *self._notice_receives.values()]):
            notices = map(self.exit_notice, self._notices)
            if all(notice and notice.phases == self.phases for notice in notices):
                self._comm.Free()
            _transports.remove(self)

    def _await_exit_notices(self, seconds: float) -> list[int]:
        """Wait for all peers' exit notices. After a timeout, wait `seconds` and list the rest."""
        deadline = time.monotonic() + seconds
        requests = [*self._notice_sends, *self._notice_receives.values()]
        while requests := [requests[index] for index in self.wait(requests)]:
            if self._timed_out and time.monotonic() > deadline:
                return [peer for peer in self._notices if not self.exit_notice(peer)]
        return []

    def _duplicate(self, parent: MpiComm, timeout: float) -> MpiComm:
        comm, request = parent.Idup()
        deadline = time.monotonic() + timeout
        while self.wait([request]):
            if time.monotonic() > deadline or parent.Iprobe(tag=_ROLL_CALL_TAG):
                # MPI cannot finalize with this duplication under way, nor cancel it.
                error = RankTimeoutError(
                    f"rank {self.rank} timed out after {timeout:g} s waiting for "
                    f"{self._roll_call(parent)} to create the Communicator"
                )
                atexit.register(abort, parent, f"mc2emu: ending the job: {error}\n")
                raise error
        return comm

    def _roll_call(self, parent: MpiComm) -> str:
        """Name the missing ranks. This sends on the user's communicator, so only failures do."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        for peer in peers:
            parent.Isend(b"", peer, _ROLL_CALL_TAG).Free()
        answers = [parent.Irecv(bytearray(), peer, _ROLL_CALL_TAG) for peer in peers]
        deadline = time.monotonic() + 1
        while (silent := self.wait(answers)) and time.monotonic() < deadline:
            pass
        return name_ranks(peers[index] for index in silent) if silent else "a late rank"


# The open transports, and closed ones that may still have messages in flight.
_transports: list[MpiTransport] = []
# Holds COMM_WORLD under Open MPI 4, once all its ranks are known to call _finish at exit.
_exit_barrier_on: list[MpiComm] = []


def silent_ranks(seconds: float) -> list[int]:
    """After a timeout, return the ranks that send no exit notice within `seconds`."""
    return next((t._await_exit_notices(seconds) for t in _transports if t._timed_out), [])


@cache
def _close_transports_at_exit() -> None:
    import mpi4py
    from mpi4py import MPI

    # MPI_Finalize deletes the attributes of COMM_SELF first, which covers a program that calls it.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: _finish("finalized MPI"))
    MPI.COMM_SELF.Set_attr(key, True)
    # When mpi4py finalizes, Python can no longer run that callback. A process that will not reach
    # MPI_Finalize must not wait for its peers, as it is its exit that ends them.
    if mpi4py.rc.initialize if mpi4py.rc.finalize is None else mpi4py.rc.finalize:
        atexit.register(_finish, "exited")
    set_abort_status = MPI._set_abort_status

    def abort_at_exit(status: int) -> None:
        """`python -m mpi4py` calls this for a failing exit status, which nothing else reveals."""
        if status:
            atexit.unregister(_finish)
        set_abort_status(status)

    MPI._set_abort_status = abort_at_exit


def _finish(how: str) -> None:
    transports = list(_transports)
    _transports.clear()
    for transport in transports:
        transport.close(f"rank {transport.rank} {how}")
    for transport in transports:
        if stuck := transport._await_exit_notices(_EXIT_WAIT_SECONDS):
            abort(transport._comm, f"mc2emu: ending the job: {name_ranks(stuck)} never answered\n")
    # Open MPI 4's launcher can hang if one rank aborts while another is in MPI_Finalize. The wait
    # is bounded, as a rank that is about to abort takes no part.
    while _exit_barrier_on:
        barrier, deadline = _exit_barrier_on.pop().Ibarrier(), time.monotonic() + _EXIT_WAIT_SECONDS
        while transports[0].wait([barrier]) and time.monotonic() < deadline:
            pass
