"""Draw who sends what in each step of the built-in algorithms, from their schedules.

python scripts/studies/algorithm_steps.py docs/figures/algorithm_steps.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from mc2emu.algorithms import BUILTIN, Send

RANKS = 4
PLACES = np.array([(0, 1), (1, 1), (1, 0), (0, 0)])
ROWS = ("fullmesh", "doublering"), ("oneshot", "switchwing")

figure = Figure(figsize=(11, 6), layout="constrained")
figure.suptitle("Reduce-scatter on 4 ranks, and oneshot's all-reduce. Rank b owns block b.")
for row, names in zip(figure.subplots(2, RANKS), ROWS, strict=True):
    panels = iter(row)
    for name in names:
        algorithm = BUILTIN[name]
        schedules = (algorithm.schedule(algorithm.ops[0], rank, RANKS) for rank in range(RANKS))
        for number, steps in enumerate(zip(*schedules, strict=True), 1):
            axes = next(panels)
            axes.set(title=f"{name}, step {number}", xlim=(-0.2, 1.2), ylim=(-0.2, 1.2), aspect=1)
            axes.set_axis_off()
            for rank, step in enumerate(steps):
                ring = {"boxstyle": "circle", "fc": f"C{rank}", "ec": "none"}
                axes.text(*PLACES[rank], rank, c="w", size=14, ha="center", va="center", bbox=ring)
                for send in (action for action in step if isinstance(action, Send)):
                    way = PLACES[send.to] - PLACES[rank]
                    start = PLACES[rank] + 0.06 * np.array([-way[1], way[0]]) / np.hypot(*way)
                    whole = algorithm.blocks == 1
                    colour = "0.4" if whole else f"C{send.block}"
                    arrow = {"arrowstyle": "-|>", "color": colour, "shrinkA": 16, "shrinkB": 16}
                    axes.annotate("", start + way, start, arrowprops=arrow)
                    half = ("a", "b")[send.lane] if algorithm.lanes > 1 else ""
                    axes.text(
                        *(start + 0.3 * way),
                        "all" if whole else f"{send.block}{half}",
                        c=colour,
                        ha="center",
                        va="center",
                        bbox={"fc": "w", "ec": "none", "pad": 1},
                    )
figure.savefig(sys.argv[1])
