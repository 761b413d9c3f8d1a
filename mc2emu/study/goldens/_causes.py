"""Finds the common kernel bugs that would explain a dump, using a sample of the wrong elements.

Faults are tried in stages, the cheap and the specific first. The fault that explains the most runs
is taken, and then the one that explains the most of the others, and so on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.study.goldens._golden import Golden
from mc2emu.study.goldens._product_faults import Operands, ProductFaults
from mc2emu.study.goldens._regions import Differences, name_spans, spans_of
from mc2emu.study.goldens._result_faults import (
    fills,
    last_resorts,
    name_by_place,
    result_faults,
    saturation,
)
from mc2emu.study.goldens._routed_faults import RoutedFaults
from mc2emu.study.goldens._sample import Fault, Runs
from mc2emu.study.goldens._sum_faults import SumFaults
from mc2emu.study.goldens._terms import SumTerms

_RANKS, _MOST_OF_A_KIND = 16, 3
_FEWEST = 4  # with fewer wrong elements, some fault would give them by chance
# Each run of a product reads 32 columns of b, so its sample has few in a row.
_RUNS_OF_A_PRODUCT, _RUNS_OF_OTHERS = 2, 64


class Cause(NamedTuple):
    """A fault that would explain these ranks' dumps, or about `share` of what differs there."""

    kind: str
    what: str
    ranks: list[int]
    share: float
    result: str


class _Match(NamedTuple):
    kind: str
    descriptions: tuple[str, ...]  # of faults that give the same values
    explained: Array


@np.errstate(all="ignore")
def causes_of(
    golden: Golden, result: str, found: Mapping[int, Differences], goldens: Mapping[int, Array]
) -> list[Cause]:
    """Return the likely causes of the differences in one of the results, on some ranks."""
    diagnosis = _Diagnosis(
        golden, result == golden.names[0], dict(list(found.items())[:_RANKS]), goldens
    )
    matches = [(rank, *each) for rank in diagnosis.samples for each in diagnosis.of(rank)]
    # Of a fault's descriptions, take the one that fits the most ranks.
    uses = Counter(what for _, _, descriptions, _ in matches for what in descriptions)
    shares: dict[tuple[str, str], dict[int, float]] = {}
    for rank, kind, descriptions, share in matches:
        shares.setdefault((kind, max(descriptions, key=uses.__getitem__)), {})[rank] = share
    return [Cause(*key, list(own), min(own.values()), result) for key, own in shares.items()]


class _Diagnosis:
    def __init__(
        self,
        golden: Golden,
        is_first: bool,
        found: Mapping[int, Differences],
        goldens: Mapping[int, Array],
    ) -> None:
        self._golden, self._goldens, operands = golden, goldens, golden.call.operands
        self._terms = SumTerms.of(golden) if is_first else None
        multiplies = is_first and "a" in operands and not (golden.fused and golden.fused.debug_mode)
        self._operands = (
            Operands(golden) if multiplies and golden.arguments[0]["a"].shape[-1] else None
        )
        in_a_row = _RUNS_OF_A_PRODUCT if multiplies else _RUNS_OF_OTHERS
        self.samples = {rank: Runs.short(rank, own, in_a_row) for rank, own in found.items()}
        is_routed = is_first and operands[0] == "x" and len(operands) > 1
        self._routed = RoutedFaults(golden, self.samples) if is_routed else None

    def of(self, rank: int) -> Iterator[tuple[str, tuple[str, ...], float]]:
        """Yield the kind of each fault in a rank's dump, its descriptions, and its share."""
        runs = self.samples[rank]
        matches = _cover(runs, self._stages(runs))
        if self._terms and _share(matches) < 1 and runs.found.count >= _FEWEST:
            long = Runs.long(rank, runs.found)
            faults = SumFaults(self._golden.call.turn, self._terms, long).in_adding()
            if _share(others := _cover(long, [faults])) > _share(matches):
                runs, matches = long, others
        dense = runs.telling.mean() > 0.5 and runs.found.has_large
        if not matches and dense and (name := name_by_place(runs, runs.found.rows)):
            matches = [_Match(name[0], name[1:], np.ones(len(runs.own), bool))]
        for kind, descriptions, explained in _merged(matches):
            place = _in_turns(runs, explained)
            yield kind, tuple(what + place for what in descriptions), float(explained.mean())

    def _stages(self, runs: Runs) -> Iterator[Iterable[Fault]]:
        turn, terms = self._golden.call.turn, self._terms
        # Many a misread gives NaN everywhere, as a buffer does that was filled with it.
        everywhere, nans = runs.found.is_everywhere, list(fills(runs, nan=True))
        yield chain(saturation(runs), [] if everywhere else nans)
        if runs.found.count < _FEWEST:
            return
        stages = [chain(result_faults(runs, self._goldens), fills(runs, nan=False))]
        if terms and self._golden.sums_its_input:
            # A misread slice moves all rows, and a bug in writing usually some.
            reading = SumFaults(turn, terms, runs).in_reading(whole_payloads=True)
            stages.insert(not everywhere, chain(reading, nans))
        yield from stages
        if self._operands:
            products = ProductFaults(self._operands, runs)
            yield products.in_timing()
            yield chain(products.in_reading(), nans)
            if terms:
                yield SumFaults(turn, terms, runs).in_reading(whole_payloads=False)
        if self._routed:
            yield from self._routed.stages(runs)
        yield chain(nans, last_resorts(runs))


