"""Tunes the Python interpreter for a process that runs hundreds of ranks as threads."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FEW = 16  # up to this many ranks, Python's defaults work well
_changing = threading.Lock()  # held by the job that has changed the settings


@contextmanager
def tuned_for(ranks: int) -> Iterator[None]:
    """Switch threads and collect cycles less often, in proportion to the ranks.

    Every thread that waits for the GIL wakes once in each switch interval, and every full
    collection visits all ranks' objects, so both costs would be quadratic in the ranks.
    """
    if ranks <= _FEW or not _changing.acquire(blocking=False):
        yield
        return
    interval, (young, *older) = sys.getswitchinterval(), gc.get_threshold()
    try:
        sys.setswitchinterval(interval * ranks / _FEW)
        gc.set_threshold(min(young * ranks, 2**31 - 1), *older)
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(young, *older)
        _changing.release()
