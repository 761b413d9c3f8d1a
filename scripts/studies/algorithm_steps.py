"""Draw who sends what in each step of the built-in algorithms, from their schedules.

python scripts/studies/algorithm_steps.py docs/figures/algorithm_steps.png
"""

import sys
from pathlib import Path

from mc2emu.algorithms import BUILTIN
from mc2emu.algorithms._builtin import parse_algorithm
from mc2emu.cli.figures._steps import StepDrawing
from mc2emu.cli.figures._style import drawing

RANKS = 4
ALGORITHMS = {
    **BUILTIN,
    **{x: parse_algorithm(f"{x}:ranks_per_server=2") for x in ("hierarchical", "pipeline")},
}
ROWS = [
    ("fullmesh", "doublering"),
    ("oneshot", "switchwing"),
    ("halvingdoubling", "hierarchical"),
    ("nhr", "pipeline"),
]

with drawing(Path(sys.argv[1])) as figure:
    figure.set_size_inches(10, 10)
    figure.suptitle(
        "Reduce-scatter on 4 ranks, and oneshot's all-reduce. Rank b owns block b. "
        "The hierarchical and pipeline have servers of 2."
    )
    for row, names in zip(figure.subplots(len(ROWS), 4), ROWS, strict=True):
        panels = iter(row)
        for name in names:
            steps = StepDrawing(ALGORITHMS[name], ALGORITHMS[name].ops[0], RANKS)
            steps.draw_panels([next(panels) for _ in steps.steps], f"{name}, ")
