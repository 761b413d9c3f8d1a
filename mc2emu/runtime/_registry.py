"""Finds a rank's communicators by name, as HCCL's operators do."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakValueDictionary

# The key is the communicator's name, and the rank's thread id if ranks are threads.
_communicators: WeakValueDictionary[tuple[str, int | None], Any] = WeakValueDictionary()


def register(name: str, comm: Any, is_thread: bool) -> None:
    """List a communicator of the calling rank, for as long as it lives."""
    _communicators[name, threading.get_ident() if is_thread else None] = comm


def own_communicators() -> dict[str, Any]:
    """Return the calling rank's communicators, by name."""
    here = threading.get_ident(), None
    return {name: comm for (name, thread), comm in list(_communicators.items()) if thread in here}
