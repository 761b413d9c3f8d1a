"""The interface of memory that all ranks of a host can access."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mc2emu.formats._dtypes import Bytes


class SharedMemory(ABC):
    """One rank's access to shared memory. An address means the same bytes to all `peers`."""

    def __init__(self, peers: Iterable[int]) -> None:
        self.peers = frozenset(peers)
        self._uses = 0

    @abstractmethod
    def allocate(self, size: int) -> Bytes | None:
        """Allocate shared bytes. Return None if there is no room, or if all memory is shared."""

    @abstractmethod
    def holds(self, buffer: Bytes) -> bool:
        """Tell whether a buffer lies in what allocate() has returned."""

    @abstractmethod
    def expose(self, buffer: Bytes) -> int | None:
        """Return a buffer's address, if the peers can reach it. Call this within in_use()."""

    @abstractmethod
    def view(self, peer: int, address: int, size: int) -> Bytes:
        """Return bytes that a peer has exposed."""

    @abstractmethod
    def has_abandoned(self, peer: int) -> bool:
        """Tell whether a peer has failed within in_use()."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Wrap a collective. If it fails, the exposed bytes become invalid but stay mapped."""
        self._uses += 1
        try:
            yield
        except BaseException:
            self._abandon()
            raise
        self._uses -= 1
        if not self._uses:
            self._withdraw()

    @abstractmethod
    def _withdraw(self) -> None:
        """Forget the exposed buffers, which the peers are done with."""

    @abstractmethod
    def _abandon(self) -> None:
        """Set the flag that has_abandoned() reads on the peers."""
