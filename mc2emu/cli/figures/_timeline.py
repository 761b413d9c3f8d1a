"""Draws a predicted timeline."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mc2emu.cli.figures._style import INK, TIME, linear_ticks
from mc2emu.files._trace import Slice
from mc2emu.timing._prediction import Prediction

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

TIMELINE_INCHES = 9, 2.9
_TRACKS = "launch", "cube", "links", "vector", "norm"
_TURNS = "#4477aa", "#ee6677", "#228833", "#ccbb44", "#aa3377", "#66ccee"
_STAGES = {"transfer": _TURNS[0], "handshake": _TURNS[5], "sum": _TURNS[2]}
_OVERHEAD, _CONVERSION = "#555555", _TURNS[3]


def draw_timeline(figure: Figure | SubFigure, prediction: Prediction) -> None:
    """Draw a bar for each slice, coloured by its turn or else by its work, and the total."""
    from matplotlib.patches import Patch

    slices = [x for x in prediction.timeline if x.track in _TRACKS and x.stop_us > x.start_us]
    tracks = [track for track in _TRACKS if any(x.track == track for x in slices)]
    in_turns, axes = any(x.turn is not None for x in slices), figure.subplots()
    for row, track in enumerate(tracks):
        own = [x for x in slices if x.track == track]
        spans = [(x.start_us, x.stop_us - x.start_us) for x in own]
        colours = [_colour(x, in_turns) for x in own]
        # Snapped to pixels, thousands of thin bars would make stripes that are not there.
        axes.broken_barh(spans, (row - 0.35, 0.7), facecolors=colours, zorder=2, snap=False)

    keys: list[Artist] = _draw_total(axes, prediction)
    if in_turns:
        label = f"unfused: {prediction.unfused_us:,.1f} µs"
        keys.append(axes.axvline(prediction.unfused_us, zorder=3, color=INK, ls="--", label=label))
    else:
        names: dict[str, dict[str, None]] = {}
        for x in slices:
            names.setdefault(_colour(x, in_turns), {})[x.name] = None
        keys += [Patch(color=colour, label=", ".join(own)) for colour, own in names.items()]
    axes.set_yticks(range(len(tracks)), tracks)
    axes.set(xlim=(0, None), ylim=(max(len(tracks), 1) - 0.4, -0.6))
    axes.set_xlabel(f"{TIME}, with the next colour for each turn" if in_turns else TIME)
    linear_ticks(axes.xaxis)
    figure.legend(handles=keys, loc="outside lower center", ncols=4)


def _draw_total(axes: Axes, prediction: Prediction) -> list[Artist]:
    """Mark the total time, with bands for the model's error on similar measured calls."""
    total = prediction.time_us
    label = f"total: {total:,.1f} µs"
    if prediction.typical_error is None:
        label += ", uncalibrated (error unknown)"
    keys: list[Artist] = [axes.axvline(total, color="black", zorder=3, label=label)]
    errors = ("median", prediction.typical_error), ("90th percentile", prediction.p90_error)
    for (name, error), shade, order in zip(errors, ("0.72", "0.87"), (0.4, 0.3), strict=True):
        if error is not None:
            span = max(total * (1 - error), 0), total * (1 + error)
            label = f"{name} error: ±{error:.0%}"
            keys.append(axes.axvspan(*span, color=shade, lw=0, zorder=order, label=label))
    return keys


def _colour(piece: Slice, in_turns: bool) -> str:
    if in_turns:
        return _OVERHEAD if piece.turn is None else _TURNS[piece.turn % len(_TURNS)]
    return _OVERHEAD if piece.track == "launch" else _STAGES.get(piece.name, _CONVERSION)
