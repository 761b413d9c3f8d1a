"""Find the common kernel bugs that would explain a dump, using a sample of the wrong elements.

A fault explains a run of consecutive elements if the dump there is at least 16 times closer to the
faulty result than to the golden. A fault is reported if it explains most of the wrong runs, and no
other fault explains more.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array
from mc2emu.formats._layout import ceil_div
from mc2emu.study.goldens._contributions import Contributions
from mc2emu.study.goldens._faults import Fault, Faults

_RANKS = 16
_SAMPLE = 4096
_RUN = 32
# Orders and roundings are tested on long runs. On a short run they could match randomly flipped
# bits by chance.
_LONG_RUN = 1024
# With fewer differences than this, some order of summation would match them by chance.
_FEWEST_DIFFERENCES = 16


class Cause(NamedTuple):
    """A fault that would explain these ranks' dumps, or at least `share` of what differs there."""

    kind: str
    what: str
    ranks: list[int]
    share: float


class _Match(NamedTuple):
    kind: str
    descriptions: list[str]  # of faults that give the same values
    share: float


class _WrongRuns:
    """A sample of the runs of a rank's result that have a wrong element, as (run, element)."""

    def __init__(self, dump: Array, golden: Array, wrong: Array, length: int) -> None:
        runs = np.unique(wrong // length)
        runs = runs[:: ceil_div(len(runs) * length, _SAMPLE)]
        self.own = np.minimum(runs[:, None] * length + np.arange(length), dump.size - 1)
        self.dump, self.golden = dump.take(self.own), golden.take(self.own)
        self._error = _distance(self.golden, self.dump).max(axis=1)

    def best(self, kind: str, faults: Iterable[Fault]) -> list[_Match]:
        """Return the faults of one kind that explain the most runs, if that is more than half."""
        allowed = np.where(np.isfinite(self._error), self._error / 16, 0)
        alike: dict[tuple[float, float, bytes], list[str]] = {}
        for what, result in faults:
            left = _distance(result, self.dump).max(axis=1)
            if (explained := (left <= allowed) & (self._error > 0)).mean() > 0.5:
                key = float(explained.mean()), -left[explained].sum(), result.tobytes()
                alike.setdefault(key, []).append(what)
        top = max(alike, default=(0, 0))[:2]
        return [_Match(kind, names, key[0]) for key, names in alike.items() if key[:2] == top]


@np.errstate(all="ignore")
def causes_of(
    call: Collective,
    terms: Contributions,
    goldens: Sequence[Array],
    dumps: Mapping[int, Array],
    wrong: Mapping[int, Array],
) -> list[Cause]:
    """Return the likely causes. `wrong` maps each rank that differs to its wrong flat indices."""
    matches = [
        (rank, match)
        for rank, at in list(wrong.items())[:_RANKS]
        for match in _matches(call, terms, rank, dumps[rank], goldens[rank], at)
    ]
    # Of a fault's descriptions, take the one that fits the most ranks.
    uses = Counter(what for _, match in matches for what in match.descriptions)
    shares: dict[tuple[str, str], dict[int, float]] = {}
    for rank, (kind, descriptions, share) in matches:
        shares.setdefault((kind, max(descriptions, key=uses.__getitem__)), {})[rank] = share
    return [Cause(*key, list(own), min(own.values())) for key, own in shares.items()]


def _matches(
    call: Collective, terms: Contributions, rank: int, dump: Array, golden: Array, wrong: Array
) -> list[_Match]:
    short, long = (_WrongRuns(dump, golden, wrong, length) for length in (_RUN, _LONG_RUN))
    reading, adding = (Faults(call, terms, rank, x.own, x.golden) for x in (short, long))
    first_run = long.dump[0] if len(wrong) >= _FEWEST_DIFFERENCES else None
    found = [
        *short.best("a rank missing or doubled", reading.missing_or_doubled()),
        *short.best("the wrong slice", reading.wrong_slices()),
        *short.best("shifted scales", reading.shifted_scales()),
        *short.best("swapped nibbles", reading.swapped_nibbles()),
        *short.best("saturation", reading.saturation()),
        *long.best("another rounding", adding.roundings()),
        *long.best("another order", adding.orders(first_run))[:1],
    ]
    return [match for match in found if match.share == max(other.share for other in found)]


def _distance(a: Array, b: Array) -> Array:
    """Return |a - b|, which is 0 between two NaNs and infinite between a NaN and a number."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
