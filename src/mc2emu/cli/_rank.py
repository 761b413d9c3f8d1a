"""What runs on each rank of a job that the command has started: the command, and a watcher.

Launchers cannot be trusted with how a rank ended. One adds a banner to a status, and another merges
the statuses of all ranks. So each rank's watcher tells, in a marked line of the output.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from importlib import import_module
from typing import NoReturn
from urllib.parse import unquote

from mc2emu.cli._main import main
from mc2emu.runtime._environment import launched

MARK = "\x1emc2emu "
# Added to the status of a command that came to its end.
_FINISHED = 100
_NAMES = {member.value: member.name for member in signal.Signals}


def _command() -> int:
    """The flags come parsed, as the parser would take a fifth of a rank's start."""
    from mc2emu.cli._status import status_of

    module, flags = sys.argv[1:]
    return status_of(lambda: import_module(module).main(json.loads(unquote(flags))))


def _watch(child: int) -> NoReturn:
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    rank = place.rank if (place := launched()) else 0
    if _FINISHED <= code <= _FINISHED + 2:
        if rank == 0:
            os.write(1, f"{MARK}{code - _FINISHED}\n".encode())
        os._exit(0)  # with nothing to clean up
    how = f"exited early with status {code}"
    if code < 0:
        how = f"was killed by {_NAMES.get(-code, f'signal {-code}')}"
    os.write(1, f"{MARK}rank {rank} {how}\n".encode())
    time.sleep(10)  # the reader ends the job, with less noise than the launcher would
    sys.exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if watched := os.fork():
        _watch(watched)
    sys.exit(_FINISHED + main(_command))
