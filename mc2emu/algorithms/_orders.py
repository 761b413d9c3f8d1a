"""The orders of addition that depend on neither block nor rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mc2emu.algorithms._schedule import Step, Sum, Terms


def ascending(size: int) -> Terms:
    """Add rank 0 first and the last rank last, as the NPU's golden does for quantized payloads."""
    return tuple(range(size))


def halving(size: int) -> Terms:
    """Fold the upper ranks onto the lower until one is left, as the NPU does for plain payloads."""
    slots: list[int | Terms] = list(range(size))
    while len(slots) > 1:
        half = 1 << (len(slots) - 1).bit_length() - 1
        for index, upper in enumerate(slots[half:]):
            slots[index] = (slots[index], upper)
        del slots[half:]
    return (slots[0],)


FIXED_ORDERS = {"ascending": ascending, "halving": halving}


def reordered(schedule: Iterable[Step], terms: Terms) -> Iterator[Step]:
    """Replace the terms of every Sum in a schedule with `terms`."""
    for step in schedule:
        yield [replace(a, terms=terms) if isinstance(a, Sum) else a for a in step]
