"""An MLP that ran on an NPU, and the largest and smallest value of each of its tensors.

The values are from msprobe's dumps in the history of Ascend/msinsight (Mulan PSL v2). The inputs
were generated again from the seed of that run.
"""

import csv
from pathlib import Path

import numpy as np

DATA = Path(__file__).with_name("data")


def inputs():
    return dict(np.load(DATA / "mlp_inputs.npz"))


def measured(operands):
    with (DATA / "mlp_expected.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["operands"] == operands]
    return {(row["tensor"], end): float(row[end]) for row in rows for end in ("max", "min")}


def extremes(tensors):
    ends = "max", "min"
    return {(name, end): getattr(x, end)().item() for name, x in tensors.items() for end in ends}
