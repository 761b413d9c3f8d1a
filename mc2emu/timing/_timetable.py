"""Prices the costs of a call's jobs on a machine, and places the jobs in time.

All ranks are assumed to run in lockstep.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mc2emu.calls import _costs as costs
from mc2emu.calls._jobs import COMM, CUBE, VECTOR, Job, JobGraph, Key
from mc2emu.machines._machine import Machine, driven_by
from mc2emu.timing._attention_time import attention_us
from mc2emu.timing._cube_time import grouped_us, multiply_us, relayout_us
from mc2emu.timing._link_time import (
    issue_stage,
    launched_stages,
    pushed_stages,
    row_slowdown,
    turn_stages,
)
from mc2emu.timing._stages import Stage, duration
from mc2emu.timing._vector_time import Pass, stream_us, vector_stage


class Placed(NamedTuple):
    """A job with its start and stop, in microseconds from the end of the launch."""

    job: Job
    start: float
    stop: float
    stages: Sequence[Stage]


class Timetable:
    """Times a graph's jobs, or any others with the same launch, engine and overlap."""

    def __init__(self, graph: JobGraph, machine: Machine) -> None:
        self._graph, self._machine = graph, driven_by(machine, graph.engine)
        self._known: dict[costs.Cost, list[Stage]] = {}
        self.launch, self.preparation = self._alone(graph.launch), self._alone(graph.preparation)

    def time(self) -> float:
        """Return the time from the launch to the end."""
        return duration(self.launch) + self.span(self._graph.jobs)

    def span(self, jobs: Sequence[Job]) -> float:
        """Return when the last job ends."""
        return max((job.stop for job in self.place(jobs)), default=0.0)

    def place(self, jobs: Sequence[Job]) -> list[Placed]:
        """Start each job as soon as its engine is free and its dependencies have ended."""
        free: dict[str, float] = defaultdict(float, {CUBE: duration(self.preparation)})
        stops: dict[Key, float] = {}
        placed = []
        for job, stages in zip(jobs, self.stages(jobs), strict=True):
            engine = job.engine if self._graph.overlaps else CUBE
            start = max([free[engine], *map(stops.__getitem__, job.after)])
            free[engine] = stops[job.key] = stop = start + duration(stages)
            placed.append(Placed(job, start, stop, stages))
        return placed

    def stages(self, jobs: Sequence[Job]) -> list[list[Stage]]:
        """Time each job. If they overlap, a turn's transfers and its multiply slow each other."""
        alone = [self._alone(job.costs) for job in jobs]
        if not self._graph.overlaps:
            return alone
        busy: dict[tuple[str, int | None], float] = defaultdict(float)
        for job, stages in zip(jobs, alone, strict=True):
            busy[job.engine, job.turn] += duration(stages)
        contended = []
        for job, stages in zip(jobs, alone, strict=True):
            shorter = min(busy[CUBE, job.turn], busy[COMM, job.turn])
            if shorter and job.engine != VECTOR:
                factor = 1 + self._machine.contention * shorter / busy[job.engine, job.turn]
                stages = [Stage(track, name, us * factor) for track, name, us in stages]
            contended.append(stages)
        return contended

    def _alone(self, parts: Iterable[costs.Cost]) -> list[Stage]:
        """Time some costs as if nothing else were running."""
        stages = []
        for cost in parts:
            if (known := self._known.get(cost)) is None:
                known = self._known[cost] = self._priced(cost)
            stages += known
        return stages

    def _priced(self, cost: costs.Cost) -> list[Stage]:
        machine = self._machine
        match cost:
            case costs.Latency(track, name, constant):
                return [Stage(track, name, getattr(machine, constant))]
            case costs.Multiply(product, heights, name):
                return [Stage(CUBE, name, sum(multiply_us(product, x, machine) for x in heights))]
            case costs.GroupedMultiply(product, groups):
                return [Stage(CUBE, "multiply", grouped_us(product, groups, machine))]
            case costs.Attend():
                return [Stage(CUBE, "attention", attention_us(cost, machine))]
            case costs.VectorStream():
                return [Stage(VECTOR, "stream", stream_us(cost, machine))]
            case costs.Relayout(product):
                return [Stage(CUBE, "relayout", relayout_us(product, machine))]
            case costs.VectorPass(name, size, instructions, elements, rows, routes, track):
                us = vector_stage(name, Pass(size, instructions), elements, machine).us
                return [
                    Stage(track, name, us + rows * (machine.row_us + routes * machine.route_us))
                ]
            case costs.Standalone(collective, local, engine):
                return launched_stages(collective, machine, engine, local)
            case costs.InKernel(collective, local, by_rows):
                slowdown = row_slowdown(collective, machine) if by_rows else 1
                return turn_stages(collective, machine, local, slowdown / machine.fused_link_share)
            case costs.Pushed(collective, behind):
                hidden, stages = duration(self._alone([behind])), []
                for stage in pushed_stages(collective, machine):
                    saved = min(hidden, stage.us) if stage.name == "transfer" else 0
                    stages.append(stage._replace(us=stage.us - saved))
                    hidden -= saved
                return stages
            case costs.Issue(collective, behind):
                return [issue_stage(collective, machine, self._alone(behind))]
        raise TypeError(f"{cost} has no price")
