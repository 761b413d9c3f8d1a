"""Draw a fused operator's predicted time against its tile height, beside the planner's choice.

python scripts/studies/time_by_tile.py docs/figures/time_by_tile.png
"""

import sys
from functools import partial

from matplotlib.figure import Figure

import mc2emu

# A 70B model's MLP on 8 ranks, for 8,192 tokens: m, k, n, and the rows that are cut into turns.
LAYERS = {
    "all_gather_matmul": (1024, 8192, 3584, 1024),
    "matmul_reduce_scatter": (8192, 3584, 8192, 1024),
    "matmul_all_reduce": (8192, 3584, 8192, 8192),
}

figure = Figure(figsize=(10, 3.6), layout="constrained")
figure.suptitle("Predicted time on 8 ranks of atlas-a2, in bfloat16; uncalibrated on that chip")
figure.supylabel("us", fontsize=10)
panels = figure.subplots(1, len(LAYERS), sharey=True)
for (op, (m, k, n, rows)), axes in zip(LAYERS.items(), panels, strict=True):
    plan = partial(mc2emu.plan, op, m=m, k=k, n=n, ranks=8, dtype="bfloat16")
    heights = range(64, rows + 1, 64)
    axes.semilogx(heights, [mc2emu.predict_fused(plan(tile_m=t)).time_us for t in heights], ".-")
    best = mc2emu.predict_fused(plan())
    axes.axhline(best.time_us, color="C2")
    axes.axhline(best.unfused_us, color="black", linestyle="--")
    axes.set(title=f"{op}\nm {m}, k {k}, n {n}", xlabel="tile_m")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
axes.legend(["even turns", "planned", "unfused"], loc="upper center")
figure.savefig(sys.argv[1])
