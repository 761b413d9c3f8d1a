"""Formats the report of `mc2emu exec`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import as_paragraphs, as_table

_HEADINGS = "call", ">ranks", "format", "algorithm", ">count", ">bytes", ">wire MB", ">predicted us"


def as_text(report: Mapping[str, Any], whole: bool = False) -> str:
    """Return a table with a row for each kind of call, and one for the whole job."""
    notes = Footnotes()
    rows = [
        [x["op"], str(x["ranks"]), x["format"], x["algorithm"], *_figures(x), notes.marks(x)]
        for x in report["calls"]
    ]
    rows.append(["whole job", str(report["ranks"]), "", "", *_figures(report), ""])
    lines = [
        f"Times are predicted for {report['machine']}, and cover the listed calls only.",
        "The dB are measured: the SQNR of the sums that the format changed.",
        *report["notes"],
        *notes.lines(),
    ]
    table = as_table([*_HEADINGS, ">dB", "notes"], rows, "algorithm", ">bytes", whole=whole)
    return table + as_paragraphs(*lines)


def _figures(row: Mapping[str, Any]) -> list[str]:
    sizes = dict.fromkeys(f"{row[key]:,}" for key in ("min_bytes", "max_bytes"))
    decibels = "-" if row["sqnr_db"] is None else f"{row['sqnr_db']:.1f}"
    return [
        f"{row['count']:,}",
        " to ".join(sizes),
        f"{row['wire_bytes'] / 1e6:,.2f}",
        f"{row['predicted_us']:,.1f}",
        "exact" if decibels == "inf" else decibels,
    ]
