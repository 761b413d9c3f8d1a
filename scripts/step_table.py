"""Fits what a running model adds to its kernels and calls, for refit.py."""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from mc2emu.formats._dtypes import Array
from mc2emu.step._layout import Layout
from mc2emu.step._model import read_model
from mc2emu.step._row import StepTask
from mc2emu.step._steps import step_task, time_steps

Cells = dict[str, str]
START = {"gap_us": 1, "wait_us": 2}
# By a part of the chip's name. The first is an Atlas A3 with fewer and slower cores.
_MACHINES = {
    "560T": 'base = "atlas-a3"\ncube_cores = 20\nclock_ghz = 1.7\nvector_gops = 4352',
    "A3": 'base = "atlas-a3"',
    "A2": 'base = "ascend-910b2"',
}
_TYPICAL_ERROR, _REGULARIZATION = 0.1, 0.07


def fit_steps(folder: Path) -> dict[str, float]:
    """Return the constants, and print each step's error, also when it is left out of the fit."""
    table = csv.DictReader((folder / "steps.csv").read_text().splitlines())
    rows = [row for row in table if row["phase"] != "training"]
    with tempfile.TemporaryDirectory() as scratch:
        tasks = [task for row in rows for task in _tasks(row, folder, Path(scratch))]
        timed: Any = time_steps(tasks)
    # A time is the sum of a part with neither constant, and a part for each.
    times = np.array([row["time_us"] / 1000 for row in timed]).reshape(len(rows), -1)
    alone, parts = times[:, 0], times[:, 1:] - times[:, :1]
    measured = np.array([float(row["time_ms"]) for row in rows])
    used = np.array([row["note"] != "host-bound" and not _is_doubtful(row) for row in rows])

    def fitted(mask: Array) -> Array:
        def residuals(logs: Array) -> Array:
            errors = np.log((alone + parts @ np.exp(logs)) / measured)
            return np.append(errors[mask], _REGULARIZATION * logs)

        found = least_squares(residuals, [0] * len(START), loss="soft_l1", f_scale=_TYPICAL_ERROR)
        return np.asarray(np.exp(found.x))

    print("\n| Step | Measured | Kernels and calls alone | Predicted | Left out | The vendor's |")
    best = alone + parts @ fitted(used)
    for at, row in enumerate(rows):
        ms = alone[at] + parts[at] @ fitted(used & (np.arange(len(rows)) != at))
        theirs = row["tensorcast_ms"] and f"{float(row['tensorcast_ms']) / measured[at] - 1:+.0%}"
        name = ", ".join(row[key] for key in ("model", "phase", "chip", "batch"))
        figures = f"{measured[at]:.1f} | {alone[at]:.1f} | {best[at]:.1f}"
        print(f"| {name} | {figures} | {ms / measured[at] - 1:+.0%} | {theirs} |")
    return {
        name: float(f"{START[name] * x:.3g}") for name, x in zip(START, fitted(used), strict=True)
    }


def _is_doubtful(row: Cells) -> bool:
    """The batch of one capture is not confirmed."""
    return (row["source"], row["batch"]) == ("Horacehxw", "32")


def _tasks(row: Cells, folder: Path, scratch: Path) -> Iterator[StepTask]:
    """Yield a step with neither constant, and then with each alone."""
    model = read_model(folder / "models" / f"{row['model']}.json")
    tp, dp, ep, batch, *lengths = (
        int(row[x]) for x in ("tp", "dp", "ep", "batch", "q_len", "context")
    )
    weights = "w8a8" if row["weights"].startswith("w8a8") else "bf16"
    layout = Layout(tp, dp, ep, -(-batch // dp), lengths[0], lengths[1], weights)
    chip = next(name for name in _MACHINES if name in row["chip"])
    for name in "", *START:
        values = [f"{key} = {value * (key == name)}" for key, value in START.items()]
        lines = _MACHINES[chip], *values, "[engines.aiv_moe]", "wait_us = 0"
        (path := scratch / f"{chip}-{name}.toml").write_text("\n".join(lines))
        yield step_task(model, layout, str(path), drafts=int(row["mtp"]))
