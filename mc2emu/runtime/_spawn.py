"""Ranks as threads of this process."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from mc2emu._cores import shared_among
from mc2emu._limits import rank_count
from mc2emu._memory import start_thread
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.runtime._communicator import Communicator, from_transport
from mc2emu.runtime._errors import RankExitError
from mc2emu.runtime._interpreter import tuned_for
from mc2emu.runtime._links import check_settings
from mc2emu.runtime.transports._threads import ThreadTransport, ThreadWorld

_T = TypeVar("_T")

# How long a failed job waits for ranks that are busy in the user's own code.
_GRACE = 1.0


def spawn(
    fn: Callable[[Communicator], _T],
    ranks: int = 8,
    timeout: float = 300,
    link_gb_per_s: float | None = None,
    machine: MachineLike | None = None,
) -> list[_T]:
    """Call `fn(comm)` on one thread for each rank, and return the results in rank order.

    No MPI is needed. If a rank raises, the others are woken, and its exception is raised here with
    a note that names the rank. The other arguments are as for Communicator.

    >>> import numpy as np
    >>> spawn(lambda comm: comm.all_reduce(np.float32([comm.rank])).item(), ranks=3)
    [3.0, 3.0, 3.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of a Communicator, got {fn!r}")
    ranks = rank_count(ranks)
    check_settings(timeout, link_gb_per_s)
    settings = timeout, link_gb_per_s, None if machine is None else parse_machine(machine)

    world = ThreadWorld(ranks)
    transports = [ThreadTransport(world, rank) for rank in range(ranks)]
    results: list[Any] = [None] * ranks
    ended: queue.SimpleQueue[tuple[int, BaseException | None]] = queue.SimpleQueue()

    started = threading.Event()

    def run(rank: int) -> None:
        started.wait()  # so that no rank uses up memory that later threads need to start
        if transports[rank].closed:
            return
        failure = None
        try:
            with from_transport(lambda _: transports[rank], *settings) as comm:
                results[rank] = fn(comm)
        except BaseException as error:
            failure = None if isinstance(error, SystemExit) and not error.code else error
        for transport in list(transports[rank].on_same_thread):
            transport.close(
                f"rank {rank} of the job " + (f"raised {failure!r}" if failure else "ended")
            )
        ended.put((rank, failure))

    # A rank that is stuck in the user's code cannot be stopped, and must not keep Python alive.
    threads = [
        threading.Thread(target=run, args=(rank,), name=f"mc2emu rank {rank}", daemon=True)
        for rank in range(ranks)
    ]
    try:
        # Where BLAS has one pool for the whole process, the ranks' threads cannot size it.
        with shared_among(ranks), tuned_for(ranks):
            for thread in threads:
                start_thread(thread)
            started.set()
            _await_ranks(ended, ranks)
    finally:
        for transport in (member for first in transports for member in list(first.on_same_thread)):
            transport.close("the job was ended")
        started.set()
    for thread in threads:
        thread.join()
    return results


def _await_ranks(ended: queue.SimpleQueue[tuple[int, BaseException | None]], ranks: int) -> None:
    failures: list[tuple[int, BaseException]] = []
    deadline = None
    for _ in range(ranks):
        try:
            rank, error = ended.get(timeout=deadline and max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            break
        if error is not None:
            failures.append((rank, error))
            deadline = deadline or time.monotonic() + _GRACE
    if failures:
        # Prefer the root cause: a rank that only lost a peer may report before that peer does.
        rank, error = min(failures, key=lambda failure: isinstance(failure[1], RankExitError))
        error.add_note(f"raised on rank {rank} of {ranks}")
        raise error
