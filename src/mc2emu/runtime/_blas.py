"""Makes ranks that share a host's cores share its BLAS threads."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from functools import cache
from typing import Any


def shared_among(ranks: int) -> AbstractContextManager[object]:
    """Hold BLAS to one rank's share of the cores, or to the user's own limit if that is lower."""
    blas = _libraries()
    allowed = [library["num_threads"] for library in blas.info()]
    limit: AbstractContextManager[object] = blas.limit(
        limits=min([max(1, len(cores()) // ranks), *allowed])
    )
    return limit


def cores() -> list[int]:
    """List the cores that this process may run on."""
    pinned = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if pinned else range(os.cpu_count() or 1))


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
