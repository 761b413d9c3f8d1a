"""The entry point. It imports little, so that it can take a signal from the start."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

from mc2emu.runtime._environment import launched

_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def _command_line() -> int:
    from mc2emu.cli._commands import run_command

    return run_command(sys.argv[1:])


def main(command: Callable[[], int] = _command_line) -> int:
    """Run the process's command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # NumPy warns as it evaluates a garbled header, of which our error says enough.
    warnings.filterwarnings("ignore", "Reading `.npy`")
    warnings.filterwarnings("ignore", module="<unknown>")
    # An idle BLAS thread otherwise spins for a tenth of a second, from the import on.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # Most objects come from imports and stay, and going through them would take a tenth of a run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    received: list[signal.Signals] = []

    def end(number: int, _frame: object) -> NoReturn:
        _on_ending(signal.SIG_IGN)  # cleaning up takes seconds at most, and must not be cut short
        received.append(signal.Signals(number))
        raise SystemExit(128 + number)

    # A rank just dies, and its launcher tells why, once.
    _on_ending(signal.SIG_DFL if launched() else end)
    try:
        return command()
    finally:
        for ending in received:  # whatever an import under way has made of the exception
            print(f"mc2emu: error: interrupted by {ending.name}", file=sys.stderr, flush=True)
            # A shell leaves its loop only if we die of the signal, which PID 1 cannot.
            signal.signal(ending, signal.SIG_DFL)
            signal.raise_signal(ending)


def _on_ending(handler: signal._HANDLER) -> None:
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, handler)
