"""The entry point. It imports little, so that it can take a signal from the start."""

from __future__ import annotations

import io
import signal
import sys
from typing import NoReturn

from mc2emu.runtime._environment import launched

_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class _Ended(BaseException):
    """A signal asks the process to end."""


def main() -> int:
    """Run the process's command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A rank just dies, and its launcher tells why, once.
    _on_ending(signal.SIG_DFL if launched() else _end)
    try:
        from mc2emu.cli._commands import run_command

        return run_command(sys.argv[1:])
    except _Ended as ended:
        ending = signal.Signals(*ended.args)
        print(f"mc2emu: error: interrupted by {ending.name}", file=sys.stderr, flush=True)
        # A shell leaves its loop only if we die of the signal. A container's first process cannot.
        signal.signal(ending, signal.SIG_DFL)
        signal.raise_signal(ending)
        return 128 + ending


def _end(number: int, _frame: object) -> NoReturn:
    _on_ending(signal.SIG_DFL)
    raise _Ended(number)


def _on_ending(handler: signal._HANDLER) -> None:
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, handler)
