"""Schedules a call's jobs on the engines, in the order that their dependencies allow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mc2emu.fused._jobs import Job, Key
from mc2emu.machines._machine import Machine
from mc2emu.timing._stages import Stage, duration


class Placed(NamedTuple):
    """A job with its start and stop, in microseconds from the end of the launch."""

    job: Job
    start: float
    stop: float
    stages: Sequence[Stage]


class JobTimes(ABC):
    """Places jobs in time, each on its engine. Unless `fused`, they do not slow each other."""

    def __init__(self, machine: Machine, fused: bool) -> None:
        self._machine, self._fused = machine, fused
        self.preparation: list[Stage] = []  # the Cube's work before its first job

    @abstractmethod
    def launch(self) -> list[Stage]:
        """Time the operator's launch."""

    def time(self, jobs: Sequence[Job]) -> float:
        """Return the time from the launch to the end."""
        return duration(self.launch()) + self.span(jobs)

    def place(self, jobs: Sequence[Job]) -> list[Placed]:
        """Start each job as soon as its engine is free and its dependencies have ended."""
        free: dict[str, float] = defaultdict(float, cube=duration(self.preparation))
        stops: dict[Key, float] = {}
        placed = []
        for job, stages in zip(jobs, self.stages(jobs), strict=True):
            start = max([free[job.engine], *map(stops.__getitem__, job.after)])
            free[job.engine] = stops[job.key] = stop = start + duration(stages)
            placed.append(Placed(job, start, stop, stages))
        return placed

    def span(self, jobs: Sequence[Job]) -> float:
        """Return when the last job ends."""
        return max((job.stop for job in self.place(jobs)), default=0.0)

    def stages(self, jobs: Sequence[Job]) -> list[list[Stage]]:
        """Time each job. A turn's transfers and its multiply slow each other down."""
        alone = [self._uncontended(job) for job in jobs]
        busy: dict[tuple[str, int | None], float] = defaultdict(float)
        for job, stages in zip(jobs, alone, strict=True):
            busy[job.engine, job.turn] += duration(stages)
        if not self._fused:
            return alone
        contended = []
        for job, stages in zip(jobs, alone, strict=True):
            shorter = min(busy["cube", job.turn], busy["comm", job.turn])
            if shorter and job.engine != "vector":
                factor = 1 + self._machine.contention * shorter / busy[job.engine, job.turn]
                stages = [Stage(track, name, us * factor) for track, name, us in stages]
            contended.append(stages)
        return contended

    @abstractmethod
    def _uncontended(self, job: Job) -> list[Stage]:
        """Time a job as if nothing else were running."""
