"""Lowers a rank's checked steps: gives every value a buffer and an encoding.

This pass alone decides where sums are rounded, for all algorithms.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from mc2emu.algorithms._checker import Piece, TracedStep, Value
from mc2emu.algorithms._schedule import SentRank, SumTree
from mc2emu.algorithms._symmetric import Rotation
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._format import Encoding, Format


class Home(IntEnum):
    """Where a slot's bytes are."""

    INPUT = auto()
    RESULT = auto()
    SCRATCH = auto()


class Slot(NamedTuple):
    """A buffer for one value of a piece. It is written once."""

    piece: Piece
    encoding: Encoding
    home: Home


class Transfer(NamedTuple):
    """A send of a slot to a peer, or a receive into it."""

    peer: int
    slot: int


class Addition(NamedTuple):
    """One pass of the kernel. With a single term it is a conversion."""

    terms: tuple[int, ...]
    out: int
    from_zero: bool
    # Identifies the sum: its lowest contributing rank, and the number of contributing ranks.
    sum_id: tuple[int, int]
    sources: tuple[int | None, ...]  # for each term, the rank that contributed it; None for a sum


@dataclass
class ProgramStep:
    """Transfers that run together, and the additions that follow them."""

    sends: list[Transfer] = field(default_factory=list)
    receives: list[Transfer] = field(default_factory=list)
    additions: list[Addition] = field(default_factory=list)


class Program:
    """One rank's part in a collective, as steps over slots."""

    def __init__(self, call: Collective, rank: int) -> None:
        self.slots: list[Slot] = []
        self.steps: list[ProgramStep] = []

        trace = call.trace(rank)
        # A symmetric trace is rank 0's, so this rank rotates peers and blocks by its own number.
        listed, self._shift = (0, rank) if trace.rotation else (rank, 0)
        self._rotation = trace.rotation or Rotation(call.ranks, 0)
        steps = trace.steps[listed]
        self._call = call
        self._results = set(trace.results[listed])
        self._added = {term for step in steps for value in step.sums for term in value.terms}
        self._levels: dict[Value, list[int]] = defaultdict(list)  # at which each value is sent
        for step in steps:
            for _, value, level in step.sends:
                self._levels[value].append(level)
        self._placed: dict[Value, int] = {}
        self._encoded: dict[tuple[Value, Encoding], int] = {}  # copies made for the links
        if call.wire is not None:
            self._encode_contributions(call.wire)
        for step in steps:
            self._lower(step)

    def merged_steps(self) -> list[ProgramStep]:
        """Merge steps, starting a new one only to send what the last has received or computed."""
        merged, made = [ProgramStep()], set[int]()
        for step in self.steps:
            if any(slot in made for _, slot in step.sends):
                merged.append(ProgramStep())
                made.clear()
            merged[-1].sends += step.sends
            merged[-1].receives += step.receives
            merged[-1].additions += step.additions
            made.update([slot for _, slot in step.receives], [a.out for a in step.additions])
        return merged

    def _encode_contributions(self, wire: Encoding) -> None:
        """Convert what this rank sends of its own input, in a first step without transfers."""
        self.steps.append(ProgramStep())
        for value in self._levels:
            is_own = isinstance(value.origin, int) and not isinstance(value.origin, SentRank)
            if is_own and self.slots[self._slot(value)].encoding != wire:
                self._encoded[value, wire] = self._convert(value, wire, Home.SCRATCH)

    def _lower(self, traced: TracedStep) -> None:
        step = ProgramStep()
        self.steps.append(step)
        peer, by = self._rotation.rank, self._shift
        for to, value, level in traced.sends:
            step.sends.append(Transfer(peer(to, by), self._outgoing(value, level)))
        for source, value in traced.receives:
            level = value.origin.level if isinstance(value.origin, SumTree) else 0
            slot = self._place(value, self._on_wire(value, level))
            step.receives.append(Transfer(peer(source, by), slot))
            self._deliver(value)
        for value in traced.sums:
            self._sum(value)
            self._deliver(value)

    def _sum(self, value: Value) -> None:
        terms = tuple(map(self._slot, value.terms))
        # A sum starts only if its first two terms are single contributions; otherwise it continues.
        begins = all(isinstance(term.origin, int) for term in value.terms[:2])
        from_zero = begins and (
            isinstance(self._call.payload, Format) or self._call.chip_sum.from_zero
        )
        levels = dict.fromkeys(self._levels.get(value, [0]))
        wires = list(dict.fromkeys(self._on_wire(value, level) for level in levels))
        # If sums are rounded only for sending, one that has another use is also kept in float32.
        shared = value in self._added or len(wires) > 1
        kept = FLOAT32 if shared and self._call.accumulator is None else wires[0]
        slot = self._place(value, kept)
        sources = tuple(map(self._source, value.terms))
        self.steps[-1].additions.append(
            Addition(terms, slot, from_zero, self._sum_id(value), sources)
        )
        for wire in wires if value in self._levels else ():
            if wire != kept:
                self._encoded[value, wire] = self._convert(value, wire, Home.SCRATCH)

    def _deliver(self, value: Value) -> None:
        """Decode a finished piece that did not land in the result as it is."""
        if value in self._results and self.slots[self._placed[value]].home is not Home.RESULT:
            self._convert(value, self._call.out, Home.RESULT)

    def _on_wire(self, value: Value, level: int) -> Encoding:
        call = self._call
        if value.finished:
            return call.gather
        if isinstance(value.origin, int):
            return call.sent
        return call.partials[min(level, len(call.upper_partials))]

    def _outgoing(self, value: Value, level: int) -> int:
        """Find the slot to send. Only the rank that made a value encodes it; others forward it."""
        return self._encoded.get((value, self._on_wire(value, level)), self._slot(value))

    def _slot(self, value: Value) -> int:
        """Find a value's slot. A value that no step produced is this rank's own contribution."""
        if value not in self._placed:
            self._place(value, self._call.payload, Home.INPUT)
        return self._placed[value]

    def _place(self, value: Value, encoding: Encoding, home: Home | None = None) -> int:
        if home is None:
            in_place = value in self._results and encoding == self._call.out
            home = Home.RESULT if in_place else Home.SCRATCH
        self._placed[value] = len(self.slots)
        self.slots.append(Slot(self._piece(value), encoding, home))
        return len(self.slots) - 1

    def _convert(self, value: Value, encoding: Encoding, home: Home) -> int:
        slot = len(self.slots)
        terms, sources = (self._placed[value],), (self._source(value),)
        self.steps[-1].additions.append(Addition(terms, slot, False, self._sum_id(value), sources))
        self.slots.append(Slot(self._piece(value), encoding, home))
        return slot

    def _piece(self, value: Value) -> Piece:
        block, lane = piece = value.piece
        return Piece(self._rotation.block(block, self._shift), lane) if self._shift else piece

    def _source(self, value: Value) -> int | None:
        origin = value.origin
        return self._rotation.rank(origin, self._shift) if isinstance(origin, int) else None

    def _sum_id(self, value: Value) -> tuple[int, int]:
        ranks = self._rotation.mask(value.ranks, self._shift)
        return (ranks & -ranks).bit_length() - 1, ranks.bit_count()
