"""Runs every rank's schedule symbolically, to prove it correct and find what each message holds.

A send completes only when its receive is posted, so a schedule that passes does not depend on a
transport's buffering. For a symmetric schedule, only rank 0 is run.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from mc2emu._limits import LEVELS, STEPS
from mc2emu.algorithms._contracts import Contract
from mc2emu.algorithms._schedule import (
    Receive,
    ScheduleError,
    Send,
    SentRank,
    Step,
    Sum,
    SumTree,
    Terms,
)
from mc2emu.algorithms._symmetric import Rotation


class Piece(NamedTuple):
    """One lane of one block."""

    block: int
    lane: int

    def __str__(self) -> str:
        return f"block {self.block} lane {self.lane}"


@dataclass(eq=False, slots=True)
class Value:
    """What one rank holds of a piece at some point."""

    piece: Piece
    ranks: int  # a bit mask of the ranks whose contributions it includes
    # The source rank of a single contribution, or the tree of a sum. In a symmetric trace, a
    # tree's ranks are relative to the rank that computed it.
    origin: int | SumTree
    finished: bool  # whether it is a complete sum, or data that is not reduced
    terms: tuple[Value, ...] = ()  # empty unless this rank computed it


@dataclass(slots=True)
class TracedStep:
    """A step, with its pieces resolved to values and its trees to a run of left-to-right sums."""

    sends: list[tuple[int, Value, int]] = field(default_factory=list)  # peer, value, level
    receives: list[tuple[int, Value]] = field(default_factory=list)
    sums: list[Value] = field(default_factory=list)


class Trace:
    """Each rank's steps, and the pieces that it ends with. With a rotation, only rank 0's."""

    def __init__(
        self, steps: list[list[TracedStep]], results: list[list[Value]], rotation: Rotation | None
    ) -> None:
        self.steps, self.results, self.rotation = steps, results, rotation
        self.most_values = max(sum(len(s.receives) + len(s.sums) for s in own) for own in steps)
        # Distinguishes two schedules of one name. Hashes of integers are the same in every process.
        self.fingerprint = hash(tuple(tuple(map(_hash_step, own)) for own in steps)) % 2**32


def _hash_step(step: TracedStep) -> int:
    sends = [(peer, value.piece, level) for peer, value, level in step.sends]
    receives = [(peer, value.piece) for peer, value in step.receives]
    sums = [(value.piece, *(term.ranks for term in value.terms)) for value in step.sums]
    return hash((*sends, *receives, *sums))


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would repeatedly scan millions of live objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > 100_000 and not gc.get_freeze_count():
            # This moves the new objects to the oldest generation without scanning them.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


@without_collection()
def trace(
    contract: Contract,
    schedules: Sequence[Iterable[Step]],
    blocks: int,
    lanes: int,
    rotation: Rotation | None,
) -> Trace:
    """Run each rank's schedule, or rank 0's alone, and raise unless they meet the contract."""
    wire = _Loopback(rotation, blocks, lanes) if rotation else _Wire(len(schedules), blocks, lanes)
    ranks = [_Rank(contract, rank, wire) for rank in range(len(schedules))]
    running = {rank: rank.run(schedule) for rank, schedule in zip(ranks, schedules, strict=True)}
    while running:
        posts = wire.posts
        waits = {rank: wait for rank, run in running.items() if (wait := next(run, None))}
        if len(waits) == len(running) and wire.posts == posts:
            stuck = [f"{rank.location()} waits on {action}" for rank, action in waits.items()]
            raise ScheduleError("deadlock: " + "; ".join(stuck[:4]))
        running = {rank: running[rank] for rank in waits}
    return Trace([rank.steps for rank in ranks], [rank.results() for rank in ranks], rotation)


@dataclass(slots=True)
class _Posting:
    value: Value | None = None
    level: int = 0
    matched: bool = False


class _Wire:
    """Pairs the sends and the receives of a piece between two ranks, in order."""

    def __init__(self, size: int, blocks: int, lanes: int) -> None:
        self.size, self.blocks, self.lanes, self.posts = size, blocks, lanes, 0
        self._pieces: dict[tuple[int, int], Piece] = {}
        self._open: dict[tuple[int, int, Piece], list[_Posting]] = {}

    def piece(self, block: int, lane: int) -> Piece | None:
        """Return the piece, or None if it is out of range. NumPy integers are accepted."""
        piece = self._pieces.get((block, lane))
        if piece is None and block in range(self.blocks) and lane in range(self.lanes):
            piece = self._pieces[block, lane] = Piece(int(block), int(lane))
        return piece

    def post(self, route: tuple[int, int, Piece], value: Value | None, level: int = 0) -> _Posting:
        """Post a send of `value`, or a receive if `value` is None."""
        self.posts += 1
        queue = self._open.setdefault(route, [])
        if not queue or (queue[0].value is None) == (value is None):
            queue.append(_Posting(value, level))
            return queue[-1]
        message = queue.pop(0)
        if not queue:
            del self._open[route]
        if value:
            message.value, message.level = value, level
        message.matched = True
        return message


class _Loopback(_Wire):
    """Delivers rank 0's sends to itself, rotated: if it sends to rank r, rank -r sends to it."""

    def __init__(self, rotation: Rotation, blocks: int, lanes: int) -> None:
        super().__init__(rotation.size, blocks, lanes)
        self._rotation = rotation

    def post(self, route: tuple[int, int, Piece], value: Value | None, level: int = 0) -> _Posting:
        if value:
            rotation, by, origin = self._rotation, self._rotation.back(route[1]), value.origin
            piece = Piece(rotation.block(value.piece.block, by), value.piece.lane)
            origin = rotation.rank(origin, by) if isinstance(origin, int) else origin
            route = rotation.rank(0, by), 0, piece
            value = Value(piece, rotation.mask(value.ranks, by), origin, value.finished)
        return super().post(route, value, level)


