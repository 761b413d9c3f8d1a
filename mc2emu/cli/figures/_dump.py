"""Draws where a dump is wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mc2emu.cli.figures._style import INK, caption
from mc2emu.formats._dtypes import Array
from mc2emu.formats._layout import ceil_div
from mc2emu.runtime._errors import name_ranks
from mc2emu.study.goldens._verdict import DumpComparison, Picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

_ACROSS, _MOST_LINES, _MOST_LABELS = 4, 64, 16


def draw_dump(figure: Figure, op: str, verdict: DumpComparison) -> None:
    """Draw a map of each wrong array. Ranks that look the same share one."""
    alike: dict[object, list[Picture]] = {}
    for picture in verdict.pictures:
        look = picture.result, picture.shape, (picture.shares > 0).tobytes()
        alike.setdefault(look, []).append(picture)
    across, down = min(len(alike), _ACROSS), ceil_div(len(alike), _ACROSS)
    inches, lines = max(3 * across + 1, 6.5), verdict.lines()
    causes = [text for label, text in lines.items() if label.startswith("cause")][:2]
    title = caption(f"{op}: {lines['dump']}", *causes, width=int(13 * inches))
    figure.suptitle(title)
    figure.set_size_inches(inches, 3.4 * down + 0.4 + 0.2 * title.count("\n"))
    if not alike:
        return
    grid = figure.subplots(down, across, squeeze=False).ravel()
    for axes, pictures in zip(grid, alike.values(), strict=False):
        image = _draw_map(axes, pictures, len(verdict.results) > 1)
    for axes in grid[len(alike) :]:
        axes.set_visible(False)
    label = "share of the elements that differ (white: none)"
    figure.colorbar(image, ax=list(grid), label=label, format="{x:.0%}", aspect=20 * down)


def _draw_map(axes: Axes, pictures: list[Picture], named: bool) -> AxesImage:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.ticker import MaxNLocator

    (result, _, (height, width), _, origins), *_ = pictures
    shares = np.ma.masked_equal(np.mean([x.shares for x in pictures], axis=0), 0)
    # Even one wrong element in a cell must stand out from white.
    colours = LinearSegmentedColormap.from_list("wrong", ["#e69f00", "#d55e00", "#7a1500"])
    extent = -0.5, width - 0.5, height - 0.5, -0.5
    image = axes.imshow(
        shares, colours, vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest"
    )
    if shares.count() <= _MOST_LINES < shares.size:
        rows, columns = (
            (x + 0.5) * n / cells - 0.5
            for x, n, cells in zip(shares.nonzero(), (height, width), shares.shape, strict=True)
        )
        axes.scatter(columns, rows, 60, facecolors="none", edgecolors="#d55e00", clip_on=False)
    title = f"{result}, " * named + name_ranks(x.rank for x in pictures)
    axes.set(title=title, xlabel="column", ylabel="row")
    axes.spines[:].set_visible(True)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))

    if len(starts := origins.starts(height)) <= _MOST_LINES:
        axes.hlines(starts[1:-1] - 0.5, *extent[:2], colors="0.7", lw=0.5)
    blocks = origins._replace(turns=None).starts(height)
    if origins.sources is not None and len(blocks) <= _MOST_LABELS + 1:
        axes.hlines(blocks[1:-1] - 0.5, *extent[:2], colors=INK, lw=0.8)
        note = "; thin lines part the turns" * (origins.turns is not None)
        _label(axes, blocks, origins.sources, f"from rank{note}")
    elif origins.turns is not None:
        _label(axes, origins._replace(sources=None).starts(height), origins.turns, "turn")
    return image


def _label(axes: Axes, starts: Array, of_row: Array, name: str) -> None:
    """Number the bands of rows, on the right."""
    step = ceil_div(len(starts) - 1, _MOST_LABELS)
    side = axes.secondary_yaxis("right")
    side.set_ticks(((starts[:-1] + starts[1:] - 1) / 2)[::step], of_row[starts[:-1]][::step])
    side.tick_params(length=0)
    side.set_ylabel(name)
