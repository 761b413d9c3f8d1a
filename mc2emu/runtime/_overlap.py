"""Runs a list of jobs, overlapping communication with computation.

MPI makes progress only inside MPI calls. So a worker thread runs the comm jobs and makes every call
on the transport, while the caller's thread runs the other jobs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from mc2emu._memory import start_thread
from mc2emu.calls._jobs import COMM, Job, Key
from mc2emu.runtime._links import Links


def run_overlapped(jobs: Sequence[Job], work: Callable[[Job], None], links: Links) -> None:
    """Run each job after its dependencies, and raise the first failure."""
    changed = threading.Condition()
    idle = threading.Event()
    done: set[Key] = set()
    failures: list[BaseException] = []

    def run_own_jobs(comm: bool) -> None:
        for job in jobs:
            if (job.engine == COMM) == comm:
                with changed:
                    while not failures and not done.issuperset(job.after):
                        changed.wait()
                if failures:
                    return
                with links.timed(job.engine, job.kind, job.turn):
                    work(job)
                with changed:
                    done.add(job.key)
                    changed.notify_all()

    def fail(error: BaseException) -> None:
        with changed:
            failures.append(error)
            changed.notify_all()
        links.interrupt("the call has failed on another thread")

    def communicate() -> None:
        try:
            run_own_jobs(comm=True)
        except BaseException as error:
            fail(error)
        finally:
            idle.set()

    worker = threading.Thread(target=communicate, name=f"mc2emu comm {links.rank}", daemon=True)
    start_thread(worker)
    try:
        run_own_jobs(comm=False)
        idle.wait()  # not join(): once Ctrl-C has interrupted that, it no longer waits
    except BaseException as error:
        fail(error)
    worker.join()
    if failures:
        raise failures[0]