def _cover(runs: Runs, stages: Iterable[Iterable[Fault]]) -> list[_Match]:
    """Choose faults until every run is explained, or none explains more."""
    matches, pending = list[_Match](), np.ones(len(runs.own), bool)
    for stage in stages:
        tried = [(fault, *runs.explained_by(fault.values, fault.noise)) for fault in stage]
        while tried := [x for x in tried if _convinces(runs, x[0], x[1] & pending, pending)]:
            scores = [(-(own & pending).sum(), left[own & pending].sum()) for _, own, left in tried]
            best, explained, _ = tried[scores.index(min(scores))]
            explained = explained & pending
            alike: dict[str, list[str]] = {}
            for fault, _, _ in tried:
                if not runs.distance(fault.values, best.values)[explained].any():
                    kind, what = fault.describe(explained) if fault.describe else fault[:2]
                    alike.setdefault(kind, []).append(what)
            matches += (_Match(kind, tuple(each), explained) for kind, each in alike.items())
            pending &= ~explained
        if not pending.any():
            break
    return matches


def _merged(matches: Iterable[_Match]) -> Iterator[_Match]:
    """Join the matches that read alike, and those of a kind that has many."""
    by_kind: dict[str, dict[tuple[str, ...], Array]] = {}
    for kind, descriptions, explained in matches:
        own = by_kind.setdefault(kind, {})
        own[descriptions] = explained | own.get(descriptions, False)
    for kind, own in by_kind.items():
        if len(own) > _MOST_OF_A_KIND:
            example = f"in many places; in one, {next(iter(own))[0]}"
            own = {(example,): np.logical_or.reduce(list(own.values()))}
        yield from (_Match(kind, *each) for each in own.items())


def _convinces(runs: Runs, fault: Fault, explained: Array, pending: Array) -> bool:
    """A fault must explain most runs of the cells that it touches, and more than a stray run."""
    if not explained.any():
        return False
    count, touched = explained.sum(), np.isin(runs.cells, runs.cells[explained])
    if fault.is_exact and (explained & runs.telling).any():
        return bool(count > 1 or len(explained) <= 16)
    return bool(2 * count > touched.sum() and (2 * count > pending.sum() or count >= 4))


def _share(matches: Iterable[_Match]) -> float:
    return float(np.mean(np.any([match.explained for match in matches], axis=0)))


def _in_turns(runs: Runs, explained: Array) -> str:
    """Say in which turns a fault shows, unless in all."""
    origins, rows = runs.found.origins, runs.rows[explained]
    if origins.turns is None or not runs.has_every_cell:
        return ""
    if len(turns := np.unique(origins.turns[rows])) == len(np.unique(origins.turns)):
        return ""
    return f", in {name_spans('turn', spans_of(turns))}" + " (the tail)" * origins.is_tail(rows)
