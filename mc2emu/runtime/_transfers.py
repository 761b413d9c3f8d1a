"""Carries out the transfers of a rank's program: in messages, or through shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from mc2emu._pool import CACHE_LINE
from mc2emu.collectives._program import Home, Transfer
from mc2emu.formats._dtypes import Array, Bytes
from mc2emu.formats._layout import Stored, round_up
from mc2emu.runtime._links import CONTROL, Links
from mc2emu.runtime._routine import Routine
from mc2emu.runtime.transports._shared_memory import SharedMemory

SIGNAL: Bytes = np.empty(0, np.uint8)

# cuts[window][slot] has the byte range of each plane within the slot's home.
Cuts = Sequence[Sequence[Sequence[slice]]]


class MessageTransfer:
    """Sends each plane in a message. It works on one window at a time, with a buffer per slot."""

    staged: Container[int] = ()  # the slots whose buffers begin_window() replaces or mirrors

    def __init__(self, links: Links, routine: Routine) -> None:
        self._links, self._routine = links, routine

    def begin_window(self, window: int, buffers: list[Stored]) -> None:
        """Start a window. This may replace entries of `buffers` with equivalent buffers."""
        self._buffers = buffers

    def exchange(self, index: int) -> None:
        """Start a step's sends, and complete its receives."""
        steps = self._routine.steps
        for transfer in steps[index].receives:
            self._post(self._links.receive, transfer)
        for transfer in steps[index].sends:
            self._post(self._links.send, transfer)
        # A slot is written once per window, so sends need to complete only at the last step.
        self._links.wait(for_sends=index == len(steps) - 1)

    def take_mirrors(self, slot: int) -> Sequence[Stored]:
        """Return the other buffers that need a copy of a slot. The caller must fill them."""
        return ()

    def end_window(self) -> None:
        """Wait until the window's buffers may be used again."""

    def _post(self, post: Callable[[Bytes, int, int], None], transfer: Transfer) -> None:
        for plane in self._buffers[transfer.slot].planes:
            if plane.size:
                post(plane, transfer.peer, self._routine.tags[transfer])


class _Kind(IntEnum):
    """Where the sender or the receiver of a transfer has its bytes."""

    PRIVATE = 0
    INPUT = 1  # ready during the whole call
    RESULT = 2
    FINAL = 3  # in the result, and not used by any later step
    OUTBOX = 4  # overwritten by the next window


class _Place(NamedTuple):
    """One end of a transfer: its _Kind, and the address of each plane in each window."""

    kind: int
    addresses: list[int]


class _Route(NamedTuple):
    """How one end carries out a transfer."""

    transfer: Transfer
    shared: bool = False  # if False, it uses messages
    signalled: bool = False  # whether the receiver waits for a signal that the bytes are ready
    place: _Place | None = None  # the peer's end, if this rank writes or reads there


