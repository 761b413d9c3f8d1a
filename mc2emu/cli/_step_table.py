"""Formats the rows of `mc2emu step`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import as_paragraphs, as_table
from mc2emu.machines._machine import Machine
from mc2emu.step._model import Model

Rows = Sequence[Mapping[str, Any]]
_SETTINGS = "tp", "dp", "ep", "batch", "tokens", "context", "weights"
# The heading names these if they have other values.
_USUAL: dict[str, list[object]] = {
    "drafts": [0],
    "skew": [None],
    "host_launch_us": [0],
    "window_mib": [Machine.window_mib],
}
_FIGURES = ">step ms", ">tokens/s/die", ">compute ms", ">comm ms", ">GiB", "fits"
# These columns are left out if no row has a value.
_OPTIONAL = {"hccl_buffsize_mib": (">BUFFSIZE", ",d"), "gain": (">gain", ".2f")}
_OPTIONAL["median_row_sqnr_db"] = ">dB", ".1f"


def title(model: Model, rows: Rows) -> str:
    """Name the model, and what all rows have in common."""
    same = [f"{key} {rows[0][key]}" for key in _SETTINGS if key not in _varying(rows)]
    same += ["sequence parallel"] * rows[0]["sequence_parallel"]
    same += [
        f"{key} {rows[0][key]:g}" for key, usual in _USUAL.items() if rows[0][key] not in usual
    ]
    machines = " and ".join(dict.fromkeys(row["machine"] for row in rows))
    what = f"{model.family} of {len(model.sparse)} layers, predicted for {machines}"
    return f"{what}: {', '.join(same)}" if same else what


def labels(rows: Rows) -> list[str]:
    """Tell the rows apart."""
    keys = _varying(rows)
    return [", ".join(filter(None, [*(f"{k} {x[k]}" for k in keys), _options(x)])) for x in rows]


def as_text(heading: str, rows: Rows) -> str:
    """Return the table, and its notes."""
    keys, footnotes = _varying(rows), Footnotes()
    has_options = any(map(_options, rows))
    optional = {k: x for k, x in _OPTIONAL.items() if any(row[k] not in (None, 1) for row in rows)}
    headings = [f">{key}" for key in keys] + ["options"] * has_options
    headings += *_FIGURES, *(name for name, _ in optional.values()), ">unmeasured", "notes"
    cells = [
        [
            *(str(row[key]) for key in keys),
            *[_options(row)] * has_options,
            f"{row['time_us'] / 1000:,.2f}",
            f"{row['tokens_per_s_per_die']:,.1f}",
            *(f"{row[key] / 1000:,.2f}" for key in ("compute_us", "exposed_comm_us")),
            f"{row['memory_bytes'] / 2**30:,.1f}",
            "yes" if row["fits"] else "no",
            *("-" if row[k] is None else format(row[k], x) for k, (_, x) in optional.items()),
            f"{row['uncalibrated_share']:.0%}",
            footnotes.marks({**row, "uncalibrated": ()}),
        ]
        for row in rows
    ]
    notes = [
        "unmeasured: the share of the time in kernels and calls that are uncalibrated.",
        *["dB: the measured SQNR of the median row, in one such sum of GPT-2's activations."]
        * ("median_row_sqnr_db" in optional),
        *footnotes.lines(),
    ]
    table = as_table(headings, cells, ">unmeasured", ">compute ms", ">BUFFSIZE")
    return as_paragraphs(heading) + table + as_paragraphs(*notes)


def _varying(rows: Rows) -> list[str]:
    return [key for key in _SETTINGS if len({row[key] for row in rows}) > 1]


def _options(row: Mapping[str, Any]) -> str:
    return " ".join(["fused"] * row["fused"] + [row["format"]] * bool(row["format"]))
