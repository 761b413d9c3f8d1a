"""Draws how attention's blocks are assigned to the cube cores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mc2emu.train._schedule import BLOCK, AttentionSchedule, Segment

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELLED_BLOCKS = 48  # along a side


def draw_fold(figure: Figure, schedule: AttentionSchedule, title: str) -> None:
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
    figure.suptitle(title)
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
    label = "cube core; wasted cells are black" if schedule.wasted else "cube core"
    figure.colorbar(tiles, label=label, ticks=MaxNLocator(integer=True, min_n_ticks=1))


def _box(segment: Segment, row: int, column: int) -> tuple[float, float, float, float]:
    """Return left, top, width and height."""
    top, height = segment.lines.start / BLOCK, segment.ky * len(segment.lines) / BLOCK
    return column, row + top, segment.kx, height
