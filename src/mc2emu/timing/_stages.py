"""What the timing model is made of: stretches of work, and timelines of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mc2emu.files._trace import Slice


class Stage(NamedTuple):
    """Work that has yet to be given a place in time."""

    track: str
    name: str
    us: float
    cause: str  # what it would take to shorten it: cube, memory, vector, links or latency


def duration(stages: Iterable[Stage]) -> float:
    """Return the time of stages that follow each other."""
    return sum(stage.us for stage in stages)


def in_sequence(stages: Iterable[Stage], start: float, turn: int | None = None) -> Iterator[Slice]:
    """Place stages one after the other."""
    for track, name, us, _ in stages:
        if us:
            yield Slice(track, name, turn, start, start + us)
            start += us


def main_cause(stages: Iterable[Stage]) -> str:
    """Name what takes the most time."""
    totals = {"latency": 0.0}
    for stage in stages:
        totals[stage.cause] = totals.get(stage.cause, 0.0) + stage.us
    return max(totals, key=totals.__getitem__)
