"""Simulates the bugs that show in any operator's result: its values, in the wrong place or form."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from mc2emu.formats._dtypes import PLAIN_DTYPES, Array
from mc2emu.npu._fixpipe import largest
from mc2emu.runtime._errors import name_ranks
from mc2emu.study.goldens._contributions import (
    NO_SCALES,
    NZ,
    OTHER_HALF,
    TYPES,
    Misreadable,
    other_types,
    reorderings,
)
from mc2emu.study.goldens._regions import as_floats, spans_of
from mc2emu.study.goldens._sample import TELLING, Fault, Runs

UNCLEARED, LATE = "an accumulator not cleared", "a rank's rows arrive late"
STALE, TAIL = "a stale turn", "a wrong or missing tail"
TWICE = "it holds twice the result, as after a second launch"
_MOST_SHIFTS, _MOST_MISSES, _CANDIDATES, _NEARBY, _OTHER_RANKS = 32, 4, 1024, 1 << 16, 64

_Name = tuple[str, str]  # a kind of fault, and a description


def result_faults(runs: Runs, goldens: Mapping[int, Array]) -> Iterator[Fault]:
    """Yield the faults that need no operand. `goldens` has every rank's matrix."""
    yield from _other_types(runs)
    yield from _reordered(runs)
    found, own = runs.found, {runs.rank: runs.found.golden}
    others = [x for x in goldens.items() if x[0] != runs.rank and x[1].shape[1:] == (runs.width,)]
    for rank, by, values in _shifts(
        runs, own | dict(others[:_OTHER_RANKS]), np.zeros_like(runs.dump)
    ):
        yield Fault("", "", values, partial(_name_move, runs, rank, by), is_exact=True)
    if runs.dtype in PLAIN_DTYPES:
        yield Fault(UNCLEARED, TWICE, 2 * runs.golden)
        # What an accumulator still holds is an earlier result, which may be wrong itself.
        for earlier in found.golden, found.dump:
            for _, by, values in _shifts(runs, {runs.rank: earlier}, runs.golden):
                yield Fault("", "", values, partial(_name_leftover, runs, by), is_exact=True)


def fills(runs: Runs, nan: bool) -> Iterator[Fault]:
    """Yield the fault that leaves the commonest wrong value everywhere: a NaN, or else a number."""
    wrong = runs.dump[runs.marked & (np.isnan(runs.dump) == nan)]
    numbers, counts = np.unique(wrong, return_counts=True)
    if counts.max(initial=0) >= TELLING // 2:
        same = np.isnan(runs.dump) if nan else runs.dump == numbers[counts.argmax()]
        values = np.where(same.all(axis=1, where=runs.mask, keepdims=True), runs.dump, runs.golden)
        yield Fault("", "", values, partial(_name_fill, runs, numbers[counts.argmax()]), True)


def last_resorts(runs: Runs) -> Iterator[Fault]:
    """Yield the faults that fit a number to the dump. Other bugs can look the same."""
    dump, golden = (np.where(runs.mask, x, 0).astype(np.float64) for x in (runs.dump, runs.golden))
    factors = (dump * golden).sum(axis=1) / (golden * golden).sum(axis=1)
    factors[~runs.telling | (factors == 0) | ~np.isfinite(factors)] = 1
    yield Fault("", "", golden * factors[:, None], partial(_name_factors, factors))
    if np.isfinite(start := np.median((dump - golden)[runs.mask])) and runs.telling.any():
        yield Fault(UNCLEARED, "every sum starts from the same number, not from 0", golden + start)


def name_by_place(runs: Runs, rows: Array) -> _Name | None:
    """Name a fault whose values are not understood, if it has a telling place."""
    origins = runs.found.origins
    if late := _late_ranks(runs, rows):
        return LATE, f"only the rows from {late} are wrong"
    return (TAIL, "only the tail is wrong") if origins.is_tail(rows) or _is_last(runs) else None


def describe_offset(count: int, unit: str) -> str:
    """Write an offset as "2 rows later"."""
    return f"{abs(count):,} {unit}{'s' * (abs(count) > 1)} {'later' if count > 0 else 'earlier'}"


