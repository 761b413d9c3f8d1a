"""Works out the results of a sum on one thread, from the ranks' programs.

A message only hands over bytes, so a received slot equals the slot that was sent. The programs
thus reduce to their additions, of which only those that lead to a wanted result are made.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mc2emu.algorithms._checker import Piece, without_collection
from mc2emu.collectives._adder import Adder
from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.collectives._program import Addition, Home, Program
from mc2emu.collectives._tensor_scales import TensorScales, announced
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Format, is_stochastic
from mc2emu.formats._layout import Span, Stored, byte_ranges
from mc2emu.formats._tensor import Tensor, stored


class _RankSlot(NamedTuple):
    """A slot of a rank's program."""

    rank: int
    slot: int


@without_collection()
def replayed_sums(call: Collective, payloads: Sequence[Tensor], seed: int = 0) -> list[Array]:
    """Return the whole sum with the bits that ranks give, or each rank's if they may differ."""
    scales = TensorScales(call, list(map(announced, payloads))) if call.scale_exchange else None
    replay, ownership = _Replay(call, Adder(call, seed, scales=scales)), Ownership(call)
    ranks = range(1 if call.contract.regathers and call.algorithm.gathers else call.ranks)
    assert not isinstance(call.out, Format)
    copies = 1 if call.contract.scatters else len(ranks)
    sums = [np.empty(call.whole_shape, call.out) for _ in range(copies)]
    inputs, outputs = list(map(stored, payloads)), list(map(stored, sums))
    for piece, results in replay.results(ranks).items():
        order = list(replay.needed_for(results))
        for loop in range(ownership.loops):
            span = ownership.piece(piece, loop)
            if span.stop > span.start:
                values = replay.run(order, inputs, span)
                for held in results:
                    [plane] = _part(outputs[held.rank % copies], span).planes
                    plane[:] = values[replay.origin(held)].planes[0]
    return sums


class _Replay:
    """All ranks' programs, joined at their messages. If they are symmetric, rank 0's serves all."""

    def __init__(self, call: Collective, adder: Adder) -> None:
        self._adder = adder
        # A fixed order, and the keys of stochastic rounding, do not rotate with the ranks.
        noisy = any(map(is_stochastic, call.made_formats))
        self._rotation = None if noisy or call.order else call.trace().rotation
        self._programs = [Program(call, r) for r in range(1 if self._rotation else call.ranks)]
        self._additions: dict[_RankSlot, Addition] = {}
        self._senders: dict[_RankSlot, _RankSlot] = {}
        # The sends of one piece between two ranks match its receives in order.
        sent: dict[tuple[int, int, Piece], deque[int]] = defaultdict(deque)
        for rank, program in enumerate(self._programs):
            for step in program.steps:
                self._additions |= {_RankSlot(rank, own.out): own for own in step.additions}
                for to, slot in step.sends:
                    sent[rank, to, program.slots[slot].piece].append(slot)
        for rank, program in enumerate(self._programs):
            for source, slot in (transfer for step in program.steps for transfer in step.receives):
                back = self._rotation.back(source) if self._rotation else 0
                piece = self._piece(program.slots[slot].piece, back)
                route = self._rank(source, back), self._rank(rank, back), piece
                self._senders[_RankSlot(rank, slot)] = _RankSlot(source, sent[route].popleft())

    def _rank(self, rank: int, by: int) -> int:
        return self._rotation.rank(rank, by) if self._rotation else rank

    def _piece(self, piece: Piece, by: int) -> Piece:
        if not self._rotation:
            return piece
        return piece._replace(block=self._rotation.block(piece.block, by))

    def _listed(self, held: _RankSlot) -> _RankSlot:
        """Map a slot to the stored program that has it: rank 0's if the programs are symmetric."""
        return _RankSlot(0, held.slot) if self._rotation else held

    def results(self, ranks: Iterable[int]) -> dict[Piece, list[_RankSlot]]:
        """Find the slots that these ranks end with."""
        found = defaultdict(list)
        for rank in ranks:
            for index, slot in enumerate(self._programs[0 if self._rotation else rank].slots):
                if slot.home is Home.RESULT:
                    found[self._piece(slot.piece, rank)].append(_RankSlot(rank, index))
        return found

    def origin(self, held: _RankSlot) -> _RankSlot:
        """Follow a slot back through its messages, to an input or an addition."""
        while sender := self._senders.get(self._listed(held)):
            held = _RankSlot(self._rank(sender.rank, held.rank), sender.slot)
        return held

    def needed_for(
        self, results: Iterable[_RankSlot]
    ) -> Iterator[tuple[_RankSlot, list[_RankSlot]]]:
        """Yield each needed slot with its terms, terms first. A ring is too deep for recursion."""
        done, pending = set(), list(map(self.origin, results))
        while pending:
            held = pending[-1]
            addition = self._additions.get(self._listed(held))
            slots = addition.terms if addition else ()
            terms = [self.origin(_RankSlot(held.rank, slot)) for slot in slots]
            if missing := [term for term in terms if term not in done]:
                pending += missing
            elif pending.pop() not in done:
                done.add(held)
                yield held, terms

    def run(
        self,
        order: Iterable[tuple[_RankSlot, list[_RankSlot]]],
        inputs: Sequence[Stored],
        span: Span,
    ) -> dict[_RankSlot, Stored]:
        """Make the additions in `order` on the elements of one piece."""
        values: dict[_RankSlot, Stored] = {}
        for held, terms in order:
            if not terms:
                values[held] = _part(inputs[held.rank], span)
                continue
            listed = self._listed(held)
            encoding = self._programs[listed.rank].slots[listed.slot].encoding
            sizes = (stop - start for start, stop in byte_ranges(encoding, span))
            values[held] = Stored(encoding, [np.empty(size, np.uint8) for size in sizes])
            sources = tuple(None if self._listed(x) in self._additions else x.rank for x in terms)
            addition = self._additions[listed]._replace(sources=sources)
            self._adder.add(addition, [values[term] for term in terms], values[held], span)
        return values


def _part(x: Stored, span: Span) -> Stored:
    ranges = zip(x.planes, byte_ranges(x.encoding, span), strict=True)
    return Stored(x.encoding, [plane[start:stop] for plane, (start, stop) in ranges])
