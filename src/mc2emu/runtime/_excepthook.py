"""Makes an uncaught exception end the whole MPI job, where Python would leave it hanging."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from functools import cache
from types import TracebackType

from mc2emu.runtime._environment import PMI_LAUNCHER, launched
from mc2emu.runtime._errors import RankExitError


@cache
def install() -> None:
    """Install the hook, once. Outside a job of several ranks it defers to the one before it."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        from mc2emu.runtime import _mpi

        world, launch = _mpi.running_world(), launched()
        if world is not None and world.Get_size() > 1:
            if isinstance(error, RankExitError):
                # Let the rank that caused this report first, and failing that the lowest one.
                time.sleep(1 + min(world.Get_rank(), 8) / 4)
            status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
            _mpi.abort(world, _report(world.Get_rank(), world.Get_size(), error), status)
        elif launch and launch.size > 1:
            print(_report(launch.rank, launch.size, error), end="", file=sys.stderr, flush=True)
            if launch.launcher == PMI_LAUNCHER:
                # The others wait in MPI_Init, and MPICH's launcher ends them only after a signal.
                sys.stdout.flush()
                os.kill(os.getpid(), signal.SIGTERM)
        else:
            previous(kind, error, trace)

    sys.excepthook = hook


def _report(rank: int, size: int, error: BaseException) -> str:
    heading = f"mc2emu: uncaught exception on rank {rank} of {size}:\n"
    return heading + "".join(traceback.format_exception(error))
