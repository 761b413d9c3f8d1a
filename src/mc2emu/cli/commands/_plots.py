"""The figures of --plot."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mc2emu._extras import require_extra
from mc2emu.cli._flags import writable
from mc2emu.cli._output import visible
from mc2emu.files._atomic import write_whole
from mc2emu.study.compare._rows import Row, problem_of
from mc2emu.timing._prediction import Prediction
from mc2emu.train._schedule import BLOCK, AttentionSchedule, Segment

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^vP*X"
_TRACKS = "launch", "cube", "links", "vector", "norm"
_MOST_LABELLED_BLOCKS = 48  # along a side


def target(name: str | None) -> Path | None:
    """Return where a figure goes, having checked that it can be made."""
    if name is not None:
        require_extra("matplotlib", "plot", "--plot")
    return writable(name, "--plot", ".png", ".svg", ".pdf")


def save(path: Path, draw: Callable[[Figure], None]) -> None:
    """Draw a figure into a file."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A user's name is no formula, and may have letters that the font lacks.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        draw(figure := Figure(layout="constrained", dpi=120))
        write_whole(path, lambda file: figure.savefig(file, format=path.suffix[1:].lower()))


def draw_timeline(prediction: Prediction, title: str, figure: Figure) -> None:
    """Draw a bar for each slice, coloured by its turn."""
    from matplotlib import colormaps

    tracks = [t for t in _TRACKS if any(piece.track == t for piece in prediction.timeline)]
    figure.set_size_inches(10, 1.8 + 0.4 * len(tracks))
    axes = figure.subplots()
    for row, track in enumerate(tracks):
        own = [piece for piece in prediction.timeline if piece.track == track]
        colours = ["0.6" if p.turn is None else colormaps["tab10"](p.turn % 10) for p in own]
        spans = [(piece.start_us, piece.stop_us - piece.start_us) for piece in own]
        axes.broken_barh(spans, (row - 0.4, 0.8), facecolors=colours)
    axes.axvline(prediction.unfused_us, color="black", linestyle="--", label="unfused")
    axes.set_yticks(range(len(tracks)), tracks)
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel("predicted time (us); a colour for each turn")
    axes.set_title("\n".join(map(visible, title.split("\n"))), fontsize=10)
    axes.legend(loc="upper right")


def draw_comparison(rows: Sequence[Row], figure: Figure) -> None:
    """Draw a panel for each problem, with the fastest tiling of each algorithm and format."""
    from matplotlib.lines import Line2D

    problems = [(name, list(rivals)) for name, rivals in itertools.groupby(rows, problem_of)]
    across = min(len(problems), 3)
    down = math.ceil(len(problems) / across)
    figure.set_size_inches(5.5 * across + 2, 4 * down)
    formats, algorithms = (sorted({row[key] for row in rows}) for key in ("format", "algorithm"))
    colours = {name: f"C{index}" for index, name in enumerate(formats)}
    markers = dict(zip(algorithms, itertools.cycle(_MARKERS)))
    for index, (name, rivals) in enumerate(problems, 1):
        axes = figure.add_subplot(down, across, index)
        axes.set_title(visible(name).replace(": ", "\n", 1), fontsize=10)
        _draw_rivals(axes, rivals, colours, markers)

    def key(marker: str, colour: str, filled: bool = True) -> Line2D:
        return Line2D([], [], marker=marker, color=colour, ls="", mfc=colour if filled else "none")

    keys = [(name, key("o", colour)) for name, colour in colours.items()]
    keys += [(visible(name), key(marker, "0.3")) for name, marker in markers.items()]
    keys += [
        ("refused by the NPU", key("o", "0.3", False)),
        ("Pareto-best", Line2D([], [], c="0.3", marker="o", ms=13, mfc="none")),
    ]
    figure.legend([k for _, k in keys], [name for name, _ in keys], loc="outside right upper")


