"""Divides a host's cores among the matmuls of the ranks that share them."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
# The active limits. They may end in any order, so the user's setting is saved before the first.
_limits: list[int] = []
_user_settings: list[int] = []


@contextmanager
def shared_among(ranks: int) -> Iterator[None]:
    """Limit matmuls to one rank's share of the cores, or to the user's setting if that is lower."""
    limit = max(1, len(cores()) // ranks)
    with _lock:
        if not _limits:
            _user_settings[:] = [library.num_threads for library in _libraries()]
        _limits.append(limit)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _limits.remove(limit)
            _apply()


def matmul_threads() -> int:
    """Return how many threads a matmul may take now. The user's limits for BLAS hold for all."""
    return min([len(cores()), *_limits, *(library.num_threads for library in _libraries())])


def cores() -> list[int]:
    """List the cores that this process may run on."""
    pinned = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if pinned else range(os.cpu_count() or 1))


def _apply() -> None:
    for library, own in zip(_libraries(), _user_settings, strict=True):
        library.set_num_threads(min([own, *_limits]))
        if library.internal_api == "openblas":
            library.clear_controlling_thread()  # or only this thread could set it again


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers
