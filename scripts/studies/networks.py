"""Draw a quantized all-reduce from 8 to 768 dies: on a supernode, over RoCE, and on a torus.

python scripts/studies/networks.py docs/figures/networks.png [MOST_DIES]
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import mc2emu
from mc2emu.cli.figures._style import TIME, colour_of, drawing, key, linear_ticks, log_ticks
from mc2emu.machines._files import parse_machine

SHAPE, SAMPLE = (6144, 6144), (6, 16384)  # 72 MiB in bfloat16, and rows of 128 int8 groups
SIDES = {8: (2, 2, 2), 32: (2, 4, 4), 64: (4, 4, 4), 256: (4, 8, 8), 768: (8, 8, 12)}
DIES = [dies for dies in SIDES if dies <= int([*sys.argv, "768"][2])]
LEVELS, RING = "by levels", "on one ring"
SCHEMES = [("bfloat16", LEVELS), ("int8", LEVELS), ("int8", RING)]


def supernode(dies: int) -> tuple[Any, str]:
    return "atlas-a3", "hierarchical:ranks_per_server=auto:between=nhr"


def roce(dies: int) -> tuple[Any, str]:
    return "atlas-a2", "pipeline"


def torus(dies: int) -> tuple[Any, str]:
    """Atlas A2's dies and links, six to a die, with a ring along each dimension in turn."""
    _, middle, last = sides = SIDES[dies]
    layout: dict[str, Any] = {"dimensions": sides, "ranks_per_server": dies, "auto": ()}
    machine = replace(parse_machine("atlas-a2"), name="torus", topology="torus", **layout)
    upper = f"between=doublering:servers_per_supernode={middle}:across=doublering"
    return machine, f"hierarchical:ranks_per_server={last}:within=doublering:{upper}"


NETWORKS = {
    "Atlas A3's supernode: a mesh, then NHR": supernode,
    "Atlas A2 over RoCE: the pipeline": roce,
    "A torus of A2's links: rings by dimension": torus,
}


def measured(dies: int, machine: Any, algorithm: str, format: str) -> tuple[float, float]:
    """Return the predicted time, and the measured SQNR on a smaller tensor."""
    options: dict[str, Any] = {"algorithm": algorithm, "format": format, "gather_format": format}
    call: dict[str, Any] = {"ranks": dies, "machine": machine}
    us = mc2emu.predict_collective("all_reduce", shape=SHAPE, **call, **options).time_us
    [row] = mc2emu.compare("all_reduce", shape=SAMPLE, schemes={"x": options}, baseline="x", **call)
    return us, row["median_row_sqnr_db"]


with drawing(Path(sys.argv[1])) as figure:
    figure.set_size_inches(10.5, 6)
    figure.suptitle("An all-reduce of 72 MiB of bfloat16. No measurement backs its time in int8")
    columns, keys = figure.subplots(2, 3, sharex=True, sharey="row").T, {}
    for (title, network), (above, below) in zip(NETWORKS.items(), columns, strict=True):
        for format, way in SCHEMES:
            runs = ((dies, *network(dies)) for dies in DIES)
            points = [measured(n, m, x if way == LEVELS else "ring", format) for n, m, x in runs]
            style: dict[str, Any] = {"color": colour_of(format), "ls": "-", "marker": "o"}
            style |= {"ls": "--", "marker": "^"} if way == RING else {}
            for axes, values in zip((above, below), np.transpose(points), strict=True):
                axes.plot(DIES, values, **style)
            keys[format, way] = key(f"{format} {way}", **style)
        above.set(title=title, xscale="log", yscale="log")
        below.set_xlabel("dies")
        for axes in above, below:
            log_ticks(axes.xaxis, DIES)
        log_ticks(above.yaxis)
        linear_ticks(below.yaxis)
    for axes, label in zip(columns[0], (TIME, "measured SQNR (dB)"), strict=True):
        axes.set_ylabel(label)
    figure.legend(handles=[*keys.values()], loc="outside lower center", ncols=len(keys))
