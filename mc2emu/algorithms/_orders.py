"""The orders of addition that replace an algorithm's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mc2emu.algorithms._schedule import Step, Sum, Terms


class FixedOrder(NamedTuple):
    """The NPU's goldens add quantized payloads by rank, and the NPU adds plain ones as a tree."""

    name: str  # a key of ORDERS
    server_ranks: int | None = None  # if given, each server has a tree, and so have their sums

    def terms(self, size: int, owner: int) -> Terms:
        """Return the order for this many ranks, on the one that adds."""
        ranks, width, tree = range(size), self.server_ranks or size, ORDERS[self.name]
        if width >= size:
            return tuple(ranks) if tree is _ascending else (tree(ranks, owner),)
        return (tree([tree(ranks[first : first + width], 0) for first in ranks[::width]], 0),)


_Items = Sequence[int | Terms]


def _ascending(terms: _Items, owner: int) -> int | Terms:
    return tuple(terms)


def _neighbours(terms: _Items, owner: int) -> int | Terms:
    """Add neighbours, round by round."""
    while len(terms) > 1:
        terms = [
            tuple(terms[at : at + 2]) if terms[at + 1 :] else terms[at]
            for at in range(0, len(terms), 2)
        ]
    return terms[0]


def _descending(terms: _Items, owner: int) -> int | Terms:
    """Halve the terms from the owner's downwards."""
    return _halved([terms[owner - back] for back in range(len(terms))], 0)


def _slots(terms: _Items, owner: int) -> int | Terms:
    """Halve one slot fewer than there are terms: the owner's also holds the next rank's."""
    if (count := len(terms) - 1) < 2:
        return _halved(terms, 0)
    own = min(owner, count - 1)
    slots = [terms[owner - (slot - own) % count] for slot in range(count)]
    slots[own] = terms[owner], terms[owner - count]
    return _halved(slots, 0)


def _halved(terms: _Items, owner: int) -> int | Terms:
    """Fold the upper terms onto the lower until one is left."""
    slots = list(terms)
    while len(slots) > 1:
        half = 1 << (len(slots) - 1).bit_length() - 1
        for index, upper in enumerate(slots[half:]):
            slots[index] = (slots[index], upper)
        del slots[half:]
    return slots[0]


ORDERS = {
    "ascending": _ascending,
    "halving": _halved,
    "neighbours": _neighbours,
    "descending": _descending,
    "slots": _slots,
}


def reordered(schedule: Iterable[Step], terms: Terms) -> Iterator[Step]:
    """Replace the terms of every Sum in a schedule with `terms`."""
    for step in schedule:
        yield [replace(a, terms=terms) if isinstance(a, Sum) else a for a in step]
