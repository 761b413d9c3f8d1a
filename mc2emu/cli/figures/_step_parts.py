"""Draws where the time of some steps goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mc2emu.cli.figures._style import caption, linear_ticks
from mc2emu.step._row import PARTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Computation is in blues and greens, and communication in reds.
_COLOURS = "#4477aa", "#66ccee", "#228833", "#a6d8a8", "#cc3311", "#f4a582", "#bbbbbb"
_MOST_BARS = 60


def draw_steps(
    figure: Figure, title: str, labels: Sequence[str], rows: Sequence[Mapping[str, Any]]
) -> None:
    """Draw a bar for each of the first rows, divided into its parts."""
    if len(rows) > _MOST_BARS:
        title, rows = f"{title}. The fastest {_MOST_BARS} of {len(rows)}", rows[:_MOST_BARS]
    figure.set_size_inches(9, 1.5 + 0.26 * len(rows))
    axes, left = figure.subplots(), np.zeros(len(rows))
    for part, colour in zip(PARTS, _COLOURS, strict=True):
        if (ms := np.array([row["parts_us"][part] for row in rows]) / 1000).any():
            bars = axes.barh(range(len(rows)), ms, 0.7, left, color=colour, label=part)
            left = left + ms
    axes.bar_label(bars, list(map(_total, rows)), padding=3)
    axes.set_yticks(range(len(rows)), [caption(label) for label in labels[: len(rows)]])
    axes.set(xlabel="predicted time (ms)", xlim=(0, 1.3 * left.max()), ylim=(len(rows) - 0.4, -0.6))
    linear_ticks(axes.xaxis)
    figure.suptitle(caption(title))
    figure.legend(loc="outside lower center", ncols=len(PARTS))


def _total(row: Mapping[str, Any]) -> str:
    faults = ["does not fit"] * (not row["fits"]) + ["refused"] * bool(row["refusals"])
    return ", ".join([f"{row['time_us'] / 1000:,.1f}", *faults])
