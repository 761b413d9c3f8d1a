"""Connects every pair of ranks that meet through a torch.distributed store.

On one host the sockets are Unix ones. A listener lasts only until its peers have connected, and
takes only those who know its secret, which is in the store.
"""

from __future__ import annotations

import hmac
import json
import os
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from mc2emu.runtime._errors import RankTimeoutError, name_ranks

_LONGEST_WAIT = 365 * 86400
_SECRET_BYTES, _GREETING_SECONDS = 16, 10


class Meeting:
    """One rank's part in a meeting of `size` ranks. All must hold their meetings in one order."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._rounds = min(timeout, _LONGEST_WAIT), count()
        # Each rank counts its own meetings on this store, and so all agree on the number.
        self._prefix = f"mc2emu/{store.add(f'mc2emu/count/{rank}', 1)}"
        hosts = self.all_gather(_host(), range(size))
        self.neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]

    def all_gather(self, value: Any, ranks: Sequence[int]) -> list[Any]:
        """Exchange what JSON can hold with these ranks, of which this rank is one."""
        prefix = f"{self._prefix}/{next(self._rounds)}"
        self._store.set(f"{prefix}/{self._rank}", json.dumps(value))
        keys = {rank: f"{prefix}/{rank}" for rank in ranks}
        try:
            self._store.wait(list(keys.values()), timedelta(seconds=self._timeout))
        except RuntimeError:  # each kind of store has its own way to time out
            if late := [rank for rank, key in keys.items() if not self._store.check([key])]:
                raise self._timed_out(late) from None
        return [json.loads(x) for x in self._store.multi_get(list(keys.values()))]

    def connect(self) -> dict[int, socket.socket]:
        """Return a socket to each other rank."""
        is_local = len(self.neighbours) == self._size
        family, address = (socket.AF_UNIX, "") if is_local else (socket.AF_INET, (_address(), 0))
        secret, made = os.urandom(_SECRET_BYTES), {}
        with socket.socket(family) as listener, ExitStack() as unless_done:
            listener.bind(address)  # an empty name is replaced by a new one, outside any folder
            listener.listen(self._size)
            name = listener.getsockname()
            offer = name.decode() if is_local else name, secret.hex()
            for peer, (name, theirs) in enumerate(self.all_gather(offer, range(self._size))):
                if peer < self._rank:
                    made[peer] = own = unless_done.enter_context(socket.socket(family))
                    own.settimeout(self._timeout)
                    own.connect(name if is_local else tuple(name))
                    own.sendall(bytes.fromhex(theirs) + self._rank.to_bytes(4))
            deadline = time.monotonic() + self._timeout
            while late := set(range(self._rank + 1, self._size)) - made.keys():
                listener.settimeout(max(deadline - time.monotonic(), 1e-3))
                try:
                    own = listener.accept()[0]
                except TimeoutError:
                    raise self._timed_out(sorted(late)) from None
                if (peer := _greeter(own, secret)) in late:
                    made[peer] = unless_done.enter_context(own)
                else:
                    own.close()
            unless_done.pop_all()
        for own in () if is_local else made.values():
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return made

    def _timed_out(self, late: Sequence[int]) -> RankTimeoutError:
        return RankTimeoutError(
            f"rank {self._rank} timed out after {self._timeout:g} s waiting for "
            f"{name_ranks(late)} to create the Communicator"
        )


def _greeter(connection: socket.socket, secret: bytes) -> int:
    """Return the rank that has connected, or -1 for a stranger."""
    connection.settimeout(_GREETING_SECONDS)
    with suppress(OSError):
        greeting = connection.recv(_SECRET_BYTES + 4, socket.MSG_WAITALL)
        if hmac.compare_digest(greeting[:_SECRET_BYTES], secret):
            return int.from_bytes(greeting[_SECRET_BYTES:])
    return -1


def _host() -> str:
    """Name this kernel and its network namespace, within which a Unix socket's name holds."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/net').stat().st_ino}"


def _address() -> str:
    """Return the address that Gloo would listen on."""
    if not (name := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        return socket.gethostbyname(socket.gethostname())
    for each in psutil.net_if_addrs().get(name, ()):
        if each.family == socket.AF_INET:
            return str(each.address)
    raise ValueError(
        f"GLOO_SOCKET_IFNAME must name an interface with an IPv4 address, got {name!r}"
    )
