"""Runs a command line again, as an MPI job of our own. Its ranks run this module.

Launchers cannot be trusted with an exit status: one adds a banner to it, and another returns 0 for
a rank that vanished. So rank 0 prints its status after its output, and we pass both on.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from mc2emu.cli._main import main
from mc2emu.runtime._environment import launched

_STATUS = "\x1emc2emu status "
_SIGNS: dict[int, str] = {
    signal.SIGKILL: "a rank was killed by SIGKILL, as happens when memory runs out",
    signal.SIGBUS: "a rank was killed by SIGBUS, as happens when /dev/shm is full",
}


def run_as_job(ranks: int, arguments: Sequence[str]) -> int:
    """Run a command on MPI ranks, and return its exit status."""
    from mc2emu.cli._output import complain, emit
    from mc2emu.runtime._launch import launching

    status = ""
    # -P: a file in the user's folder must not stand in for a module, as it does not for us.
    with launching(ranks, [sys.executable, "-P", "-m", __name__, *arguments]) as job:
        for line in job.stdout or ():
            text, _, last = line.partition(_STATUS)
            emit(text)
            status = last or status
        code = job.wait()
    if status and not code:
        return int(status)
    # MPICH's launcher returns a signal's number, and Open MPI's adds 128.
    cause = _SIGNS.get(code % 128, "it ended early") if code >= 0 else "mpiexec was killed"
    complain(f"a rank died: {cause}; mpiexec ended with status {code}")
    return 1


if __name__ == "__main__":
    own = main()
    if not ((place := launched()) and place.rank):
        print(f"{_STATUS}{own}", flush=True)