class SharedTransfer(MessageTransfer):
    """Runs one collective through shared memory, after the ranks have exchanged addresses.

    The sender writes into the receiver's result if that is in shared memory. Otherwise the receiver
    reads the sender's bytes, either from a tensor or from the outbox, the sender's staging buffer.
    Empty messages signal that bytes are ready, and that a rank is done with a peer's memory. So
    every wait has the links' timeout, and notices a rank that has left.
    """

    def __init__(
        self,
        links: Links,
        routine: Routine,
        memory: SharedMemory,
        cuts: Cuts,
        tensors: Mapping[Home, Sequence[Bytes]],
        staged_homes: Container[Home],
        outbox: Callable[[int], Bytes],
    ) -> None:
        """Peers may access `tensors` in place. `outbox(size)` allocates the staging buffer."""
        super().__init__(links, routine)
        self._memory, self._cuts, self._slots = memory, cuts, routine.program.slots
        self._near = [peer for peer in routine.pairs if peer in memory.peers]
        self._addresses = {home: self._expose(planes) for home, planes in tensors.items()}
        self._lay_out_outbox(staged_homes, outbox)
        # The routes of each step. Routes with the same peer and tag stay in order, because messages
        # match in order.
        self._sends, self._receives = (
            [[_Route(t) for t in transfers if t.peer not in memory.peers] for transfers in steps]
            for steps in zip(*((step.sends, step.receives) for step in routine.steps), strict=True)
        )
        self._staged: set[int] = set()
        # Guests access this rank's memory, and this rank accesses the owners' memory. Each peer
        # maps to the kinds of place that are accessed.
        self._guests: dict[int, set[int]] = defaultdict(set)
        self._owners: dict[int, set[int]] = defaultdict(set)
        for peer, (own, other) in self._exchange_places().items():
            self._choose_routes(peer, own, other)
        self.staged = self._staged

    def begin_window(self, window: int, buffers: list[Stored]) -> None:
        self._window, self._buffers = window, buffers
        self._mirrors: dict[int, list[Stored]] = defaultdict(list)
        for routes in self._sends:
            for transfer, _, _, place in routes:
                if place:
                    self._mirrors[transfer.slot].append(self._view(transfer, place))
        for slot in self._staged:
            own, home = buffers[slot], self._slots[slot].home
            places = zip(self._boxes[slot], own.planes, strict=True)
            box = Stored(own.encoding, [self._outbox[at : at + plane.size] for at, plane in places])
            if home is Home.RESULT:
                self._mirrors[slot].append(box)
            else:
                buffers[slot] = box
            if home is Home.INPUT:
                _copy(own, box)

    def exchange(self, index: int) -> None:
        links, buffers, tags = self._links, self._buffers, self._routine.tags
        check_owners(self._links, self._memory, self._owners)
        for transfer, shared, signalled, _ in self._receives[index]:
            if not shared:
                self._post(links.receive, transfer)
            elif signalled:
                links.receive(SIGNAL, transfer.peer, tags[transfer])
        for transfer, shared, signalled, _ in self._sends[index]:
            if not shared:
                self._post(links.send, transfer)
                continue
            for mirror in self.take_mirrors(transfer.slot):
                _copy(buffers[transfer.slot], mirror)
            links.count(transfer.peer, sum(map(len, buffers[transfer.slot].planes)))
            if signalled:
                links.send(SIGNAL, transfer.peer, tags[transfer])
        links.wait(for_sends=False)
        for transfer, _, _, place in self._receives[index]:
            if place and transfer.slot in self._routine.only_added:
                buffers[transfer.slot] = self._view(transfer, place)
            elif place:
                _copy(self._view(transfer, place), buffers[transfer.slot])

    def take_mirrors(self, slot: int) -> Sequence[Stored]:
        return self._mirrors.pop(slot, ())

    def end_window(self) -> None:
        check_owners(self._links, self._memory, self._owners)
        last = self._window == len(self._cuts) - 1
        for post, peers in (self._links.receive, self._guests), (self._links.send, self._owners):
            for peer, kinds in peers.items():
                if last or _Kind.OUTBOX in kinds:
                    post(SIGNAL, peer, CONTROL)
        self._links.wait()

    def _expose(self, planes: Sequence[Bytes]) -> list[int]:
        """Return the address of every plane, or [] if any plane is not in shared memory."""
        addresses = [at for plane in planes if (at := self._memory.expose(plane)) is not None]
        return addresses if len(addresses) == len(planes) else []

    def _lay_out_outbox(self, homes: Container[Home], outbox: Callable[[int], Bytes]) -> None:
        """Reserve outbox space for each sent slot in `homes` that peers cannot read in place."""
        self._boxes: dict[int, list[int]] = {}
        used = 0
        for peer in self._near:
            for _, (_, slot) in self._routine.pairs[peer].sends:
                home = self._slots[slot].home
                if home in homes and not self._addresses.get(home) and slot not in self._boxes:
                    self._boxes[slot] = []
                    for plane in zip(*(window[slot] for window in self._cuts), strict=True):
                        self._boxes[slot].append(used)
                        used += round_up(max(cut.stop - cut.start for cut in plane), CACHE_LINE)
        self._outbox = outbox(used)
        self._outbox_address = self._memory.expose(self._outbox)

    def _place(self, slot: int, sends: bool) -> _Place:
        home = self._slots[slot].home
        if bases := self._addresses.get(home):
            kind = _Kind.RESULT if slot in self._routine.used else _Kind.FINAL
            planes = (pair for cuts in self._cuts for pair in zip(bases, cuts[slot], strict=True))
            addresses = [base + cut.start for base, cut in planes]
            return _Place(_Kind.INPUT if home is Home.INPUT else kind, addresses)
        if sends and slot in self._boxes and (base := self._outbox_address) is not None:
            return _Place(_Kind.OUTBOX, [base + at for at in self._boxes[slot]] * len(self._cuts))
        return _Place(_Kind.PRIVATE, [0] * len(self._cuts) * len(self._cuts[0][slot]))

    def _exchange_places(self) -> dict[int, tuple[list[_Place], list[_Place]]]:
        """Return, by peer, this rank's places and the peer's: for the sends, then the receives."""
        posted = {}
        for peer in self._near:
            sends, receives = self._routine.pairs[peer]
            sources = [self._place(transfer.slot, sends=True) for _, transfer in sends]
            targets = [self._place(transfer.slot, sends=False) for _, transfer in receives]
            # To the peer, this rank's receives are sends.
            table = np.array([x for kind, at in targets + sources for x in (kind, *at)], np.int64)
            posted[peer] = sources + targets, (answer := np.empty_like(table))
            self._links.receive(answer.view(np.uint8), peer, CONTROL)
            self._links.send(table.view(np.uint8), peer, CONTROL)
        self._links.wait()
        return {peer: (own, _places_in(answer, own)) for peer, (own, answer) in posted.items()}

    def _choose_routes(self, peer: int, own: list[_Place], other: list[_Place]) -> None:
        sends, receives = self._routine.pairs[peer]
        for index, (step, transfer) in enumerate(sends + receives):
            sending, here, there = index < len(sends), own[index], other[index]
            source, target = (here, there) if sending else (there, here)
            # The sender writes to the target if that is shared; else the receiver reads the source.
            place = source if target.kind == _Kind.PRIVATE else target
            route = _Route(transfer)
            if place.kind != _Kind.PRIVATE:
                signalled = place.kind not in (_Kind.INPUT, _Kind.FINAL)
                route = _Route(transfer, True, signalled, there if place is there else None)
                (self._owners if place is there else self._guests)[peer].add(place.kind)
            if place is here and place.kind == _Kind.OUTBOX:
                self._staged.add(transfer.slot)
            (self._sends if sending else self._receives)[step].append(route)

    def _view(self, transfer: Transfer, place: _Place) -> Stored:
        peer, (encoding, planes, _) = transfer.peer, self._buffers[transfer.slot]
        pairs = zip(planes, place.addresses[self._window * len(planes) :], strict=False)
        return Stored(encoding, [self._memory.view(peer, at, len(plane)) for plane, at in pairs])


def check_owners(links: Links, memory: SharedMemory, owners: Iterable[int]) -> None:
    """Raise if one of these peers has failed, since it may have changed the bytes read from it."""
    for peer in owners:
        if memory.has_abandoned(peer):
            links.raise_for(peer)


def _places_in(table: Array, like: Sequence[_Place]) -> list[_Place]:
    numbers = iter(table.tolist())
    return [_Place(next(numbers), list(islice(numbers, len(addresses)))) for _, addresses in like]


def _copy(source: Stored, target: Stored) -> None:
    for plane, there in zip(source.planes, target.planes, strict=True):
        there[:] = plane
