"""Tells whether a forked child still runs, and so may read the shared memory that it inherited.

Each child holds the writing end of a pipe, which closes when the child and its own children have
exited or have started another program.
"""

from __future__ import annotations

import os
import select
import threading
from functools import cache

_readers: dict[int, int] = {}  # by the number of the fork
_forks = 0
_forking = threading.local()


@cache
def watch() -> None:
    """Start to count this process's forks."""
    os.register_at_fork(before=_open, after_in_parent=lambda: os.close(_forking.writer))


def count() -> int:
    """Count the forks so far."""
    return _forks


def has_child_since(forks: int) -> bool:
    """Tell whether a child runs that was forked after `count` returned `forks`."""
    for number, reader in list(_readers.items()):
        poller = select.poll()
        poller.register(reader, select.POLLHUP)
        if poller.poll(0) and _readers.pop(number, None) is not None:
            os.close(reader)
    return any(number > forks for number in list(_readers))


def _open() -> None:
    global _forks
    has_child_since(_forks)  # which closes the pipes of the children that have gone
    _forks += 1
    _readers[_forks], _forking.writer = os.pipe()
