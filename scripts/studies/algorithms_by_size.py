"""Draw the three algorithms' predicted all-reduce, over size and ranks, on a mesh and on a switch.

python scripts/studies/algorithms_by_size.py docs/figures/algorithms_by_size.png
"""

import sys

from matplotlib.figure import Figure

import mc2emu

MACHINES = {"atlas-a2": "a mesh of 8", "atlas-a3": "a switch of 16"}
MIB = [2.0**power for power in range(-6, 10)]
RANKS = [2, 4, 8, 16, 32, 64]


def time_us(machine: str, algorithm: str, mib: float, ranks: int) -> float:
    shape = int(mib * 2**20) // 2
    return mc2emu.predict_collective(
        "all_reduce", shape=shape, format="bf16", ranks=ranks, machine=machine, algorithm=algorithm
    ).time_us


figure = Figure(figsize=(9, 6), layout="constrained")
figure.suptitle("Predicted all-reduce in bfloat16, on the engine that each size gets")
columns = figure.subplots(2, 2, sharey="row").T
for (machine, links), (by_size, by_ranks) in zip(MACHINES.items(), columns, strict=True):
    for algorithm, style in ("fullmesh", "s-"), ("doublering", "o-"), ("switchwing", "^--"):
        by_size.loglog(MIB, [time_us(machine, algorithm, mib, 8) for mib in MIB], style, ms=4)
        times = [time_us(machine, algorithm, 64, ranks) for ranks in RANKS]
        by_ranks.loglog(RANKS, times, style, ms=4, label=algorithm)
    by_size.set(title=f"{machine}: {links} in each server", xlabel="MiB, on 8 ranks", ylabel="us")
    by_ranks.set(xlabel="ranks, with 64 MiB", ylabel="us")
    by_ranks.set_xticks(RANKS, map(str, RANKS))
    by_ranks.set_xticks([], minor=True)
    by_ranks.legend()
figure.savefig(sys.argv[1])
