"""Counts the ranks that share this rank's host and cores."""

from __future__ import annotations

import hashlib
import socket
from typing import NamedTuple

from mc2emu._cores import cores
from mc2emu._memory import LARGE, require_memory
from mc2emu.runtime._control import share_record
from mc2emu.runtime._links import Links


class Neighbours(NamedTuple):
    """How many ranks run on this host, and on the same set of cores. Both include this rank."""

    on_host: int
    on_cores: int

    def require_room(self, size: int) -> None:
        """Raise unless each rank on this host can have `size` more bytes."""
        if size * self.on_host >= LARGE:
            whose = f"each of this host's {self.on_host} ranks" if self.on_host > 1 else "this rank"
            require_memory(size * self.on_host, f"a result on {whose}", in_this_process=False)


def find_neighbours(links: Links) -> Neighbours:
    """Count this rank's neighbours. All ranks must call this."""
    host, place = _digest(socket.gethostname()), _digest(cores())
    records = share_record(links, host + place)
    return Neighbours(
        sum(record.startswith(host) for record in records), records.count(host + place)
    )


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
