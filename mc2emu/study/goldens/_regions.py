"""Where an array of a dump differs from its golden: ranges of turns, rows and columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, DType, contiguous
from mc2emu.formats._layout import ceil_div

Spans: TypeAlias = tuple[tuple[int, int], ...]  # the first and the last of each run of numbers

_TILE = 1 << 17  # NumPy takes this many elements at a time, so that they stay in the cache
_MOST_SPANS, _SHOWN_SPANS, _MOST_REGIONS, _PIXELS = 64, 8, 4, 256
# The vendor's device test of its quantized sums fails if even one element's error is above this.
_THRESHOLD = 0.001


class Region(NamedTuple):
    """Rows and columns that hold differences, the same on some ranks."""

    result: str
    ranks: list[int]
    turns: Spans
    is_tail: bool  # whether those are tail turns only
    sources: Spans  # the ranks that the rows come from, unless that is all of them
    rows: Spans
    columns: Spans
    share: float  # of its elements that differ, on the rank with the least

    def __str__(self) -> str:
        parts = [
            name_spans("turn", self.turns) + " (the tail)" * self.is_tail,
            name_spans("row", self.rows)
            + (f" (from {name_spans('rank', self.sources)})" if self.sources else ""),
            name_spans("column", self.columns),
        ]
        return ", ".join(filter(None, parts))


class Origins(NamedTuple):
    """The turn of each row, and the rank that it comes from, where rows have those."""

    turns: Array | None = None
    sources: Array | None = None
    first_tail: int | None = None

    def is_tail(self, rows: Array) -> bool:
        """Tell whether all of some rows are in tail turns."""
        turns, first = self.turns, self.first_tail
        return turns is not None and first is not None and bool(turns[rows].min() >= first)

    def starts(self, height: int) -> Array:
        """Return the rows at which the turn or the source changes, with 0 and `height`."""
        changes = [np.flatnonzero(np.diff(x)) + 1 for x in self[:2] if x is not None]
        return np.unique(np.concatenate([[0, height], *changes]))

    def previous(self, rows: Array) -> Array:
        """Return the row that had each row's place in the turn before, or -1."""
        found = np.full(len(rows), -1)
        if (turns := self.turns) is None:
            return found
        starts = self.starts(len(turns))
        own = np.searchsorted(starts, rows, "right") - 1
        # The second ring of a double ring takes its turns from the back.
        for other in np.minimum(own + 1, len(starts) - 2), np.maximum(own - 1, 0):
            row = starts[other] + rows - starts[own]
            fits = (turns[starts[other]] == turns[rows] - 1) & (row < starts[other + 1])
            if self.sources is not None:
                fits &= self.sources[starts[other]] == self.sources[rows]
            found = np.where(fits, row, found)
        return found


class Differences:
    """One rank's array that differs from its golden. Both are matrices."""

    def __init__(
        self, dump: Array, golden: Array, wrong: Array, origins: Origins, is_sum: bool
    ) -> None:
        self.dump, self.golden, self.wrong, self.origins = dump, golden, wrong, origins
        self.count = int(np.count_nonzero(wrong))
        self.max_ulps = self.nans = self.beyond_tolerance = 0
        # The differences that rounding cannot explain, or all of them if there is no other.
        self.marked = np.zeros(wrong.shape, bool)
        for tile in tiles(wrong):
            self._survey(tile, is_sum)
        self.has_large = bool(self.marked.any())
        self.marked = self.marked if self.has_large else wrong
        self.rows = np.flatnonzero(self.marked.any(axis=1))
        self.is_everywhere = len(self.rows) == len(wrong) and 2 * self.count > wrong.size

    def regions(self, result: str, rank: int) -> list[Region]:
        """Group the runs of wrong rows that have the same wrong columns."""
        by_columns: dict[Spans, list[Array]] = {}
        # A turn may be wrong in other columns than the next.
        edges = self.origins.starts(len(self.wrong))
        edges = np.union1d(
            edges[: len(edges) * (len(edges) <= _PIXELS)], [a for a, _ in spans_of(self.rows)]
        )
        for rows in filter(len, np.split(self.rows, self.rows.searchsorted(edges))):
            band = slice(rows[0], rows[-1] + 1)
            wrong = self.marked[band].any(axis=0)
            # Among large differences, some elements are nearly right by chance.
            if 4 * np.count_nonzero(self.marked[band]) >= 3 * np.count_nonzero(self.wrong[band]):
                wrong |= self.wrong[band].all(axis=0)
            by_columns.setdefault(_columns(wrong), []).append(rows)
        if len(by_columns) > _MOST_REGIONS:
            by_columns = {_columns(self.marked.any(axis=0)): [self.rows]}
        return [
            self._region(result, rank, np.concatenate(rows), x) for x, rows in by_columns.items()
        ]

    def outside(self, regions: Iterable[Region]) -> int:
        """Count the small differences that are in none of its regions."""
        inside = sum(self._count(x.rows, x.columns) for x in regions)
        return max(self.count - inside, 0) * self.has_large

    @cached_property
    def picture(self) -> Array:
        """The share of wrong elements in each cell of a grid."""
        counts, sizes = self.wrong.view(np.uint8), []
        for axis in 1, 0:
            length = self.wrong.shape[axis]
            edges = np.unique(np.linspace(0, length, _PIXELS + 1).astype(np.intp))
            counts = np.add.reduceat(counts, edges[:-1], axis, np.uint32)
            sizes.append(np.diff(edges))
        return np.asarray(counts / np.outer(*sizes[::-1]), FLOAT32)

    def _region(self, result: str, rank: int, inside: Array, columns: Spans) -> Region:
        rows = spans_of(inside)
        turns, sources = (
            () if x is None else spans_of(np.unique(x[inside])) for x in self.origins[:2]
        )
        if self.origins.sources is not None and sources == spans_of(
            np.unique(self.origins.sources)
        ):
            sources = ()
        share = self._count(rows, columns) / (_length(rows) * _length(columns))
        return Region(
            result, [rank], turns, self.origins.is_tail(inside), sources, rows, columns, share
        )

    def _count(self, rows: Spans, columns: Spans) -> int:
        blocks = (self.wrong[a : z + 1, b : y + 1] for a, z in rows for b, y in columns)
        return int(sum(map(np.count_nonzero, blocks)))

    @np.errstate(all="ignore")
    def _survey(self, tile: tuple[slice, slice], is_sum: bool) -> None:
        wrong, dump, golden = self.wrong[tile], self.dump[tile], self.golden[tile]
        got, wanted = as_floats(dump), as_floats(golden)
        gap = np.abs(got - wanted)
        nan = wrong & (np.isnan(got) | np.isnan(wanted))
        self.nans += int(np.count_nonzero(nan))
        ulps = np.abs(_ordinals(dump) - _ordinals(golden)) * (wrong & ~nan)
        self.max_ulps = max(self.max_ulps, int(ulps.max()))
        self.marked[tile] = wrong & ~is_near(gap, wanted, golden.dtype)
        if is_sum:
            size = np.maximum(np.maximum(np.abs(got), np.abs(wanted)), 2.0**-14 / _THRESHOLD)
            passes = (gap < _THRESHOLD) | (gap / (size + 1e-9) <= _THRESHOLD)
            self.beyond_tolerance += int(np.count_nonzero(wrong & ~passes))


