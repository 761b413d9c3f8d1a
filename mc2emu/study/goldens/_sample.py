"""A sample of a rank's wrong elements, in runs of neighbours, on which faults are tried."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.formats._layout import ceil_div
from mc2emu.study.goldens._regions import Differences, as_floats

RUN = 32
# Fewer elements than this could match a fault by chance.
TELLING = 8
_RUNS, _CELLS = 64, 64
# Orders and roundings are tried on long runs. On a short one they could match flipped bits.
_LONG_RUN, _LONG_RUNS = 1024, 4


class Fault(NamedTuple):
    """A bug, and the values that it gives in a sample. One bug may have several descriptions."""

    kind: str
    what: str
    values: Array
    # If the kind and description depend on which runs it explains, this returns them.
    describe: Callable[[Array], tuple[str, str]] | None = None
    is_exact: bool = False  # whether it cannot explain even a few runs by chance
    noise: Array | float = 0.0  # the relative error of its simulation, in each run


class Runs:
    """`own` has flat indices of a rank's array, as (run, element)."""

    def __init__(self, rank: int, found: Differences, own: Array, masks: bool) -> None:
        self.rank, self.found, self.own = rank, found, own
        self.width, self.dtype = found.dump.shape[1], found.dump.dtype
        self.rows = own[:, 0] // self.width
        self.dump, self.golden = as_floats(found.dump.take(own)), as_floats(found.golden.take(own))
        # A bug may end within a run, so only the wrong elements count if there are enough of them.
        self.marked = found.marked.take(own) & (np.diff(own, prepend=-1) > 0)
        self.telling = self.marked.sum(axis=1) >= TELLING
        self.mask = self.marked | ~(masks & (self.telling | (len(own) >= 2 * TELLING)))[:, None]
        self.error, self.size = self.distance(self.golden, self.dump), self.largest(self.dump)
        # A cell is consecutive wrong rows of one turn and one source.
        self.cells = np.searchsorted(_cell_starts(found), self.rows, "right")
        self.has_every_cell = len(set(self.cells)) == len(_cell_starts(found))

    @staticmethod
    def short(rank: int, found: Differences, most_in_a_row: int) -> Runs:
        """Take runs within rows: from all over the wrong rows, and from each cell."""
        width, rows = found.dump.shape[1], _evenly(found.rows, _RUNS // 2)
        rows = np.union1d(rows, _evenly(_cell_starts(found), _CELLS))
        each, own = min(ceil_div(_RUNS, len(rows)), most_in_a_row), []
        for row in rows:
            marks = np.logical_or.reduceat(found.marked[row], np.arange(0, width, RUN))
            firsts = RUN * _evenly(np.flatnonzero(marks), max(each, 2))
            own.append(row * width + np.minimum(firsts[:, None] + np.arange(RUN), width - 1))
        return Runs(rank, found, np.concatenate(own), masks=True)

    @staticmethod
    def long(rank: int, found: Differences) -> Runs:
        """Take a few long runs, which may span rows."""
        size = found.wrong.size
        marks = np.logical_or.reduceat(found.wrong.ravel(), np.arange(0, size, _LONG_RUN))
        firsts = _LONG_RUN * _evenly(np.flatnonzero(marks), _LONG_RUNS)
        runs = Runs(
            rank, found, np.minimum(firsts[:, None] + np.arange(_LONG_RUN), size - 1), masks=False
        )
        runs.cells, runs.has_every_cell = np.zeros(len(firsts), np.intp), False
        return runs

    def explained_by(self, values: Array, noise: Array | float = 0.0) -> tuple[Array, Array]:
        """Mark the runs in which values are 16 times closer to the dump than the golden or 0 is.

        Also return how close they are.
        """
        left = self.distance(values, self.dump)
        allowed = np.minimum(self.error, self.size) / 16 + 2 * np.minimum(noise, 0.25) * self.size
        return (left <= allowed) & (left < self.error / 2), left

    def noise_of(self, right: Array) -> Array:
        """Return the relative error of a simulation that gives `right` where there is no fault."""
        return np.asarray(
            np.nan_to_num(self.distance(right, self.golden) / self.largest(self.golden))
        )

    def distance(self, a: Array, b: Array) -> Array:
        """Return the largest gap in each run. Infinities and NaN are far only from numbers."""
        gap = np.abs(a.astype(np.float32, copy=False) - b.astype(np.float32, copy=False))
        if not np.isfinite(gap).all():
            gap = np.where(np.isfinite(a) | np.isfinite(b), np.fmin(gap, np.inf), 0)
        return np.asarray(np.where(self.mask, gap, 0).max(axis=1), np.float64)

    def largest(self, x: Array) -> Array:
        """Return the largest finite magnitude in each run."""
        return np.asarray(np.abs(x).max(axis=1, where=self.mask & np.isfinite(x), initial=0))


def _cell_starts(found: Differences) -> Array:
    rows, edges = found.rows, found.origins.starts(len(found.dump))
    return np.asarray(rows[(np.diff(rows, prepend=-2) > 1) | np.isin(rows, edges)])


def _evenly(numbers: Array, count: int) -> Array:
    """Take at most `count` of some numbers, the first and the last among them."""
    return np.asarray(numbers[np.unique(np.linspace(0, len(numbers) - 1, count).astype(np.intp))])
