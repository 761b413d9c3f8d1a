"""Finds the cut with the least predicted time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

from mc2emu.calls._call import Call
from mc2emu.calls._jobs import COMM, CUBE, VECTOR
from mc2emu.formats._layout import ceil_div
from mc2emu.fused._call import Fused
from mc2emu.machines._machine import Machine
from mc2emu.tiling._turns import Cut, even_cut
from mc2emu.timing._blocks import BASE_M
from mc2emu.timing._stages import duration
from mc2emu.timing._timetable import Timetable

MOST_TURNS = 32  # the vendor's host stops at 16


class _Turn(NamedTuple):
    """A turn's time on the first engine of the pipeline, on the second, and on the vector cores."""

    first: float
    second: float
    after: float


def with_best_cut(call: Call, machine: Machine | None = None) -> Fused:
    """Give a call that takes `tile_m` its fastest cut, by default on its own machine."""
    fused = cast(Fused, call)
    return replace(fused, cut=_best_cut(fused, machine or call.machine))


def _best_cut(call: Fused, machine: Machine) -> Cut:
    """Return the fastest of the candidates; in a tie, the one with the fewest turns."""
    problem, model = call.problem, Timetable(call.graph(), machine)
    default = even_cut(problem, None)
    if not problem.m * problem.width:
        return default
    engines = (COMM, CUBE) if problem.sends_a else (CUBE, COMM)

    def busy(height: int, turn: int | None) -> _Turn:
        jobs = [job for job in call.jobs(Cut(1, height)) if job.turn == turn]
        times = list(zip(jobs, map(duration, model.stages(jobs)), strict=True))
        return _Turn(*(sum(us for j, us in times if j.engine == e) for e in (*engines, VECTOR)))

    turn_of = cache(lambda height: busy(height, 0))
    ready = list(busy(problem.rows, None))
    ready[engines.index(CUBE)] += duration(model.preparation)

    def lower_bound(cut: Cut) -> float:
        """Return the critical path, as if any number of turns could be in flight at once."""
        first, second = ready[:2]
        for count, height in (cut.tiles, cut.tile_m), (cut.tails, cut.tail_m):
            if count:
                one, other, after = turn_of(height)
                second = max(max(second, first + one) + count * other, first + count * one + other)
                first += count * one
        return second + after

    # Each height costs a pass over the schedules, which grow with the square of the ranks.
    heights = 128 if problem.ranks <= 32 else 8
    cuts = {default, *_candidates(problem.rows, BASE_M * ceil_div(problem.rows, BASE_M * heights))}
    best, least = default, float("inf")
    bounds = sorted((round(lower_bound(cut), 6), cut.tiles + cut.tails, cut) for cut in cuts)
    for bound, _, cut in bounds:
        if bound >= least:
            break
        if (time := round(model.span(call.jobs(cut)), 6)) < least:
            best, least = cut, time
    return best


def _candidates(rows: int, step: int) -> Iterator[Cut]:
    """Yield cuts with up to two groups of equal turns, in either order.

    One group's height is a multiple of `step`. So is the other's, unless it is a single turn.
    """
    yield Cut(1, rows)
    for height in range(step, rows, step):
        for count in range(1, min(rows // height, MOST_TURNS) + 1):
            rest = rows - count * height
            if not rest:
                yield Cut(count, height)
                continue
            for others in range(1, MOST_TURNS - count + 1):
                if (others == 1 or rest % (others * step) == 0) and rest != others * height:
                    yield Cut(count, height, others, rest // others)
                    yield Cut(others, rest // others, count, height)
