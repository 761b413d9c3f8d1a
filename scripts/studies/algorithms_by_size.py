"""Draw the algorithms' predicted all-reduce, over size and ranks, on a mesh and on a switch.

python scripts/studies/algorithms_by_size.py docs/figures/algorithms_by_size.png
"""

import sys
from functools import partial
from pathlib import Path

import mc2emu
from mc2emu.cli.figures._comparison import TIME_KEY, draw_curve_panel, legend_keys
from mc2emu.cli.figures._points import draw_points
from mc2emu.cli.figures._style import drawing

MACHINES = {"atlas-a2": "a mesh of 8", "atlas-a3-aiv": "a switch of 16"}
ALGORITHMS = ["fullmesh", "doublering", "switchwing"]
KIB = [2**power for power in range(4, 20)]
# A row is one KiB.
compare = partial(
    mc2emu.compare, "all_reduce", n=512, formats="bf16", algorithms=ALGORITHMS, error_rows=1
)

with drawing(Path(sys.argv[1])) as figure:
    figure.set_size_inches(10.5, 6.4)
    figure.suptitle("Predicted all-reduce in bfloat16, on the engine that each size gets")
    columns, panels = figure.subplots(2, 2, sharey="row").T, {}
    for (machine, links), (by_size, by_ranks) in zip(MACHINES.items(), columns, strict=True):
        rows = compare(m=KIB, machine=machine)
        points = draw_curve_panel(by_size, rows, "m", TIME_KEY)
        panels[by_size] = [point for point in points if point.x in KIB[::3]]
        by_size.set(title=f"{machine}: {links} in each server", xlabel="KiB, on 8 ranks")
        rows = compare(m=1 << 16, ranks=[2, 4, 8, 16, 32, 64], machine=machine)
        panels[by_ranks] = draw_curve_panel(by_ranks, rows, "ranks", TIME_KEY)
        by_ranks.set(xlabel="ranks, with 64 MiB")
    figure.legend(handles=legend_keys(rows), loc="outside right center")
    draw_points(figure, panels, size=4.5)