class _Rank:
    def __init__(self, contract: Contract, rank: int, wire: _Wire) -> None:
        self.steps: list[TracedStep] = []
        self._rank, self._size, self._wire = rank, wire.size, wire
        self._peers = {peer: peer for peer in range(wire.size) if peer != rank}
        starts, self._wanted = (
            [Piece(*key) for key in product(blocks, range(wire.lanes))]
            for blocks in contract.holdings(rank, wire.size, wire.blocks)
        )
        bit = 1 << rank
        self._held = {piece: Value(piece, bit, rank, not contract.reduces) for piece in starts}
        self._inbox: defaultdict[tuple[Piece, int], list[Value]] = defaultdict(list)

    def run(self, schedule: Iterable[Step]) -> Iterator[Send | Receive]:
        """Run the steps. Whenever this rank is blocked, yield the action that it waits on."""
        for step in schedule:
            self.steps.append(TracedStep())
            if len(self.steps) > STEPS:
                raise self._error(f"a schedule may have at most {STEPS:,} steps")
            actions = self._actions(step)
            posted = [(a, self._post(a)) for a in actions if not isinstance(a, Sum)]
            for action, message in posted:
                while not message.matched:
                    yield action
                if isinstance(action, Receive) and message.value:
                    self._receive(self._peers[action.source], message.value, message.level)
            for addition in actions:
                if isinstance(addition, Sum):
                    self._hold(self._add(addition.terms, self._piece(addition)))

    def results(self) -> list[Value]:
        """Return the pieces that this rank must end with."""
        for piece, source in self._inbox:
            raise ScheduleError(f"rank {self._rank} never adds {piece} from rank {source}")
        if self._size == 1:
            # With one rank, the contribution is the sum, but must still be cast to the output type.
            lone = [v for v in self._held.values() if not v.finished]
            sums = [Value(v.piece, v.ranks, SumTree((0,)), True, (v,)) for v in lone]
            self.steps.append(TracedStep(sums=sums))
            self._held.update((value.piece, value) for value in sums)
        for piece in self._wanted:
            value = self._held.get(piece)
            if value is None:
                raise ScheduleError(f"rank {self._rank} never receives {piece}")
            if not value.finished:
                lacking = [r for r in range(self._size) if not value.ranks >> r & 1]
                raise ScheduleError(f"rank {self._rank} ends with {piece} lacking ranks {lacking}")
        return [self._held[piece] for piece in self._wanted]

    def _actions(self, step: Step) -> list[Send | Receive | Sum]:
        if not isinstance(step, Iterable):
            raise self._error(f"a step must be a list of Send, Receive and Sum, got {step!r}")
        actions = list(step)
        for action in actions:
            if not isinstance(action, (Send, Receive, Sum)):
                raise self._error(f"{action!r} is not a Send, Receive or Sum")
        return actions

    def _post(self, action: Send | Receive) -> _Posting:
        piece = self._piece(action)
        peer = self._peers.get(action.to if isinstance(action, Send) else action.source)
        if peer is None:
            raise self._error(f"{action} must name another rank from 0 to {self._size - 1}")
        if isinstance(action, Receive):
            return self._wire.post((peer, self._rank, piece), None)
        if action.level not in range(LEVELS):
            raise self._error(f"{action} must name a level from 0 to {LEVELS - 1}")
        value, level = self._own(piece), int(action.level)
        self.steps[-1].sends.append((peer, value, level))
        return self._wire.post((self._rank, peer, piece), value, level)

    def _receive(self, source: int, sent: Value, level: int) -> None:
        origin = sent.origin
        if isinstance(origin, int):
            origin = SentRank(origin)
        elif not sent.finished and not origin.sent:
            origin = SumTree(origin.terms, sent=True, level=level)
        value = Value(sent.piece, sent.ranks, origin, sent.finished)
        self.steps[-1].receives.append((source, value))
        if value.finished:
            self._hold(value)
        else:
            self._inbox[value.piece, source].append(value)

    def _add(self, terms: int | Terms, piece: Piece) -> Value:
        if not isinstance(terms, (tuple, list, range)):
            if isinstance(terms, Iterable):
                raise self._error(f"the terms of a Sum must be ranks or tuples, got {terms!r}")
            return self._term(terms, piece)
        if not terms:
            raise self._error(f"a Sum of {piece} has no terms")
        while isinstance(terms[0], tuple) and terms[0]:
            terms = (*terms[0], *terms[1:])  # (a + b) + c needs no value for a + b
        values = tuple(self._add(term, piece) for term in terms)
        if len(values) == 1:
            return values[0]
        ranks = 0
        for value in values:
            if twice := ranks & value.ranks:
                raise self._error(f"rank {twice.bit_length() - 1} is added twice to {piece}")
            ranks |= value.ranks
        origin = SumTree(tuple(value.origin for value in values))
        total = Value(piece, ranks, origin, ranks.bit_count() == self._size, values)
        self.steps[-1].sums.append(total)
        return total

    def _term(self, rank: int, piece: Piece) -> Value:
        if rank == self._rank:
            return self._own(piece)
        waiting = self._inbox.pop((piece, rank), None)
        if not waiting:
            raise self._error(
                f"a Sum names rank {rank!r}, but no unfinished {piece} has been received from it"
            )
        if waiting[1:]:
            self._inbox[piece, rank] = waiting[1:]
        return waiting[0]

    def _own(self, piece: Piece) -> Value:
        if piece not in self._held:
            raise self._error(f"{piece} is used before it has been received")
        return self._held[piece]

    def _hold(self, value: Value) -> None:
        held = self._held.get(value.piece)
        if held and held.finished and held is not value:
            raise self._error(f"{value.piece} is already finished on this rank")
        self._held[value.piece] = value

    def _piece(self, action: Send | Receive | Sum) -> Piece:
        piece = self._wire.piece(action.block, action.lane)
        if piece is None:
            last = Piece(self._wire.blocks - 1, self._wire.lanes - 1)
            raise self._error(f"{action} names no piece; the last is {last}")
        return piece

    def location(self) -> str:
        return f"rank {self._rank} in step {len(self.steps)}"

    def _error(self, message: str) -> ScheduleError:
        return ScheduleError(f"{self.location()}: {message}")
