"""Formats the tables of `mc2emu compare`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import as_paragraphs, as_table
from mc2emu.formats._format import parse_format
from mc2emu.study._text import as_share
from mc2emu.study.compare._rows import (
    MARGIN_DB,
    Row,
    baseline_of,
    choice_of,
    problem_of,
    sent_format,
)

_PARETO, _DEVICE = "", " "  # the headings of the marks
# The columns that a narrow terminal may leave out. A scheme's name stands for the first ones.
_OF_A_SCHEME = "format", "algorithm", "gather"
_SPARE = "options", ">bits", ">pays from m", ">worst dB", ">wire MB", "bound", "turns"


def as_text(rows: Sequence[Row]) -> str:
    """Return a table for each problem, and what the marks and columns mean."""
    notes, text, first = Footnotes(), "", rows[0]
    for problem, group in itertools.groupby(rows, problem_of):
        problem_rows = list(group)
        cells = [_cells(row, notes.marks(row)) for row in problem_rows]
        headings = [heading for heading in cells[0] if any(own[heading] for own in cells)]
        named = _OF_A_SCHEME if all(row["scheme"] for row in problem_rows) else ()
        lines = [[own[heading] for heading in headings] for own in cells]
        fits = as_paragraphs(problem).count("\n") == 1
        title = [problem] if fits else problem.rsplit(": ", 1)
        text += as_paragraphs(*title, _baseline(problem_rows[0]))
        text += f"\n{as_table(headings, lines, *named, *_SPARE)}\n"
        if "min_sqnr_db" in first:
            text += as_paragraphs(*_budget(problem_rows)) + "\n"

    legend = [
        f"* Pareto front: over {MARGIN_DB} dB above every faster row with a star, and finite."
    ]
    if any(row["runs_on_device"] for row in rows):
        legend += [f"D The device runs it: the operators of {first['machine']} accept the call."]
    legend += [
        "Times are predicted for the NPU. The dB are measured: the SQNR of the sample's median "
        "and worst rows. Bits are per element, the mean of all that is sent, scales included."
    ]
    if "m" in first:
        legend += ["Pays from m: from this many rows on, the scheme is faster than the baseline."]
    if "hccl_buffsize_mib" in first:
        legend += [
            "A call is refused unless HCCL_BUFFSIZE (MiB, by default 200) is at least as shown."
        ]
    return text + as_paragraphs(*legend, *notes.lines())


def _baseline(row: Row) -> str:
    text = f"{baseline_of(row)}, {row['baseline_time_us']:,.1f} us"
    return f"{text}; REFUSED: {'; '.join(why)}" if (why := row["baseline_refusals"]) else text


def _budget(rows: Sequence[Row]) -> list[str]:
    """Name the fastest row within the budget, and if the device refuses it, the fastest it runs."""
    budget = f"the budget of {rows[0]['min_sqnr_db']:g} dB"
    if not (best := next((row for row in rows if row["fastest_within_budget"]), None)):
        front = [row for row in rows if row["pareto"]]
        return [
            f"No row is within {budget}.",
            *(f"Most precise: {_summary(x)}" for x in front[-1:]),
        ]
    lines = [f"Fastest within {budget}: {_summary(best)}"]
    if best["runs_on_device"] is False:
        runs = (_summary(row) for row in rows if row["within_budget"] and row["runs_on_device"])
        lines.append(f"Of those that the device runs: {next(runs, 'none')}")
    return lines


def _summary(row: Row) -> str:
    error = _decibels(row["median_row_sqnr_db"])
    error += " dB" if error[-1].isdigit() else ""
    return f"{choice_of(row)}; {row['predicted_time_us']:,.1f} us, {row['speedup']:,.2f}x, {error}"


def _cells(row: Row, notes: str) -> dict[str, str]:
    """Return a row's cells by their headings, the most important first. Some may be empty."""
    gather, partial = row.get("gather_format"), row.get("partial_format")
    options, sent = [], sent_format(row)
    if partial not in (None, sent):
        options.append(f"partial sums {partial}")
    formats = sent, gather or "", *(partial or "").split(",")
    if row["scale_rule"] == "ceil" and any(map(_follows_scale_rule, formats)):
        options.append("ceil scales")
    if row.get("deterministic"):
        options.append("deterministic")
    return {
        _PARETO: "*" if row["pareto"] else "",
        _DEVICE: "D" if row["runs_on_device"] else "",
        "scheme": row["scheme"] or "",
        "algorithm": "auto: " * bool(row["auto"] and row["algorithm"]) + (row["algorithm"] or ""),
        "format": f"wire {sent}" if row.get("wire_format") else sent,
        "tiling": row.get("tiling") or "",
        "gather": "same" if gather == sent else gather or "",
        ">predicted us": f"{row['predicted_time_us']:,.1f}",
        ">speed-up": f"{row['speedup']:,.2f}x",
        ">median dB": _decibels(row["median_row_sqnr_db"]),
        ">not finite": f"{as_share(lost)} of rows" if (lost := row["non_finite_rows"]) else "",
        ">bits": f"{row['bits_per_element']:.4g}",
        ">wire MB": f"{row['wire_bytes'] / 1e6:,.2f}",
        ">worst dB": _decibels(row["worst_row_sqnr_db"]),
        "bound": row["bound"],
        ">pays from m": _count(row, "pays_from_m") if "m" in row else "",
        ">HCCL_BUFFSIZE": _count(row, "hccl_buffsize_mib"),
        "notes": notes,
        "turns": (row.get("turns") or "").removesuffix(" rows"),
        "options": ", ".join(options),
    }


def _follows_scale_rule(name: str) -> bool:
    """Tell whether a format's scales depend on the scale rule: all do but float32 ones."""
    try:
        return parse_format(name).scale != "float32"
    except ValueError:  # a plain dtype, a codec, or one of MoE's row formats
        return False


def _decibels(value: float) -> str:
    return f"{value:.1f}".replace("-inf", "none").replace("inf", "exact")


def _count(row: Row, key: str) -> str:
    return f"{row[key]:,}" if row.get(key) else "-" if key in row else ""
