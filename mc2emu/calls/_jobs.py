"""A call as one rank's list of jobs and their dependencies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mc2emu.calls._costs import Cost
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array

Rows = tuple[range, ...]
Key = tuple[str, int | None]
CUBE, VECTOR, COMM = "cube", "vector", "comm"


class Job(NamedTuple):
    """Work for one engine. An engine runs its jobs in list order."""

    engine: str
    kind: str  # such as multiply, reduce, gather or norm
    turn: int | None  # None outside the turns
    costs: tuple[Cost, ...]
    rows: Rows = ()  # rows of the product, or of the result if the job writes the result
    after: tuple[Key, ...] = ()
    collective: Collective | None = None  # set on COMM

    @property
    def key(self) -> Key:
        """The key by which other jobs list this one in `after`."""
        return self.kind, self.turn


class JobGraph(NamedTuple):
    """All that the runner and the predictor need of a rank's part in a call."""

    jobs: Sequence[Job]
    overlaps: bool = False  # if False, each job waits for the one before it
    launch: tuple[Cost, ...] = ()  # before any job
    preparation: tuple[Cost, ...] = ()  # the Cube's work before its first job
    engine: str | None = None  # the machine's engine whose constants apply

    @property
    def collectives(self) -> list[Collective]:
        """The collectives that its jobs run."""
        return [job.collective for job in self.jobs if job.collective]

    def checked(self) -> JobGraph:
        """Return the graph, or raise if a job depends on one that is not before it."""
        earlier: set[Key] = set()
        for job in self.jobs:
            if not earlier.issuperset(job.after):
                raise RuntimeError(
                    f"job {job.key} waits for {job.after}, which are not all before it"
                )
            earlier.add(job.key)
        return self


def behind(kind: str, turn: int, distance: int) -> tuple[Key, ...]:
    """Return the dependency on the job `distance` turns earlier, if there is such a turn."""
    return ((kind, turn - distance),) if turn >= distance else ()


def heights_of(rows: Rows) -> tuple[int, ...]:
    """Return the length of each range."""
    return tuple(map(len, rows))


def in_slices(rows: Rows, slices: list[int] | range, slice_rows: int) -> Rows:
    """Return the same rows in each of the given slices, which are `slice_rows` long."""
    starts = [index * slice_rows for index in slices]
    return tuple(range(start + r.start, start + r.stop) for start in starts for r in rows)


def index_of(rows: Rows) -> slice | Array:
    """Return a NumPy index of the rows: a slice if they are one range, which avoids a copy."""
    ranges = [r for r in rows if r] or [range(0)]
    if len(ranges) == 1:
        return slice(ranges[0].start, ranges[0].stop)
    return np.concatenate([np.arange(r.start, r.stop) for r in ranges])
