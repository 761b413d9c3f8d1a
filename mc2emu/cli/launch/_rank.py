"""What runs on each rank of a job that the command has started.

A launcher adds banners to the ranks' output, and merges their exit statuses. So what is meant for
the user goes to the command in marked lines: MARK, a kind, and the quoted text.
"""

from __future__ import annotations

import io
import json
import os
import signal
import sys
import threading
import time
from contextlib import redirect_stdout
from importlib import import_module
from typing import NoReturn
from urllib.parse import quote, unquote

from mc2emu.cli._process import handle_signals, tune_interpreter

MARK = "\x1emc2emu "


class _MarkedOutput(io.TextIOBase):
    def write(self, text: str) -> int:
        _tell("out", text)
        return len(text)


def _tell(kind: str, text: str) -> None:
    line = f"{MARK}{kind} {quote(text, errors='surrogatepass')}\n"
    with open(1, "w", closefd=False) as launcher:
        launcher.write(line)


def _abort(message: str, status: int) -> NoReturn:
    _tell("abort", f"{status} {message}")
    time.sleep(10)  # the command ends the job, with less noise than MPI_Abort would
    os._exit(status)


def _exit_without_parent(parent: int) -> NoReturn:
    """Exit when the launcher's process on this host dies, which MPI would not notice."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def _main(module: str, quoted_flags: str) -> None:
    """Run `module`.main. The flags come parsed, as Typer would take a fifth of a rank's startup."""
    tune_interpreter()
    handle_signals(signal.SIG_DFL)
    threading.Thread(target=_exit_without_parent, args=[os.getppid()], daemon=True).start()
    from mc2emu.cli._status import status_of
    from mc2emu.runtime.transports._mpi import running_job

    flags = json.loads(unquote(quoted_flags)) | {"launched": True}
    with redirect_stdout(_MarkedOutput()):
        status = status_of(lambda: import_module(module).main(flags), _abort)
    if not ((world := running_job()) and world.Get_rank()):
        _tell("status", str(status))


if __name__ == "__main__":
    _main(*sys.argv[1:])
