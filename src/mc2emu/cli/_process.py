"""Settings of the whole process. This imports little, so that they hold from the start."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import warnings
from collections.abc import Callable

_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def tune_interpreter() -> None:
    """Make a short-lived process quick and quiet."""
    # NumPy warns as it evaluates a garbled header, of which our error says enough.
    warnings.filterwarnings("ignore", "Reading `.npy`")
    warnings.filterwarnings("ignore", module="<unknown>")
    # An idle BLAS thread otherwise spins for a tenth of a second, from the import on.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # Most objects come from imports and stay, and going through them would take a tenth of a run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def handle_signals(handler: signal._HANDLER) -> Callable[[], object]:
    """Set the handler of the signals that end a command, and return a function that undoes it."""
    # One that is ignored, as under nohup, stays so.
    heeded = [ending for ending in _ENDINGS if signal.getsignal(ending) != signal.SIG_IGN]
    previous = [signal.signal(ending, handler) for ending in heeded]
    return lambda: list(map(signal.signal, heeded, previous))
