"""Draws who sends what to whom in each step of an algorithm, from its schedules."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mc2emu.algorithms import Algorithm, Send, Step, Sum
from mc2emu.cli.figures._style import INK, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_MOST_STEPS = 16
_MOST_SENDERS = 64
_MOST_WITH_ARROWS, _MOST_LABELLED = 4, 8  # ranks
_ACROSS = 4
_ADDS, _KEEPS = "#4477aa", "#cc6633"


class DrawnStep(NamedTuple):
    """A step of the ranks that are drawn."""

    number: int  # from 1
    sends: dict[tuple[int, int], list[Send]]  # by sender and receiver
    sums: list[Sum]


class StepDrawing:
    """A collective's steps. Of a large one it shows the first and last, for a sample of senders."""

    def __init__(self, algorithm: Algorithm, op: str, ranks: int) -> None:
        self._algorithm, self._ranks = algorithm, ranks
        self._stride = math.ceil(ranks / _MOST_SENDERS)
        senders = range(0, ranks, self._stride)
        ends = {rank: _ends(algorithm.schedule(op, rank, ranks)) for rank in senders}
        self._count = max(max(own, default=-1) for own in ends.values()) + 1
        half, every = _MOST_STEPS // 2, range(self._count)
        shown = *every[:half], *every[-half:]
        steps = {i: DrawnStep(i + 1, defaultdict(list), []) for i in shown}
        for rank, own in ends.items():
            for index, step in own.items():
                for action in step if index in steps else ():
                    if isinstance(action, Send):
                        steps[index].sends[rank, action.to].append(action)
                    elif isinstance(action, Sum):
                        steps[index].sums.append(action)
        self.steps = list(steps.values())
        self._most = max((len(x) for step in self.steps for x in step.sends.values()), default=1)

    @property
    def inches(self) -> float:
        """The height of the drawing."""
        return 0.6 + 2.2 * max(math.ceil(len(self.steps) / _ACROSS), 1)

    def draw(self, figure: Figure | SubFigure) -> None:
        """Draw a panel for each step, and say how to read them."""
        down = max(math.ceil(len(self.steps) / _ACROSS), 1)
        across = math.ceil(len(self.steps) / down)
        panels = [figure.add_subplot(down, across, i + 1) for i in range(len(self.steps))]
        self.draw_panels(panels)
        figure.supxlabel(self._explanation(), fontsize=8, color="0.4")

    def draw_panels(self, panels: Sequence[Axes], prefix: str = "") -> None:
        """Draw each step into one of the panels."""
        for axes, step in zip(panels, self.steps, strict=True):
            adds = ", then add" if step.sums else ""
            axes.set_title(f"{prefix}step {step.number:,}{adds}")
            draw = self._draw_arrows if self._ranks <= _MOST_WITH_ARROWS else self._draw_matrix
            draw(axes, step, _ADDS if step.sums else _KEEPS)

    def _draw_arrows(self, axes: Axes, step: DrawnStep, colour: str) -> None:
        angles = math.pi * (0.5 + (1 - 2 * np.arange(self._ranks)) / self._ranks)
        places = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        reach = np.abs(places).max() + 0.25
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
        axes.set_axis_off()
        for rank, (x, y) in enumerate(places):
            ring = {"boxstyle": "circle", "fc": INK, "ec": "none"}
            axes.text(x, y, str(rank), color="white", size=11, ha="center", va="center", bbox=ring)
        for (source, to), sends in step.sends.items():
            way = places[to] - places[source]
            start = places[source] + 0.09 * np.array([-way[1], way[0]]) / np.hypot(*way)
            gap = 22 if np.hypot(*way) > 1.9 and self._ranks > 2 else 11  # a diagonal stops short
            arrow = {"arrowstyle": "-|>", "color": colour, "shrinkA": gap, "shrinkB": gap}
            axes.annotate("", start + way, start, arrowprops=arrow)
            x, y = start + 0.3 * way
            paper = {"fc": "white", "ec": "none", "pad": 0.6}
            axes.text(x, y, self._name(sends), size=8, ha="center", va="center", bbox=paper)

    def _draw_matrix(self, axes: Axes, step: DrawnStep, colour: str) -> None:
        from matplotlib.colors import to_rgb
        from matplotlib.ticker import MaxNLocator

        stride, side = self._stride, math.ceil(self._ranks / self._stride)
        image = np.ones((side, side, 3))
        for (source, to), sends in step.sends.items():
            depth = 0.4 + 0.6 * len(sends) / self._most
            image[source // stride, to // stride] = 1 - depth * (1 - np.array(to_rgb(colour)))
            if self._ranks <= _MOST_LABELLED:
                ink = "white" if depth > 0.8 else "black"
                name = self._name(sends).replace(",", "\n")
                size = 5 if "\n" in name or len(name) > 2 else 7
                axes.text(to, source, name, color=ink, size=size, ha="center", va="center")
        end = side * stride - 0.5
        axes.imshow(image, extent=(-0.5, end, end, -0.5), interpolation="none")
        axes.set(xlabel="to rank", ylabel="from rank")
        axes.spines[:].set(visible=True, color="0.7")
        for axis in axes.xaxis, axes.yaxis:
            ticks = 8 if self._ranks <= _MOST_LABELLED else 4
            axis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 4, 8, 10]))
            axis.set_major_formatter(number)

    def _name(self, sends: Sequence[Send]) -> str:
        """Name the pieces of a message, or else count them."""
        if len(sends) > 2:
            return f"\N{MULTIPLICATION SIGN}{len(sends)}"
        if self._algorithm.blocks == self._algorithm.lanes == 1:
            return "all"
        lanes = self._algorithm.lanes
        return ",".join(f"{x.block}{_lane(x.lane) if lanes > 1 else ''}" for x in sends)

    def _explanation(self) -> str:
        if not self.steps:
            return "Nothing is sent."
        parts = ["Blue steps end in additions."] if any(step.sums for step in self.steps) else []
        if self._ranks <= _MOST_LABELLED:
            lanes = ", and a letter its lane" if self._algorithm.lanes > 1 else ""
            parts.append(f"A number is the block that is sent{lanes}.")
            parts += ["\N{MULTIPLICATION SIGN}n stands for n pieces."] if self._most > 2 else []
        elif self._most > 1:
            parts.append(f"A darker message has more pieces, up to {self._most:,}.")
        if self._stride > 1:
            parts.append(f"A cell spans {self._stride} ranks, and shows what the first one sends.")
        if len(self.steps) < self._count:
            parts.append(f"These are {len(self.steps)} of {self._count:,} steps.")
        return " ".join(parts)


def _ends(schedule: Iterable[Step]) -> dict[int, Step]:
    """Return the first and last steps of a schedule, by their index."""
    steps, half = enumerate(map(list, schedule)), _MOST_STEPS // 2
    return dict([*islice(steps, half), *deque(steps, half)])


def _lane(lane: int) -> str:
    return chr(ord("a") + lane) if lane < 26 else f".{lane}"
