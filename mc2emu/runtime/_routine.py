"""A rank's program with what the links need to run it: its steps, and a tag for each transfer."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from mc2emu.algorithms._checker import Piece
from mc2emu.collectives._collective import Collective
from mc2emu.collectives._program import Home, Program, Transfer
from mc2emu.runtime._links import CONTROL


class PeerTransfers(NamedTuple):
    """The transfers with one peer, and their steps, in an order that both ranks know."""

    sends: list[tuple[int, Transfer]]
    receives: list[tuple[int, Transfer]]


class Routine:
    """One rank's program for a collective of any shape, with a tag for each of its messages."""

    def __init__(self, call: Collective, rank: int, paced: bool) -> None:
        self._call = call
        self.program = program = Program(call, rank)
        # Each wait may cost a context switch, so merge steps. Paced links keep them all, because
        # there the schedule's steps determine the timing.
        self.steps = program.steps if paced else program.merged_steps()
        # A tag is the piece's index among those that the two ranks exchange, which both know.
        transfers = [t for step in self.steps for t in (*step.sends, *step.receives)]
        numbers: dict[int, dict[Piece, int]] = defaultdict(dict)
        for peer, piece in sorted({(peer, program.slots[slot].piece) for peer, slot in transfers}):
            if (number := len(numbers[peer])) == CONTROL:
                raise ValueError(f"two ranks may exchange at most {CONTROL:,} different pieces")
            numbers[peer][piece] = number
        self.tags = {t: numbers[t.peer][program.slots[t.slot].piece] for t in transfers}

    @cached_property
    def waits_often(self) -> bool:
        """Whether rank 0 waits more than twice after merging, as in a ring. Same on all ranks."""
        return sum(bool(x.sends or x.receives) for x in Program(self._call, 0).merged_steps()) > 2

    @cached_property
    def is_direct(self) -> bool:
        """Whether this rank only sends from its input and receives into its result."""
        slots, steps = self.program.slots, self.steps
        sent = {slots[slot].home for step in steps for _, slot in step.sends}
        return sent <= {Home.INPUT} and all(slot.home is not Home.SCRATCH for slot in slots)

    @cached_property
    def pairs(self) -> dict[int, PeerTransfers]:
        """The transfers by peer."""
        pairs: dict[int, PeerTransfers] = defaultdict(lambda: PeerTransfers([], []))
        for index, step in enumerate(self.steps):
            for send in step.sends:
                pairs[send.peer].sends.append((index, send))
            for receive in step.receives:
                pairs[receive.peer].receives.append((index, receive))
        for transfers in (each for pair in pairs.values() for each in pair):
            transfers.sort(key=lambda item: self.tags[item[1]])
        return dict(pairs)

    @cached_property
    def used(self) -> set[int]:
        """The slots that are sent or added."""
        terms = {term for step in self.steps for each in step.additions for term in each.terms}
        return terms | {slot for step in self.steps for _, slot in step.sends}

    @cached_property
    def read_late(self) -> list[int]:
        """The input slots that are still needed once a call in place has written their piece.

        That is all but those whose one use is the addition that writes it.
        """
        slots, additions = self.program.slots, [x for s in self.steps for x in s.additions]
        uses = Counter(term for each in additions for term in each.terms)
        uses.update(slot for step in self.steps for _, slot in step.sends)
        replaced = {
            term
            for each in additions
            for term in each.terms
            if uses[term] == 1 and slots[each.out] == slots[term]._replace(home=Home.RESULT)
        }
        return [at for at, x in enumerate(slots) if x.home is Home.INPUT and at not in replaced]

    @cached_property
    def only_added(self) -> set[int]:
        """The scratch slots that are never sent. A view of the sender's bytes can replace them."""
        scratch = {at for at, slot in enumerate(self.program.slots) if slot.home is Home.SCRATCH}
        return scratch - {slot for step in self.steps for _, slot in step.sends}
