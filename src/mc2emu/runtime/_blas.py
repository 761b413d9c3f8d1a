"""Makes ranks that share a host's cores share its BLAS threads."""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import AbstractContextManager
from functools import cache
from typing import Any


def cores_id() -> bytes:
    """Return 8 bytes that are the same for ranks that may run on the same cores."""
    return hashlib.blake2b(repr((socket.gethostname(), _cores())).encode(), digest_size=8).digest()


def shared_among(ranks: int) -> AbstractContextManager[object]:
    """Hold BLAS to one rank's share of the cores, or to the user's own limit if that is lower."""
    blas = _libraries()
    allowed = [library["num_threads"] for library in blas.info()]
    limit: AbstractContextManager[object] = blas.limit(
        limits=min([max(1, len(_cores()) // ranks), *allowed])
    )
    return limit


def _cores() -> list[int]:
    pinned = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if pinned else range(os.cpu_count() or 1))


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
