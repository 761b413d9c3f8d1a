"""The orders of addition that depend on neither block nor rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mc2emu.algorithms._schedule import Step, Sum, Terms


class FixedOrder(NamedTuple):
    """The NPU's goldens add quantized payloads by rank, and the NPU adds plain ones as a tree."""

    name: str  # "ascending" or "halving"
    server_ranks: int | None = None  # if given, each server has a tree, and so have their sums

    def terms(self, size: int) -> Terms:
        """Return the order for this many ranks."""
        ranks, width = range(size), self.server_ranks or size
        if self.name == "ascending":
            return tuple(ranks)
        return (_halved([_halved(ranks[first : first + width]) for first in ranks[::width]]),)


def _halved(terms: Sequence[int | Terms]) -> int | Terms:
    """Fold the upper terms onto the lower until one is left."""
    slots = list(terms)
    while len(slots) > 1:
        half = 1 << (len(slots) - 1).bit_length() - 1
        for index, upper in enumerate(slots[half:]):
            slots[index] = (slots[index], upper)
        del slots[half:]
    return slots[0]


def reordered(schedule: Iterable[Step], terms: Terms) -> Iterator[Step]:
    """Replace the terms of every Sum in a schedule with `terms`."""
    for step in schedule:
        yield [replace(a, terms=terms) if isinstance(a, Sum) else a for a in step]