def _draw_rivals(
    axes: Axes, rows: Sequence[Row], colours: dict[str, str], markers: dict[str, str]
) -> None:
    from matplotlib.ticker import LogFormatter

    finite = [db for row in rows if math.isfinite(db := row["median_row_sqnr_db"])]
    exact = max(finite, default=0) + 10

    def point(row: Row) -> tuple[float, float]:
        return row["predicted_time_us"], min(row["median_row_sqnr_db"], exact)

    # The rows come fastest first.
    fastest = {(r["algorithm"], r["format"], not r["refusals"]): r for r in reversed(rows)}
    for (algorithm, format, taken), row in fastest.items():
        colour = colours[format]
        axes.plot(*point(row), markers[algorithm], color=colour, mfc=colour if taken else "none")
    if best := [point(row) for row in rows if row["pareto"]]:
        times, decibels = zip(*best, strict=True)
        axes.step(times, decibels, where="post", color="0.3", zorder=1)
        axes.scatter(times, decibels, 170, "none", edgecolors="0.3")
    if any(row["median_row_sqnr_db"] == math.inf for row in rows):
        axes.axhline(exact, color="0.7", linestyle=":", zorder=0)
        axes.text(1, exact, "exact ", ha="right", va="top", transform=axes.get_yaxis_transform())
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    uncalibrated = any(row["uncalibrated"] for row in rows)
    axes.set_xlabel("predicted time (us)" + ", some or all uncalibrated" * uncalibrated)
    axes.set_ylabel("measured SQNR of the median row (dB)")
    axes.grid(alpha=0.3)


def draw_fold(schedule: AttentionSchedule, title: str, figure: Figure) -> None:
    """Draw the first head's segments by core: in the score matrix, and in the fold."""
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import MaxNLocator

    segments = [s for task in schedule.tasks for s in task.segments if s.batch == s.head == 0]
    matrix = schedule.seq // BLOCK, schedule.kv_seq // BLOCK
    labelled = max(matrix) <= _MOST_LABELLED_BLOCKS
    views = {
        "blocks of the score matrix": (matrix, [(s.row, s.column) for s in segments]),
        "cells of the fold": (schedule.fold_shape, [(s.fold_row, s.fold_column) for s in segments]),
    }
    centred: dict[str, Any] = {"ha": "center", "va": "center_baseline"}
    figure.set_size_inches(12, 5.6)
    figure.suptitle(title, fontsize=10)
    for axes, (name, (shape, places)) in zip(figure.subplots(1, 2), views.items(), strict=True):
        boxes = [_box(segment, *place) for segment, place in zip(segments, places, strict=True)]
        tiles = PolyCollection(
            [[(x, y), (x + w, y), (x + w, y + h), (x, y + h)] for x, y, w, h in boxes],
            array=[segment.core for segment in segments],
            cmap=colormaps["Spectral"].resampled(schedule.cores),
            clim=(-0.5, schedule.cores - 0.5),
            alpha=0.75,
            edgecolors="0.3",
            linewidths=min(0.5, 16 / max(matrix)),
        )
        axes.add_collection(tiles)
        for segment, (x, y, w, h) in zip(segments, boxes, strict=True):
            if segment.upper_right:
                axes.broken_barh([(x + w - 1, 1)], (y, 1), color="black", linewidth=0)
            if labelled and h >= 1:
                axes.text(x + w / 2, y + h - 0.5, f"{segment.core}", size=7, **centred)
        axes.set(title=name, xlim=(0, shape[1]), ylim=(shape[0], 0))
        axes.set_box_aspect(min(max(shape[0] / shape[1], 0.25), 1))
        axes.locator_params(integer=True)
    label = "cube core" + "; useless cells are black" * (schedule.wasted > 0)
    figure.colorbar(tiles, label=label, ticks=MaxNLocator(integer=True, min_n_ticks=1))


def _box(segment: Segment, row: int, column: int) -> tuple[float, float, float, float]:
    """Return left, top, width and height."""
    top, height = segment.lines.start / BLOCK, segment.ky * len(segment.lines) / BLOCK
    return column, row + top, segment.kx, height
