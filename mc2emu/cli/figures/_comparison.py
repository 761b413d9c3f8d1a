"""Draws the rows of a comparison: error against time, or curves over a size."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mc2emu.cli.figures import _style
from mc2emu.cli.figures._points import Point, draw_points
from mc2emu.cli.figures._style import INK, SQNR, TIME, caption, colour_of, key, markers_of
from mc2emu.study.compare._rows import Row, baseline_of, problem_of, sent_format

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# What curves may run over, with the label of that axis.
SWEPT = {
    "m": "m, the rows of each rank",
    "tokens": "tokens of each rank",
    "ranks": "ranks",
    "n": "n",
    "k": "k",
}
TIME_KEY, SPEEDUP_KEY, SQNR_KEY = "predicted_time_us", "speedup", "median_row_sqnr_db"
_LABELS = {TIME_KEY: TIME, SPEEDUP_KEY: "predicted speed-up over the baseline", SQNR_KEY: SQNR}
_FRONT: dict[str, Any] = {"color": "0.55", "ls": "-", "lw": 1}
_BASELINE: dict[str, Any] = {"color": INK, "ls": "--", "lw": 0.8}
_BUDGET: dict[str, Any] = {"color": "#cc3311", "ls": ":", "lw": 1}
_CHOSEN: dict[str, Any] = {"color": "#cc3311", "marker": "o", "ms": 12, "mfc": "none"}


def draw_tradeoff(figure: Figure, rows: Sequence[Row]) -> None:
    """Draw a panel for each problem, with the fastest tiling of each scheme."""
    problems = [
        (name, list(panel_rows)) for name, panel_rows in itertools.groupby(rows, problem_of)
    ]
    across = len(problems) if len(problems) < 4 else 2 if len(problems) == 4 else 3
    down = math.ceil(len(problems) / across)
    figure.set_size_inches(5 * across + 2.2, max(4 * down, 0.2 * len(legend_keys(rows)) + 1.5))
    markers, panels = markers_of(row["algorithm"] for row in rows), {}
    for index, (name, panel_rows) in enumerate(problems, 1):
        axes = figure.add_subplot(down, across, index, xscale="log", ylabel=SQNR)
        about = [*name.split(": ", 1)[:1], f"{name.partition(': ')[2]}{_gathers(panel_rows)}"]
        axes.set_title(caption(*about, baseline_of(panel_rows[0]), width=58))
        axes.set_xlabel(TIME + _calibration(panel_rows))
        height = _heights(panel_rows)
        # The rows come fastest first.
        fastest = {(_series(row), row["runs_on_device"]): row for row in reversed(panel_rows)}
        shown = sorted(fastest.values(), key=_precedence)
        points = [Point(x[TIME_KEY], height(x), _look(x, markers), x["scheme"]) for x in shown]
        axes.update_datalim([point[:2] for point in points if not math.isnan(point.y)])
        front = [row for row in panel_rows if row["pareto"]]
        axes.step(
            [row[TIME_KEY] for row in front], list(map(height, front)), where="post", **_FRONT
        )
        axes.axvline(panel_rows[0]["baseline_time_us"], **_BASELINE)
        if math.isfinite(budget := rows[0].get("min_sqnr_db", math.inf)):
            axes.axhline(height({SQNR_KEY: budget}), **_BUDGET)
        for row in panel_rows:
            if row.get("fastest_within_budget"):
                axes.plot(row[TIME_KEY], height(row), **_CHOSEN)
        axes.margins(0.1, 0.08)
        _style.log_ticks(axes.xaxis)
        _sqnr_ticks(axes, panel_rows, height)
        panels[axes] = points
    lines = [key("Pareto front", **_FRONT), key("baseline", **_BASELINE)]
    if "min_sqnr_db" in rows[0]:
        lines += [key(f"budget, {budget:g} dB", **_BUDGET), key("fastest within it", **_CHOSEN)]
    figure.legend(handles=[*legend_keys(rows), *lines], loc="outside right center")
    draw_points(figure, panels)


def draw_curves(figure: Figure, rows: Sequence[Row], over: str) -> None:
    """Draw time, speed-up and error against the size `over`: a row of panels for each problem."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[problem_of(row, without=over)].append(row)
    figure.set_size_inches(13, max(3.8 * len(groups), 0.2 * len(legend_keys(rows)) + 1))
    panels = {}
    for line, (name, own) in zip(
        figure.subplots(len(groups), 3, squeeze=False), groups.items(), strict=True
    ):
        for axes, column in zip(line, _LABELS, strict=True):
            panels[axes] = draw_curve_panel(axes, own, over, column, rows)
        line[0].set_title(caption(*name.split(": ", 1), width=45))
        line[1].set_title(caption(_baselines(own), width=45))
        line[2].set_title(caption(_gathers(own).removeprefix("; "), width=45))
    handles = [*legend_keys(rows), key("baseline", **_BASELINE)]
    figure.legend(handles=handles, loc="outside right center")
    draw_points(figure, panels, size=4.5)


