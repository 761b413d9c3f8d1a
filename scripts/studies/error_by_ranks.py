"""Draw the measured error of an all-reduce against the number of ranks, by format and algorithm.

python scripts/studies/error_by_ranks.py docs/figures/error_by_ranks.png
"""

import sys

from matplotlib.figure import Figure

import mc2emu

ALGORITHMS = {"fullmesh": "s-", "doublering": "o-", "switchwing": "^--"}
FORMATS = ["bfloat16", "int8", "mxfp8_e4m3", "mxfp4_e2m1"]
RANKS = [2, 4, 8, 16, 32]

rows = mc2emu.compare(
    "all_reduce", shape=(64, 1024), ranks=RANKS, algorithms=ALGORITHMS, formats=FORMATS
)
figure = Figure(figsize=(10, 3.6), layout="constrained")
figure.suptitle("Measured error of an all-reduce of standard normal values")
figure.supylabel("SQNR of the median row (dB)", fontsize=10)
for format, axes in zip(FORMATS, figure.subplots(1, len(FORMATS), sharey=True), strict=True):
    for algorithm, style in ALGORITHMS.items():
        own = (row for row in rows if (row["format"], row["algorithm"]) == (format, algorithm))
        axes.plot(list(map(str, RANKS)), [r["median_row_sqnr_db"] for r in own], style, ms=4)
    axes.set(title=format, xlabel="ranks")
    axes.grid(alpha=0.3)
axes.legend(ALGORITHMS)
figure.savefig(sys.argv[1])
