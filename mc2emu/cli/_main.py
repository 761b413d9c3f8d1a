"""The entry point. It imports little, so that it handles signals from the start."""

from __future__ import annotations

import io
import signal
import sys
from typing import NoReturn

from mc2emu.cli._process import handle_signals, tune_interpreter


class _Interrupted(BaseException):
    """Ends the command on a signal. It is no Exception, so no error handler catches it."""


def main() -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    tune_interpreter()
    received: list[signal.Signals] = []

    def end(number: int, _frame: object) -> NoReturn:
        handle_signals(signal.SIG_IGN)  # cleaning up takes seconds at most, and must be finished
        received.append(signal.Signals(number))
        raise _Interrupted

    handle_signals(end)
    try:
        from mc2emu.cli.commands._app import run_command

        return run_command(sys.argv[1:])
    finally:
        for ending in received:  # an import under way may have replaced _Interrupted
            print(f"mc2emu: error: interrupted by {ending.name}", file=sys.stderr, flush=True)
            # A shell loop stops only if the signal kills us. PID 1 survives it, and so must exit.
            signal.signal(ending, signal.SIG_DFL)
            signal.raise_signal(ending)
            sys.exit(128 + ending)
