"""Draws points and their names so that none hides another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mc2emu.cli.figures._style import caption

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOVED = "Points that would overlap are moved aside, with a thin line to their true place."
_PITCH = 1.45  # between the centres of neighbours, in markers
# Where to try a point, in pitches: the nearest first, and sideways sooner than up or down.
_MOVES = sorted(itertools.product(range(-8, 9), repeat=2), key=lambda x: math.hypot(x[0], 2 * x[1]))
_SIDES = (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, 1), (-1, -1)


class Point(NamedTuple):
    """A marker, in the coordinates of the data."""

    x: float
    y: float
    style: Mapping[str, Any]
    name: str | None = None


def draw_points(figure: Figure, panels: Mapping[Axes, Sequence[Point]], size: float = 6) -> None:
    """Draw each panel's points, moving later ones aside. Call it last: it freezes the layout."""
    for axes in panels:
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    note = figure.supxlabel(MOVED, fontsize=8, color="0.4")
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    moved = [_draw_apart(axes, points, size) for axes, points in panels.items()]
    note.set_visible(any(moved))


def _draw_apart(axes: Axes, points: Iterable[Point], size: float) -> bool:
    """Draw one panel's points, and return whether any was moved."""
    pitch, to_data = _PITCH * size * axes.figure.dpi / 72, axes.transData.inverted().transform
    taken, moved, names = np.empty((0, 2)), False, []
    for point in points:
        if not math.isfinite(point.y):
            continue
        home = axes.transData.transform(point[:2])
        places = (home + pitch * np.array(move) for move in _MOVES)
        free = (x for x in places if np.all(np.hypot(*(taken - x).T) > 0.8 * pitch))
        place = next((x for x in free if axes.bbox.padded(pitch).contains(*x)), home)
        taken, (x, y) = np.vstack([taken, place]), to_data(place)
        if np.any(place != home):
            moved = True
            axes.plot([point.x, x], [point.y, y], color="0.4", lw=0.5, zorder=2.5, clip_on=False)
        axes.plot(x, y, ls="", ms=size, zorder=3, clip_on=False, gid="point", **point.style)
        names += [(point.name, (x, y))] if point.name else []
    _draw_names(axes, names, taken, pitch)
    return moved


def _draw_names(
    axes: Axes, names: Iterable[tuple[str, tuple[float, float]]], markers: np.ndarray, pitch: float
) -> None:
    """Put each name on the nearest side of its point that is free."""
    from matplotlib.transforms import Bbox

    taken = [Bbox([x - 0.4 * pitch, x + 0.4 * pitch]) for x in markers]
    for name, place in names:
        for distance, (across, up) in itertools.product((6, 16, 28, 42), _SIDES):
            label = axes.annotate(
                caption(name, width=24),
                place,
                (distance * across, distance * up),
                textcoords="offset points",
                ha=("center", "left", "right")[across],
                va=("center", "bottom", "top")[up],
                fontsize=8,
                bbox={"fc": "white", "ec": "none", "pad": 0.5, "alpha": 0.8},
                zorder=2.8,
            )
            box = label.get_window_extent()
            inside = all(axes.bbox.contains(*corner) for corner in box.get_points())
            if (inside and not box.count_overlaps(taken)) or (distance, up, across) == (42, -1, -1):
                break
            label.remove()
        taken.append(box.padded(2))
        if distance > 6:
            line = {"arrowstyle": "-", "color": "0.6", "lw": 0.5, "shrinkA": 0, "shrinkB": 4}
            axes.annotate("", place, label.xyann, textcoords="offset points", arrowprops=line)