def describe_shift(offset: int, width: int) -> str:
    """Write a flat offset in rows, or else in elements."""
    return describe_offset(*((offset, "element") if offset % width else (offset // width, "row")))


def saturation(runs: Runs) -> Iterator[Fault]:
    """Yield the casts that give numbers for infinities."""
    if runs.dtype in PLAIN_DTYPES and not np.isfinite(runs.golden).all():
        what = f"the cast to {runs.dtype} stops at {(most := largest(runs.dtype)):g}"
        for more, nan in ("", np.nan), (", and makes NaN 0", 0):
            values = np.nan_to_num(runs.golden, nan=nan, posinf=most, neginf=-most)
            yield Fault("saturation", what + more, values)


def _other_types(runs: Runs) -> Iterator[Fault]:
    own, dump = runs.dtype.name, Misreadable(runs.found.dump)
    for kind in other_types(own):
        held = runs.golden.astype(kind) if runs.dtype in OTHER_HALF else runs.golden  # may overflow
        gap = runs.distance(dump.elements(runs.own, kind), held)
        near = gap <= runs.largest(runs.golden) * (1 / 64 if runs.dtype.itemsize > 1 else 1 / 7)
        values = np.where((near & runs.telling)[:, None], runs.dump, runs.golden)
        yield Fault(TYPES, f"the result is written as {kind}, but is read as {own}", values)
    if (other := OTHER_HALF.get(runs.dtype)) is not None:
        values = runs.found.golden.take(runs.own).view(other).astype(np.float32).astype(runs.dtype)
        yield Fault(TYPES, f"the result is {own}, but was read as {other} on its way", values)


def _reordered(runs: Runs) -> Iterator[Fault]:
    """A kernel writes the whole result, a rank's block, a turn or some other rows as one matrix."""
    found, height = runs.found, len(runs.found.golden)
    cuts = {
        "the result": np.array([0, height]),
        "each rank's block": found.origins._replace(turns=None).starts(height),
        "each turn": found.origins.starts(height),
        "the block": np.unique(
            [0, height, *(x for a, z in spans_of(found.rows) for x in (a, z + 1))]
        ),
    }
    row, column = np.divmod(runs.own, runs.width)
    for unit, starts in cuts.items():
        index = np.searchsorted(starts, row, "right")
        first, heights = starts[index - 1], starts[index] - starts[index - 1]
        for what, order in reorderings(8 * runs.dtype.itemsize, heights):
            at = order(row - first, column, heights, runs.width)
            values = as_floats(found.golden.take(first * runs.width + at, mode="clip"))
            # Padding may hold anything, so it is no evidence.
            telling = (runs.marked & (at >= 0)).sum(axis=1, keepdims=True) >= TELLING
            values = np.where(telling, np.where(at < 0, runs.dump, values), runs.golden)
            yield Fault(NZ, f"{unit} {what}", values)


def _shifts(
    runs: Runs, matrices: Mapping[int, Array], base: Array
) -> Iterator[tuple[int, int, Array]]:
    """Search for what the dump has beyond `base`. Yield a rank, an offset and the values."""
    pending, misses = runs.telling & np.isfinite(runs.error), 0
    for _ in range(_MOST_SHIFTS):
        if misses == _MOST_MISSES or not (left := np.flatnonzero(pending)).size:
            return
        run = left[len(left) * (1, 0, 2, 3)[misses] // 4]
        pending[run], misses = False, misses + 1
        own, sought = runs.own[run, runs.mask[run]], (runs.dump - base)[run, runs.mask[run]]
        for rank, matrix in matrices.items() if np.ptp(sought) > 0 else ():
            by = _nearest(matrix, own, sought)
            at = runs.own + by
            values = base + as_floats(matrix.take(at, mode="clip"))
            values = np.where((at >= 0) & (at < matrix.size), values, runs.golden)
            if (explained := runs.explained_by(values)[0])[run] and (by or rank != runs.rank):
                yield rank, by, values
                pending, misses = pending & ~explained, 0
                break


def _nearest(matrix: Array, own: Array, sought: Array) -> int:
    """Return the offset of the closest values: in the same columns of any row, or nearby."""
    key, width = np.abs(sought).argmax(), matrix.shape[1]
    reach = min(max(2 * width, 4096), _NEARBY)
    in_column = np.arange(own[key] % width, matrix.size, width)
    nearby = np.arange(max(own[key] - reach, 0), min(own[key] + reach, matrix.size))
    at = np.concatenate([in_column, nearby])
    gap = np.nan_to_num(np.abs(as_floats(matrix.take(at)) - sought[key]), nan=np.inf)
    offsets = at[np.argpartition(gap, min(_CANDIDATES, len(at)) - 1)[:_CANDIDATES]] - own[key]
    gaps = np.abs(as_floats(matrix.take(own + offsets[:, None], mode="clip")) - sought).max(axis=1)
    return int(offsets[np.lexsort((np.abs(offsets), gaps))[0]])


def _name_move(runs: Runs, rank: int, by: int, explained: Array) -> _Name:
    found, rows, origins = runs.found, runs.rows[explained], runs.found.origins
    where = f"the values that belong {describe_shift(by, runs.width)}"
    if rank != runs.rank:
        return "a wrong offset", f"it holds rank {rank}'s result" + f": {where}" * bool(by)
    back = as_floats(found.dump.take(runs.own + by, mode="clip"))
    swapped = (runs.distance(back, runs.golden) <= runs.error / 16)[explained].mean() > 0.5
    if not by % runs.width:
        others = np.clip(rows + by // runs.width, 0, len(found.dump) - 1)
        for noun, of_row in ("turn", origins.turns), ("rank", origins.sources):
            if swapped and of_row is not None and (of_row[rows] != of_row[others]).all():
                pairs = np.unique(np.sort([of_row[rows], of_row[others]], axis=0), axis=1)
                named = ", ".join(f"{a} and {b}" for a, b in pairs.T[:4])
                return f"{noun}s swapped", f"the rows of {noun}s {named} have changed places"
        if np.array_equal(origins.previous(rows), others):
            if late := _late_ranks(runs, rows):
                return LATE, f"the rows from {late} are stale, from the previous turn"
            return STALE, "it holds the previous turn's rows"
    if swapped:
        apart = describe_shift(abs(by), runs.width).replace("later", "apart")
        return "blocks swapped", f"values that are {apart} have changed places"
    if origins.is_tail(rows):
        return TAIL, f"it holds {where}"
    return "a wrong offset" + " or stale rows" * (by < 0 == by % runs.width), f"it holds {where}"


def _name_leftover(runs: Runs, by: int, explained: Array) -> _Name:
    rows = runs.rows[explained]
    if np.array_equal(runs.found.origins.previous(rows) * runs.width, rows * runs.width + by):
        return UNCLEARED, "each sum starts from the previous turn's"
    return UNCLEARED, f"each sum starts from the one {describe_shift(by, runs.width)}"


def _name_fill(runs: Runs, fill: float, explained: Array) -> _Name:
    rows, what = runs.rows[explained], f"not written: every element is {fill:g}"
    if late := _late_ranks(runs, rows):
        return LATE, f"the rows from {late} are missing or {what}"
    is_tail = runs.found.origins.is_tail(rows) or _is_last(runs)
    return (TAIL, f"the tail is {what}") if is_tail else ("missing values", f"they are {what}")


def _name_factors(factors: Array, explained: Array) -> _Name:
    low, high = factors[explained].min(), factors[explained].max()
    if high - low < abs(high) / 32:
        return "a scale left out or wrong", f"each value is {(low + high) / 2:.2g} times its golden"
    return NO_SCALES, "each row or group is off by a factor of its own"


def _late_ranks(runs: Runs, rows: Array) -> str | None:
    """Name the ranks that some rows come from, unless that is all the others."""
    if (sources := runs.found.origins.sources) is None:
        return None
    own, every = set(sources[rows].tolist()), set(np.unique(sources).tolist())
    is_one = len(own) == 1 < len(every) and not runs.found.origins.is_tail(rows)
    return name_ranks(own) if is_one or every - own - {runs.rank} else None


def _is_last(runs: Runs) -> bool:
    """Tell whether all that is wrong is in the last rows or the last columns, to the very end."""
    found = runs.found
    first_column = found.marked[found.rows[0] : found.rows[-1] + 1].any(axis=0).argmax()
    in_last_rows = len(found.rows) == len(found.wrong) - found.rows[0] <= len(found.wrong) / 2
    ends = bool(found.wrong[found.rows[-1], -TELLING:].any())
    return ends and bool(in_last_rows or 2 * first_column >= runs.width)
