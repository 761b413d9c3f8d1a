"""The rows of a comparison."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from mc2emu.timing._prediction import Prediction

Row: TypeAlias = dict[str, Any]

_SIZES = "m", "k", "n", "tokens", "hidden", "experts", "top_k"


def problem_of(row: Row) -> str:
    """Name the problem that a row is one answer to."""
    sizes = ", ".join(f"{name} {row[name]}" for name in _SIZES if row.get(name) is not None)
    return f"{row['op']} on {row['ranks']} ranks of {row['machine']}: {sizes}"


def verdict_fields(prediction: Prediction) -> Row:
    """Return what a row says of a prediction's standing. `ranked` sets "pareto"."""
    return {
        "pareto": False,
        "refusals": list(prediction.refusals),
        "uncalibrated": list(prediction.uncalibrated),
        "typical_error": prediction.typical_error,
    }


def ranked(rows: Sequence[Row]) -> list[Row]:
    """Sort one problem's rows by time, and mark the Pareto front of those the machine takes."""
    scores = [
        (row, -row["predicted_time_us"], row["median_row_sqnr_db"])
        for row in rows
        if not row["refusals"] and not math.isnan(row["median_row_sqnr_db"])
    ]
    for row, *own in scores:
        row["pareto"] = not any(
            other != own and other[0] >= own[0] and other[1] >= own[1] for _, *other in scores
        )
    return sorted(rows, key=lambda row: row["predicted_time_us"])
