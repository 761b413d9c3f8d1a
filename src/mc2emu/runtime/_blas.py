"""Makes ranks that share a host's cores share its BLAS threads."""

from __future__ import annotations

import hashlib
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

# The limit is the whole process's, so the first thread rank sets it and the last lifts it.
_lock = threading.Lock()
_users = 0
_limit = ExitStack()


def cores_id() -> bytes:
    """Return 8 bytes that are the same for ranks that may run on the same cores."""
    return hashlib.blake2b(repr((socket.gethostname(), _cores())).encode(), digest_size=8).digest()


@contextmanager
def shared_among(ranks: int) -> Iterator[None]:
    """Hold BLAS to one rank's share of the cores, or to the user's own limit if that is lower."""
    global _users
    with _lock:
        if not _users:
            blas = _libraries()
            allowed = [library["num_threads"] for library in blas.info()]
            _limit.enter_context(blas.limit(limits=min([max(1, len(_cores()) // ranks), *allowed])))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


def _cores() -> list[int]:
    pinned = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if pinned else range(os.cpu_count() or 1))


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