def tiles(wrong: Array) -> Iterator[tuple[slice, slice]]:
    """Yield the blocks of a matrix that have a mark."""
    height, width = wrong.shape
    step = ceil_div(_TILE, max(width, 1))
    for row in range(0, height, step):
        for column in range(0, width, _TILE):
            if wrong[tile := (slice(row, row + step), slice(column, column + _TILE))].any():
                yield tile


def is_near(gap: Array, wanted: Array, dtype: DType) -> Array:
    """Mark the gaps that a sum's roundings could make: 8 ulp of the value, or of its row's mean."""
    if dtype not in PLAIN_DTYPES:
        return np.zeros(gap.shape, bool)
    size = np.abs(wanted)
    size[~np.isfinite(size)] = 0
    size = np.maximum(size, size.mean(axis=1, keepdims=True))
    return np.asarray(gap <= size * (8 * max(ulp_of_one(dtype), 2.0**-16)))


def ulp_of_one(dtype: DType) -> float:
    """Return the gap between 1 and the next number of a float dtype."""
    return float(np.spacing(dtype.type(1)))


def as_floats(x: Array) -> Array:
    """Return an array's values as float32."""
    return convert(contiguous(x), FLOAT32) if x.dtype in PLAIN_DTYPES else x.astype(FLOAT32)


def spans_of(numbers: Array, most: int = _MOST_SPANS) -> Spans:
    """Find the runs in sorted numbers. If there are too many, close the smallest gaps."""
    gaps = np.diff(numbers)
    breaks = np.flatnonzero(gaps > 1)
    if len(breaks) >= most:
        breaks = breaks[gaps[breaks] > np.partition(gaps[breaks], -most)[-most]]
    firsts, lasts = numbers[np.r_[0, breaks + 1]], numbers[np.r_[breaks, -1]]
    return tuple(zip(firsts.tolist(), lasts.tolist(), strict=True))


def name_spans(noun: str, spans: Spans) -> str:
    """Write spans as "row 3" or "rows 0-127, 256-383"."""
    texts = [f"{first}-{last}" if last > first else str(first) for first, last in spans]
    if len(texts) > _SHOWN_SPANS:
        texts[_SHOWN_SPANS - 2 : -1] = ["..."]
    return f"{noun}{'s' * (_length(spans) > 1)} {', '.join(texts)}" if spans else ""


def _columns(wrong: Array | np.bool_) -> Spans:
    """A gap of a few columns between long runs is where the dump is right by chance."""
    spans: list[tuple[int, int]] = []
    for first, last in spans_of(np.flatnonzero(wrong), 2 * _SHOWN_SPANS):
        if spans and first - spans[-1][1] <= min(4, (last - spans[-1][0]) // 4):
            first = spans.pop()[0]
        spans.append((first, last))
    return tuple(spans)


def _length(spans: Spans) -> int:
    return sum(last - first + 1 for first, last in spans)


def _ordinals(x: Array) -> Array:
    """Map values to numbers so that adjacent values differ by 1."""
    wide = np.int32 if x.itemsize < 4 else np.int64
    if x.dtype.kind in "iub":
        return x.astype(wide)
    bits: Array = x.view(f"i{x.itemsize}").astype(wide)
    sign = bits >> 8 * bits.itemsize - 1
    return np.asarray((bits & 2 ** (8 * x.itemsize - 1) - 1 ^ sign) - sign)
