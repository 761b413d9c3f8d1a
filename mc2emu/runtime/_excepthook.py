"""Makes an uncaught exception end the whole MPI job, where Python would leave it hanging."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from functools import cache
from types import TracebackType

from mc2emu.runtime._environment import PMI_LAUNCHER, claimed_place, parent_is_launcher
from mc2emu.runtime._errors import RankExitError, RankTimeoutError, name_ranks

# Seconds that the ranks that are still alive need to notice a timeout.
_NOTICE_SECONDS = 2.0


@cache
def install() -> None:
    """Install the hook, once. Outside a job of several ranks it calls the previous hook."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        from mc2emu.runtime.transports._mpi import abort, running_job

        if world := running_job():
            await_turn_to_report(error)
            status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
            abort(world, _report(error, world.Get_rank(), world.Get_size()), status)
        if (place := claimed_place()) and place.size > 1 and parent_is_launcher():
            print(_report(error, place.rank, place.size), end="", file=sys.stderr, flush=True)
            if place.launcher == PMI_LAUNCHER:
                # The others wait in MPI_Init, and MPICH's launcher ends them only after a signal.
                sys.stdout.flush()
                os.kill(os.getpid(), signal.SIGTERM)
        else:
            previous(kind, error, trace)

    sys.excepthook = hook


def await_turn_to_report(error: BaseException) -> None:
    """Under MPI, sleep so that the rank that knows the cause of a failure reports it first."""
    from mc2emu.runtime.transports._mpi import running_job

    if (world := running_job()) is None:
        return
    if isinstance(error, RankTimeoutError):
        from mc2emu.runtime.transports._mpi_transport import silent_ranks

        # In a ring, most ranks wait for a rank that is itself waiting. Name the ranks that are
        # really stuck, and let the lowest of the others report.
        if stuck := silent_ranks(_NOTICE_SECONDS):
            error.add_note(f"{name_ranks(stuck)} never answered")
        time.sleep(_NOTICE_SECONDS * min(len(set(range(world.Get_rank())) - set(stuck)), 3))
    elif isinstance(error, RankExitError):
        # Let the rank that caused this report first. If it does not, the lowest rank does.
        time.sleep(1 + min(world.Get_rank(), 8) / 2)


def _report(error: BaseException, rank: int, size: int) -> str:
    heading = f"mc2emu: uncaught exception on rank {rank} of {size}:\n"
    return heading + "".join(traceback.format_exception(error))
