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
    from matplotlib.text import Annotation
    from matplotlib.transforms import Bbox

MOVED = "Points that would overlap are moved aside, with a thin line to their true place."
_PITCH = 1.45  # between the centres of neighbours, in markers
# Where to try a point, in pitches: the nearest first, and sideways sooner than up or down.
_MOVES = sorted(itertools.product(range(-8, 9), repeat=2), key=lambda x: math.hypot(x[0], 2 * x[1]))
_SIDES = (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, 1), (-1, -1)
_DISTANCES = 6, 12, 20, 30, 42  # of a name from its point, in typographic points
_OFFSETS = [(far * across, far * up) for far in _DISTANCES for across, up in _SIDES]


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
    """Put each name at the nearest place where it covers no marker or name, and then no line."""
    from matplotlib.transforms import Bbox

    taken = [Bbox([x - 0.4 * pitch, x + 0.4 * pitch]) for x in markers]
    drawn = (line for line in axes.lines if line.get_linestyle() != "None")
    lines = [line.get_transform().transform_path(line.get_path()) for line in drawn]
    for name, place in names:
        label = axes.annotate(
            caption(name, width=24), place, (0, 0), textcoords="offset points", fontsize=8
        )
        faults = {}
        for offset in _OFFSETS:
            box = _move(label, offset).padded(1)
            outside = not all(axes.bbox.contains(*corner) for corner in box.get_points())
            crossed = sum(line.intersects_bbox(box, filled=False) for line in lines)
            faults[offset] = outside + box.count_overlaps(taken), crossed
            if not any(faults[offset]):
                break
        taken.append(_move(label, best := min(faults, key=faults.__getitem__)).padded(1))
        if math.hypot(*best) > _DISTANCES[0]:
            line = {"arrowstyle": "-", "color": "0.6", "lw": 0.5, "shrinkA": 0, "shrinkB": 4}
            axes.annotate("", place, best, textcoords="offset points", arrowprops=line)


def _move(label: Annotation, offset: tuple[int, int]) -> Bbox:
    """Put a label at an offset from its point, facing away from it, and return its extent."""
    across, up = np.sign(offset)
    label.xyann = offset
    label.set(ha=("center", "left", "right")[across], va=("center", "bottom", "top")[up])
    return label.get_window_extent()
