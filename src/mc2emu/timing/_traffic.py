"""All ranks' programs of a collective, as arrays of transfers and additions.

A node is one step of one rank, numbered rank * nodes_per_rank + step; each rank's last node stands
for its end. An item is a piece in an encoding, numbered encoding * pieces + piece.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mc2emu.algorithms._checker import Piece, without_collection
from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.collectives._program import Program
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Encoding
from mc2emu.formats._layout import byte_count
from mc2emu.timing._vector_time import pass_of


class Traffic:
    """What a collective does, whatever its shape. The transfers are in the order of their waves.

    A wave holds the transfers that can begin once all earlier waves are over, and no sooner.
    """

    @without_collection()
    def __init__(self, call: Collective) -> None:
        self.ranks, lanes = call.ranks, call.algorithm.lanes
        blocks = range(call.blocks)
        self.pieces = [Piece(block, lane) for block in blocks for lane in range(lanes)]
        self.nodes_per_rank = 1 + max(map(len, call.trace().steps))
        numbers = {piece: number for number, piece in enumerate(self.pieces)}

        encodings: dict[Encoding, int] = {}
        kinds: dict[tuple[int, ...], int] = {}
        sends: list[int] = []
        receives: list[int] = []
        additions: list[int] = []
        for rank in range(call.ranks):
            program = Program(call, rank)
            piece = [numbers[slot.piece] for slot in program.slots]
            code = [encodings.setdefault(slot.encoding, len(encodings)) for slot in program.slots]
            for node, step in enumerate(program.steps, rank * self.nodes_per_rank):
                for to, slot in step.sends:
                    sends += rank, to, piece[slot], node, code[slot]
                for source, slot in step.receives:
                    receives += source, rank, piece[slot], node
                for terms, out, _ in step.additions:
                    kind = (code[out], *(code[term] for term in terms))
                    additions += node, piece[out], kinds.setdefault(kind, len(kinds))

        self.encodings = known = list(encodings)
        passes = [pass_of([known[code] for code in terms], known[out]) for out, *terms in kinds]
        self.adder, self.added_piece, kind_numbers = _columns(additions, 3)
        self.passes = np.array(passes, float).reshape(-1, 3)[kind_numbers]

        # Messages of one piece between two ranks match in order, and lexsort is stable.
        sent, received = (
            c[:, np.lexsort(c[:3])] for c in (_columns(sends, 5), _columns(receives, 4))
        )
        waves, self.last_wave = self._waves(sent[3], received[3])
        order = np.argsort(waves, kind="stable")
        self.wave, self.sender, self.receiver = waves[order], sent[3][order], received[3][order]
        self.source, self.target = sent[0][order], sent[1][order]
        self.item = (sent[4] * len(self.pieces) + sent[2])[order]

    def _waves(self, senders: Array, receivers: Array) -> tuple[Array, Array]:
        """Return each transfer's wave, and the wave in which each node ends."""
        steps = np.arange(self.nodes_per_rank)
        first = np.tile(steps, self.ranks)
        while True:
            waves, last = np.maximum(first[senders], first[receivers]), first.copy()
            np.maximum.at(last, senders, waves)
            np.maximum.at(last, receivers, waves)
            lag = np.maximum.accumulate(last.reshape(self.ranks, -1) - steps, axis=1)
            following = (np.pad(lag[:, :-1], ((0, 0), (1, 0))) + steps).ravel()
            if np.array_equal(following, first):
                return waves, last
            first = following


class Load(NamedTuple):
    """A collective's traffic, with the sizes that its shape gives."""

    traffic: Traffic
    elements: Array  # of each piece
    sizes: Array  # in bytes, of each item


@lru_cache(maxsize=4096)
def _sizes(call: Collective) -> tuple[Array, Array]:
    traffic, ownership = _traffic(call.shapeless), Ownership(call)
    elements = np.zeros(len(traffic.pieces), np.int64)
    sizes = np.zeros(len(traffic.encodings) * len(elements), np.int64)
    for loop in range(ownership.loops):
        spans = [ownership.piece(piece, loop) for piece in traffic.pieces]
        elements += [span.stop - span.start for span in spans]
        sizes += np.array([byte_count(x, span) for x in traffic.encodings for span in spans], int)
    return elements, sizes


def load_of(call: Collective) -> Load:
    """Return what a collective moves and adds."""
    return Load(_traffic(call.shapeless), *_sizes(call))


def bytes_sent(call: Collective) -> Array:
    """Count the data and scale bytes that each rank sends."""
    traffic, _, sizes = load_of(call)
    totals = np.zeros(call.ranks, np.int64)
    np.add.at(totals, traffic.source, sizes[traffic.item])
    return totals


_traffic = lru_cache(maxsize=32)(Traffic)


def _columns(flat: list[int], count: int) -> Array:
    return np.array(flat, np.int64).reshape(-1, count).T
