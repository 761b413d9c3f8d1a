"""A fused operator as one rank's list of jobs and their dependencies."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array

Rows = tuple[range, ...]
Key = tuple[str, int | None]


class Job(NamedTuple):
    """Work for one engine. An engine runs its jobs in list order."""

    kind: str  # such as multiply, reduce, gather or norm
    turn: int | None  # None before the first turn
    rows: Rows  # rows of the product, or of the result if the job writes the result
    after: tuple[Key, ...] = ()
    call: Collective | None = None

    @property
    def key(self) -> Key:
        """The key by which other jobs list this one in `after`."""
        return self.kind, self.turn

    @property
    def engine(self) -> str:
        """cube, vector or comm."""
        return "comm" if self.call else "cube" if self.kind in ("multiply", "mm") else "vector"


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
