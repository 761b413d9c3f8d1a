"""Formats the report of `mc2emu exec`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import as_paragraphs, as_table
from mc2emu.job._ledger import MESSAGE
from mc2emu.job._settings import FEWEST_QUANTIZED
from mc2emu.study._text import counted

_HEADINGS = "call", "group", "format", "algorithm", ">count", ">bytes", ">wire MB", ">predicted us"
_DEVICE = ">rank", ">device us", ">compute us", ">exposed comm us", ">idle us", ">peak memory"
_OPERATORS = "operator", ">count", ">predicted us", ">typical error", ">uncalibrated"
_MOST_ROWS = 10


def as_text(report: Mapping[str, Any], whole: bool = False) -> str:
    """Return the device's figures, and a table with a row for each kind of call."""
    footnotes = Footnotes()
    rows = [
        [x["op"], _group(x), x["format"], x["algorithm"], *_figures(x), footnotes.marks(x)]
        for x in report["calls"]
    ]
    rows.append(["whole job", counted(report["ranks"], "rank"), "", "", *_figures(report), ""])
    lines = [
        f"Times are predicted for {report['machine']}.",
        *["The whole job's row adds up its calls, with no overlap."] * bool(report["calls"]),
        *["The dB are measured: the SQNR of the results that the format changed."]
        * (not report["dry_run"]),
        *report["notes"],
        *footnotes.lines(),
    ]
    table = as_table([*_HEADINGS, ">dB", "notes"], rows, "algorithm", ">bytes", whole=whole)
    table = table if report["calls"] or not report["operators"] else ""
    return _device(report, whole) + table + as_paragraphs(*lines) + _unknown_reads(report)


def notes(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield what a reader must know besides the figures."""
    if count := report["left_plain"]:
        size = report["plain_below"]
        limit = f"{FEWEST_QUANTIZED} elements" if size is None else f"{size} bytes"
        yield f"Sums of fewer than {limit} stayed plain: {count:,} of them. See --plain-below."
    if report["range"] and not (report["operators"] or report["calls"]):
        yield f"No work was launched within a range named {report['range']!r}."
    peak = max((x["peak_memory_bytes"] for x in report["by_rank"]), default=0)
    if peak > (capacity := report["capacity_bytes"]):
        yield f"It would not fit: a rank holds {_size(peak)}, and an NPU has {_size(capacity)}."
    if report["dry_run"]:
        yield (
            "This is a dry run: no value is to be trusted, and every rank is taken to do what "
            "rank 0 does, at the same time."
        )
    if report["dry_run"] and any(x["op"] == MESSAGE.name for x in report["calls"]):
        yield "Rank 0 has messages. A pipeline's other stages and its bubble are not in the time."


def _device(report: Mapping[str, Any], whole: bool) -> str:
    """Format the slowest rank's time and memory, and its costliest operators."""
    if not (operators := report["operators"]):
        return ""
    times = [report[key] for key in ("device_us", "compute_us", "exposed_comm_us")]
    times.append(max(times[0] - times[1] - times[2], 0))
    memory = f"{_size(report['peak_memory_bytes'])} of {_size(report['capacity_bytes'])}"
    row = [str(report["slowest_rank"]), *(f"{us:,.1f}" for us in times), memory]
    rows = [
        [x["op"], f"{x['count']:,}", f"{x['predicted_us']:,.1f}", *_trust(x)]
        for x in operators[:_MOST_ROWS]
    ]
    tables = as_table(_DEVICE, [row], whole=whole), as_table(_OPERATORS, rows, whole=whole)
    return "\n".join([*tables, ""])


def _trust(row: Mapping[str, Any]) -> list[str]:
    error, share = row["typical_error"], row["uncalibrated_us"] / (row["predicted_us"] or 1)
    return ["-" if error is None else f"{error:.0%}", f"{share:.0%}"]


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _unknown_reads(report: Mapping[str, Any]) -> str:
    reads = [f"{count:,} x {site}" for site, count in report["unknown_reads"].items()]
    if not reads:
        return ""
    more = [f"and at {len(reads) - _MOST_ROWS:,} more lines"] * (len(reads) > _MOST_ROWS)
    heading = as_paragraphs("The program read values that were not computed:")
    return heading + as_paragraphs(*reads[:_MOST_ROWS], *more, lead="  ")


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
