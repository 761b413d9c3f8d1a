"""Stages, the units of work in the timing model, and their placement on a timeline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mc2emu.files._trace import Slice


class Stage(NamedTuple):
    """Work with a duration, but no start time yet."""

    track: str
    name: str
    us: float


def duration(stages: Iterable[Stage]) -> float:
    """Return the time of stages that follow each other."""
    return sum(stage.us for stage in stages)


def in_sequence(stages: Iterable[Stage], start: float, turn: int | None = None) -> Iterator[Slice]:
    """Place stages one after the other."""
    for track, name, us in stages:
        if us:
            yield Slice(track, name, turn, start, start + us)
            start += us