def draw_curve_panel(
    axes: Axes, rows: Sequence[Row], over: str, name: str, among: Sequence[Row] = ()
) -> list[Point]:
    """Draw the column `name` against the size `over`, and return the points for `draw_points`.

    `among` is the rows of all panels, so that an algorithm has the same marker in each.
    """
    markers = markers_of(row["algorithm"] for row in among or rows)
    height = _heights(rows) if name == SQNR_KEY else lambda row: row[name]
    curves: dict[object, dict[int, Row]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: (row[over], row[TIME_KEY])):
        curves[_series(row)].setdefault(row[over], row)
    axes.set(xscale="log", yscale="linear" if name == SQNR_KEY else "log", xlabel=SWEPT[over])
    axes.set_ylabel(
        _LABELS[name] + (_calibration(rows).replace(", ", "\n") if name == TIME_KEY else "")
    )
    lines, points = [], []
    for curve in curves.values():
        *_, last = curve.values()
        colour = colour_of(sent_format(last))
        lines += axes.plot(list(curve), list(map(height, curve.values())), color=colour)
        points += [
            Point(x, height(row), _look(row, markers), row["scheme"] if row is last else None)
            for x, row in curve.items()
        ]
    if name == SPEEDUP_KEY:
        axes.axhline(1, zorder=2.1, **_BASELINE)
    axes.margins(0.08)
    if longest := max(len(point.name or "") for point in points):
        low, high = axes.get_xlim()  # leave room for the names, after the ends of the curves
        axes.set_xlim(low, high * (high / low) ** (0.026 * min(longest, 24)))
    _style.log_ticks(axes.xaxis, sorted({row[over] for row in rows}))
    if name == SQNR_KEY:
        _sqnr_ticks(axes, rows, height)
    else:
        _style.log_ticks(axes.yaxis)
    _interleave(axes, lines)
    return points


def _interleave(axes: Axes, lines: Sequence[Line2D]) -> None:
    """Draw lines that coincide as one, of dashes in each of their colours."""
    to_panel = axes.transData + axes.transAxes.inverted()
    groups: list[tuple[np.ndarray, list[Line2D]]] = []
    for line in lines:
        path = to_panel.transform(np.asarray(line.get_xydata()))
        for other, members in groups:
            if other.shape == path.shape and np.allclose(other, path, 0, 0.006):
                members.append(line)
                break
        else:
            groups.append((path, [line]))
    for _, members in groups:
        for index, line in enumerate(members[1:], 1):
            line.set_linestyle((4 * index, (4, 4 * len(members) - 4)))


def _series(row: Row) -> tuple[object, ...]:
    """Return a key that all tilings and sizes of one scheme share."""
    return (
        (row["scheme"],)
        if row["scheme"]
        else (row.get("auto") or row["algorithm"], sent_format(row))
    )


def _precedence(row: Row) -> tuple[bool, ...]:
    """Order points by their claim to their true place."""
    return not row.get("fastest_within_budget"), not row["is_baseline"], not row["pareto"]


def _look(row: Row, markers: Mapping[str, str]) -> dict[str, Any]:
    colour = colour_of(sent_format(row))
    filling = "white" if row["runs_on_device"] is False else colour
    return {"marker": markers[row["algorithm"]], "color": colour, "mfc": filling}


def legend_keys(rows: Sequence[Row]) -> list[Line2D]:
    """Explain the colours, the markers and their filling."""
    bits = {sent_format(row): row["payload_bits_per_element"] for row in rows}
    keys = [
        key(name, color=colour_of(name), ls="-", lw=3)
        for name in sorted(bits, key=lambda name: (-bits[name], name))
    ]
    markers = markers_of(row["algorithm"] for row in rows)
    keys += [key(name, marker=marker, color="0.5") for name, marker in markers.items()]
    on_device = {row["runs_on_device"] for row in rows}
    if True in on_device:
        keys.append(key("filled: the device runs it", marker="o"))
    if False in on_device:
        keys.append(key("hollow: the device does not", marker="o", mfc="white"))
    return keys


def _heights(rows: Sequence[Row]) -> Callable[[Row], float]:
    """Return the function that places an SQNR. An exact result goes above all others."""
    finite = [row[SQNR_KEY] for row in rows if math.isfinite(row[SQNR_KEY])] or [0]
    exact = max(finite) + max(0.25 * (max(finite) - min(finite)), 5)
    return lambda row: min(row[SQNR_KEY], exact) if row[SQNR_KEY] != -math.inf else math.nan


def _sqnr_ticks(axes: Axes, rows: Sequence[Row], height: Callable[[Row], float]) -> None:
    _style.linear_ticks(axes.yaxis)
    if (middle := sum(limits := axes.get_ylim()) / 2) + 2 > limits[1]:
        axes.set_ylim(middle - 2, middle + 2)  # or else noise would look like a difference
    if exact := [height(row) for row in rows if row[SQNR_KEY] == math.inf]:
        finite = [row[SQNR_KEY] for row in rows if math.isfinite(row[SQNR_KEY])]
        low, most = axes.get_ylim()[0], (max(finite) + exact[0]) / 2 if finite else -math.inf
        ticks = [tick for tick in axes.get_yticks() if low <= tick <= most]
        axes.set_yticks([*ticks, exact[0]], [*map(_style.number, ticks), "exact"])


def _gathers(rows: Sequence[Row]) -> str:
    """Return a title's suffix that names the gather format, if all quantized rows agree on it."""
    own = [x for x in rows if x.get("gather_format") and x["payload_bits_per_element"] < 16]
    if own and all(row["gather_format"] == sent_format(row) for row in own):
        return "; gathered in the same format"
    gathers = {row["gather_format"] for row in own}
    return f"; gathered in {gathers.pop()}" if len(gathers) == 1 else ""


def _baselines(rows: Sequence[Row]) -> str:
    if len({row["baseline"] for row in rows}) == 1:
        return baseline_of(rows[0])
    return f"{baseline_of(rows[0]).rpartition(': ')[0] or 'baseline'}: as chosen for each size"


def _calibration(rows: Sequence[Row]) -> str:
    count = sum(bool(row["uncalibrated"]) for row in rows)
    return ", uncalibrated" if count == len(rows) else ", partly uncalibrated" if count else ""
