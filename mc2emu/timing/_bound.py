"""Finds the bottleneck of a predicted time."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from mc2emu.machines._machine import Machine, about, constants_of, with_constants

_CAUSES = "latency", "links", "cube", "memory", "vector"
_FASTER = 1.05


def bound_of(time_on: Callable[[Machine], float], machine: Machine) -> str:
    """Name the part of a machine that saves the most time by being a little faster."""
    times = [time_on(other) for other in _each_part_faster(machine)]
    return _CAUSES[times.index(min(times))]


@lru_cache(maxsize=16)
def _each_part_faster(machine: Machine) -> list[Machine]:
    faster: dict[str, dict[str, float]] = {cause: {} for cause in _CAUSES}
    for name, value in constants_of(machine).items():
        if cause := about(name)["cause"]:
            faster[cause][name] = value / _FASTER if about(name)["cost"] else value * _FASTER
    return [with_constants(machine, values) for values in faster.values()]
