"""A zero-copy all-to-all of rows: each rank reads its rows directly from the senders' tables."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from mc2emu.calls._row_exchange import Arrivals, RowExchange
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array, DType, bytes_of
from mc2emu.runtime._executor import Executor
from mc2emu.runtime._links import CONTROL
from mc2emu.runtime._transfers import SIGNAL, check_owners
from mc2emu.runtime.transports._shared_memory import SharedMemory

_REFUSED = -1  # in place of an address


class SharedRowExchange(RowExchange):
    """Lends this rank's table to its peers, which read it through shared memory.

    It falls back to messages unless the blocks are large, all ranks share memory, and the schedule
    sends each block directly to its destination.
    """

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.run)
        self._executor, self._links, self._sharing = executor, executor.links, executor.sharing
        self._uses, self._in_use = ExitStack(), False
        self._lent: list[Array] = []

    def __enter__(self) -> None:
        """Begin an operator."""

    def __exit__(self, *failure: Any) -> None:
        """End an operator. Unless it failed, wait until all peers have read this rank's tables."""
        if not self._in_use:
            return
        try:
            with self._uses:
                if failure[1]:
                    raise failure[1]
                self._check_owners()
                for peer in self._links.peers if self._lent else ():
                    self._links.receive(SIGNAL, peer, CONTROL)
                    self._links.send(SIGNAL, peer, CONTROL)
                self._links.wait()
        finally:
            self._in_use, self._lent = False, []

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._sharing.temporary(shape, dtype)

    def send_rows(self, call: Collective, table: Array, rows: Array | None = None) -> Arrivals:
        self._check_owners()
        large = self._executor.is_large(max(call.lengths) * table.shape[1])
        memory = self._sharing.memory if large and self._sharing.open() else None
        if memory and len(memory.peers) == call.ranks - 1:
            self._uses.enter_context(memory.in_use())
            self._in_use = True
            chosen = np.arange(len(table)) if rows is None else rows
            if arrivals := self._lend(memory, call, table, chosen):
                return arrivals
        return super().send_rows(call, table, rows)

    def _lend(
        self, memory: SharedMemory, call: Collective, table: Array, rows: Array
    ) -> Arrivals | None:
        """Exchange table addresses and row indices. Return None if any rank cannot lend."""
        links, width = self._links, table.shape[1]
        if (address := memory.expose(bytes_of(table))) is None:
            (copy := self.allocate(table.shape, table.dtype))[:] = table
            address = memory.expose(bytes_of(table := copy))
        if address is None or not self._executor.routine(call.shapeless).is_direct:
            address = _REFUSED
        counts = np.reshape(call.lengths, (call.ranks, call.ranks))
        parts = np.split(rows, counts[links.rank, :-1].cumsum())
        offers = [np.concatenate([(address, len(table)), part], dtype=np.int64) for part in parts]
        answers = [np.empty(2 + count, np.int64) for count in counts[:, links.rank]]
        answers[links.rank] = offers[links.rank]
        for peer in links.peers:
            links.receive(bytes_of(answers[peer]), peer, CONTROL)
            links.send(bytes_of(offers[peer]), peer, CONTROL)
        links.wait()
        if any(answer[0] == _REFUSED for answer in answers):
            return None
        self._lent.append(table)
        for peer in links.peers:
            links.count(peer, len(parts[peer]) * width)
        links.wait()  # marks the transfers as delivered on the timeline
        tables, places, first = [], [], 0
        for source, answer in enumerate(answers):
            at, length = answer[:2].tolist()
            tables.append(memory.view(source, at, length * width).reshape(length, width))
            places.append(first + answer[2:])
            first += length
        return Arrivals(tables, np.concatenate(places))

    def _check_owners(self) -> None:
        if self._lent and self._sharing.memory:
            check_owners(self._links, self._sharing.memory, self._links.peers)
