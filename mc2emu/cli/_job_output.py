"""Formats the report of `mc2emu exec`."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import as_paragraphs, as_table
from mc2emu.study._text import counted

_HEADINGS = "call", "group", "format", "algorithm", ">count", ">bytes", ">wire MB", ">predicted us"


def as_text(report: Mapping[str, Any], whole: bool = False) -> str:
    """Return a table with a row for each kind of call, and one for the whole job."""
    notes = Footnotes()
    rows = [
        [x["op"], _group(x), x["format"], x["algorithm"], *_figures(x), notes.marks(x)]
        for x in report["calls"]
    ]
    rows.append(["whole job", counted(report["ranks"], "rank"), "", "", *_figures(report), ""])
    lines = [
        f"Times are predicted for {report['machine']}, and cover the listed calls only.",
        "The dB are measured: the SQNR of the results that the format changed.",
        *report["notes"],
        *notes.lines(),
    ]
    table = as_table([*_HEADINGS, ">dB", "notes"], rows, "algorithm", ">bytes", whole=whole)
    return table + as_paragraphs(*lines)


def _group(row: Mapping[str, Any]) -> str:
    """Name a group by its ranks, with a stride as 0,8..56, and by any description."""
    ranks = row["group_ranks"]
    text, steps = ",".join(map(str, ranks)), {b - a for a, b in pairwise(ranks)}
    if len(ranks) > 3 and len(steps) == 1:
        text = f"{ranks[0]}..{ranks[-1]}" if steps == {1} else f"{ranks[0]},{ranks[1]}..{ranks[-1]}"
    return f"{text} {row['group']}".strip()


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
