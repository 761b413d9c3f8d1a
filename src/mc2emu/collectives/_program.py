"""Places the roundings: gives every value of a rank's checked steps a buffer and an encoding.

This is the one pass through which all algorithms get their numerics.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from mc2emu.algorithms._checker import Piece, TracedStep, Value
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import FLOAT32, DType
from mc2emu.formats._format import Encoding, Format


class Home(Enum):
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
    """A slot's bytes on their way to or from a peer."""

    peer: int
    slot: int


class Addition(NamedTuple):
    """One pass of the kernel. With a single term it is a conversion."""

    terms: tuple[int, ...]
    out: int
    from_zero: bool = False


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
        # A plain partial format rounds every addition; a quantized one only what crosses a link.
        self.rounding: DType | None = None
        if not isinstance(call.partial, Format) and call.partial != FLOAT32:
            self.rounding = call.partial

        trace = call.trace()
        steps = trace.steps[rank]
        self._call = call
        self._results = set(trace.results[rank])
        self._added = {term for step in steps for value in step.sums for term in value.terms}
        self._sent = {value for step in steps for _, value in step.sends}
        self._to_add: dict[Value, int] = {}
        self._to_send: dict[Value, int] = {}
        for step in steps:
            self._lower(step)

    def merged_steps(self) -> list[ProgramStep]:
        """Join the steps, so that one begins only where it sends what the one before has made."""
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

    def _lower(self, traced: TracedStep) -> None:
        step = ProgramStep()
        self.steps.append(step)
        step.sends = [Transfer(to, self._slot(self._to_send, value)) for to, value in traced.sends]
        for source, value in traced.receives:
            step.receives.append(Transfer(source, self._place(value, self._on_wire(value))))
            self._deliver(value)
        for value in traced.sums:
            self._sum(value)
            self._deliver(value)

    def _sum(self, value: Value) -> None:
        terms = tuple(self._slot(self._to_add, term) for term in value.terms)
        # Only an addition of bare contributions begins a sum; any other carries one on.
        begins = all(isinstance(term.origin, int) for term in value.terms[:2])
        from_zero = begins and (
            isinstance(self._call.payload, Format) or self._call.chip_sum.from_zero
        )
        wire = self._on_wire(value)
        kept = FLOAT32 if isinstance(wire, Format) and value in self._added else wire
        slot = self._place(value, kept)
        self.steps[-1].additions.append(Addition(terms, slot, from_zero))
        if kept is not wire and value in self._sent:
            self._to_send[value] = self._convert(slot, wire, Home.SCRATCH)

    def _deliver(self, value: Value) -> None:
        """Decode a finished piece that did not land in the result as it is."""
        slot = self._to_send[value]
        if value in self._results and self.slots[slot].home is not Home.RESULT:
            self._convert(slot, self._call.out, Home.RESULT)

    def _on_wire(self, value: Value) -> Encoding:
        if value.finished:
            return self._call.gather
        return self._call.payload if isinstance(value.origin, int) else self._call.partial

    def _slot(self, known: dict[Value, int], value: Value) -> int:
        """Find a value's slot. One that no step has made is this rank's own contribution."""
        if value not in known:
            self._place(value, self._call.payload, Home.INPUT)
        return known[value]

    def _place(self, value: Value, encoding: Encoding, home: Home | None = None) -> int:
        if home is None:
            in_place = value in self._results and encoding == self._call.out
            home = Home.RESULT if in_place else Home.SCRATCH
        self._to_add[value] = self._to_send[value] = len(self.slots)
        self.slots.append(Slot(value.piece, encoding, home))
        return len(self.slots) - 1

    def _convert(self, slot: int, encoding: Encoding, home: Home) -> int:
        self.steps[-1].additions.append(Addition((slot,), len(self.slots)))
        self.slots.append(Slot(self.slots[slot].piece, encoding, home))
        return len(self.slots) - 1
