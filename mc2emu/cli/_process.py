"""Settings of the whole process. This imports little, so that they apply from the start."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import warnings
from collections.abc import Callable

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def tune_interpreter() -> None:
    """Make a short-lived process quick and quiet."""
    # NumPy warns when it parses a damaged .npy header, which our own error reports.
    warnings.filterwarnings("ignore", "Reading `.npy`")
    warnings.filterwarnings("ignore", module="<unknown>")
    # An idle BLAS thread otherwise spins for a tenth of a second, from the import on.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # Most objects come from imports and never die; scanning them would take a tenth of a run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def handle_signals(handler: signal._HANDLER) -> Callable[[], object]:
    """Set the handler of the signals that end a command, and return a function that undoes it."""
    # A signal that is ignored, as under nohup, stays ignored.
    handled = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = [signal.signal(number, handler) for number in handled]
    return lambda: list(map(signal.signal, handled, previous))
