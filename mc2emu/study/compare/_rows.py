"""The rows of a comparison."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

from mc2emu._version import STAMP
from mc2emu.study._text import counted

Row: TypeAlias = dict[str, Any]

MARGIN_DB = 0.1  # a smaller gain is the sample's noise
_TIME, _SQNR = "predicted_time_us", "median_row_sqnr_db"
_SIZES = "m", "k", "n", "tokens", "hidden", "experts", "top_k"


def problem_of(row: Row, without: str | None = None) -> str:
    """Describe a row's problem, leaving out the size `without`."""
    sizes = (f"{x} {row[x]}" for x in _SIZES if row.get(x) is not None and x != without)
    ranks = "" if without == "ranks" else f"{counted(row['ranks'], 'rank')} of "
    return f"{row['op']} on {ranks}{row['machine']}: {', '.join(sizes)}"


def baseline_of(row: Row) -> str:
    """Describe a row's baseline. One given as options is named "baseline", which is said once."""
    return f"baseline {row['baseline'].removeprefix('baseline: ')}"


def sent_format(row: Row) -> str:
    """Return the format in which a row's contributions travel."""
    return str(row.get("wire_format") or row["format"])


def choice_of(row: Row) -> str:
    """Name a row by its scheme, algorithm, format and tiling."""
    parts = ", ".join(filter(None, [row["algorithm"], sent_format(row), row["tiling"]]))
    return f"{row['scheme']}: {parts}" if row["scheme"] else parts


def parse_budget(value: object) -> float | None:
    """Check an error budget. Infinity asks for exact results."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"min_sqnr_db must be a number of decibels, such as 30; got {value!r}")
    return float(value)


def mark_budget(rows: Sequence[Row], decibels: float) -> None:
    """Mark which of one problem's rows are within an error budget, and the fastest of them."""
    within = [row for row in rows if not row["non_finite_rows"] and row[_SQNR] >= decibels]
    fastest = min(within, key=lambda row: (row[_TIME], -row[_SQNR]), default=None)
    for row in rows:
        row |= {
            "min_sqnr_db": decibels,
            "within_budget": any(row is other for other in within),
            "fastest_within_budget": row is fastest,
        }


def ranked(rows: Sequence[Row], baseline: Row) -> list[Row]:
    """Add speed-ups to one problem's rows, mark the Pareto fronts, and sort by time."""
    named = choice_of(baseline)
    front = _front(rows)
    on_device = _front([row for row in rows if not row["refusals"]])
    for row in rows:
        time, usual = row["predicted_time_us"], baseline["predicted_time_us"]
        row |= {
            "pareto": id(row) in front,
            "pareto_on_device": id(row) in on_device,
            "speedup": usual / time if time else 1.0,
            "baseline": named,
            "baseline_time_us": usual,
            "baseline_refusals": baseline["refusals"],
            **STAMP,
        }
    return sorted(rows, key=lambda row: row["predicted_time_us"])


def _front(rows: Sequence[Row]) -> set[int]:
    """Return the ids of the rows on the Pareto front of time and median SQNR."""
    front: list[Row] = []
    usable = (row for row in rows if not row["non_finite_rows"] and not math.isnan(row[_SQNR]))
    for row in sorted(usable, key=lambda row: (row[_TIME], -row[_SQNR])):
        if not any(_beats(other, row) for other in front):
            front.append(row)
    return set(map(id, front))


def _beats(earlier: Row, row: Row) -> bool:
    if earlier[_TIME] < row[_TIME]:
        return bool(earlier[_SQNR] + MARGIN_DB >= row[_SQNR])
    return bool(earlier[_SQNR] > row[_SQNR] + MARGIN_DB)
