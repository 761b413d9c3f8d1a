"""The outcome of comparing dumps with their goldens, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mc2emu.formats._dtypes import Array
from mc2emu.runtime._errors import name_ranks
from mc2emu.study._text import as_share, counted
from mc2emu.study.goldens._causes import Cause
from mc2emu.study.goldens._regions import Origins, Region

_MOST_LINES = 8  # of regions, and of causes
_ARRIVAL = {
    "exact": "any such order passes",
    "bounded": "on so many ranks, any value within the rounding error of such an order passes",
    "unnamed": "such an order passes only if you name the machine, as atlas-a2",
    "stopped": "so many elements fit no such order that the search for one stopped early",
}


class FirstMismatch(NamedTuple):
    """The first element that differs. `row` is its row in the rank's result, viewed as 2-D."""

    rank: int
    row: int
    column: int
    group: int | None
    input_row: int | None
    got: float
    expected: float
    got_bits: str
    expected_bits: str
    terms: list[float]


class Picture(NamedTuple):
    """The share of wrong elements in each cell of a grid over one rank's array."""

    result: str
    rank: int
    shape: tuple[int, ...]
    shares: Array
    origins: Origins


@dataclass(kw_only=True)
class DumpComparison:
    """Its fields, but for the pictures, are the keys of `expect` in `mc2emu run --json`."""

    results: list[str]
    unchecked: list[str]  # the operator's other results
    elements: int = 0
    mismatches: int = 0
    ranks: list[int] = field(default_factory=list)
    max_ulps: int = 0
    nan_mismatches: int = 0
    beyond_tolerance: int | None = None  # the vendor's, which is for the sum of a collective
    beyond_rounding: int = 0  # the differences that are too large for roundings
    regions: list[Region] = field(default_factory=list)
    small_elsewhere: int = 0  # the differences outside the regions
    first: FirstMismatch | None = None
    causes: list[Cause] = field(default_factory=list)
    arrival: str | None = None  # if the device adds in order of arrival, a key of _ARRIVAL
    reordered: int = 0  # the elements that pass only in another order
    unwritten: int = 0  # the elements that the device does not write, which may hold anything
    pictures: list[Picture] = field(default_factory=list)

    def fields(self) -> dict[str, Any]:
        """Return the JSON object."""
        records = {
            name: [x._asdict() for x in getattr(self, name)] for name in ("regions", "causes")
        }
        fields = {name: value for name, value in vars(self).items() if name != "pictures"}
        return fields | records | {"first": self.first and self.first._asdict()}

    def lines(self) -> dict[str, str]:
        """Return the lines of the report, keyed by their labels."""
        lines = {"dump": self._summary(), **dict(self._where())}
        if self.arrival:
            others = f"; {self.reordered:,} elements are in another legal order than the golden"
            how = _ARRIVAL[self.arrival] + others * bool(self.reordered)
            lines["order"] = f"the device adds in order of arrival, and {how}"
        skipped = [f"{self.unwritten:,} elements that has_comm_out 0 leaves unwritten"] * bool(
            self.unwritten
        )
        if skipped := self.unchecked + skipped:
            lines["not compared"] = ", ".join(skipped)
        return lines | dict(self._why(self.first)) if self.first else lines

    def _summary(self) -> str:
        if not self.mismatches:
            verdict = "matches, in a legal order," if self.reordered else "bit-equal"
            return f"{verdict} in all {self.elements - self.unwritten:,} elements"
        sizes = [f"by up to {self.max_ulps:,} ulp"] * (self.mismatches > self.nan_mismatches)
        sizes += [f"{self.nan_mismatches:,} NaN on one side"] * bool(self.nan_mismatches)
        return (
            f"MISMATCH in {self.mismatches:,} of {self.elements:,} elements, on "
            f"{name_ranks(self.ranks)}: {', '.join(sizes)}"
        )

    def _where(self) -> Iterator[tuple[str, str]]:
        for number, region in enumerate(self.regions[:_MOST_LINES], 1):
            part = f"; {as_share(region.share)} of those differ" * (region.share < 0.9)
            place = f"{self._in(region.result)}{name_ranks(region.ranks)}, {region}"
            yield "where" + f" {number}" * (len(self.regions) > 1), place + part
        others = [f"{len(self.regions) - _MOST_LINES} more regions, listed by --json"] * (
            len(self.regions) > _MOST_LINES
        )
        others += [
            f"{counted(self.small_elsewhere, 'element')}, off by no more than roundings"
        ] * bool(self.small_elsewhere)
        if others:
            yield "elsewhere", "; ".join(others)

    def _why(self, first: FirstMismatch) -> Iterator[tuple[str, str]]:
        group = "" if first.group is None else f", group {first.group}"
        values = (
            f"{first.got:.9g} ({first.got_bits}), not {first.expected:.9g} ({first.expected_bits})"
        )
        yield (
            "first",
            f"rank {first.rank}, row {first.row}{group}, column {first.column}: got {values}",
        )
        if first.terms:
            terms = ", ".join(f"{term:.9g}" for term in first.terms)
            yield "terms", f"of ranks 0, 1, ... in input row {first.input_row}: {terms}"
        if (beyond := self.beyond_tolerance) is not None:
            yield (
                "tolerance",
                "the vendor's check " + (f"FAILS in {beyond:,} elements" if beyond else "passes"),
            )
        for number, (kind, what, ranks, share, result) in enumerate(self.causes[:_MOST_LINES], 1):
            part = f"{min(share, 0.99):.0%} of " if share < 1 else ""
            yield (
                f"cause {number}",
                f"{self._in(result)}{kind}: {what}; it explains {part}{name_ranks(ranks)}",
            )
        if not self.causes:
            yield "cause", "none of the usual faults explains it"

    def _in(self, result: str) -> str:
        return f"in {result}, " * (len(self.results) > 1)
