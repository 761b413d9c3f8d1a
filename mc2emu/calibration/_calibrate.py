"""Fits a machine's constants to measured times, and cross-validates the fit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from mc2emu.calibration._fit import Fit
from mc2emu.calibration._measurement import Measurement
from mc2emu.formats._dtypes import Array
from mc2emu.machines._machine import Machine, about, constants_of, with_constants
from mc2emu.machines._measured import scopes_around

FOLDS = 5
# If host overhead is more than this share of a row's time, the row does not count as calibration.
_MOSTLY_HOST = 2 / 3


class Calibration(NamedTuple):
    """A fitted machine, and each measurement's relative error before and after the fit."""

    machine: Machine
    fitted: list[str]
    undetermined: list[str]  # these may have changed too, but only their joint effect is known
    host_us: dict[str, float]  # the fitted host overhead of each file timed by the host's clock
    before: Array
    after: Array
    left_out: Array | None  # the cross-validated errors; None if there are too few shapes


def calibrate(
    rows: Sequence[Measurement],
    start: Machine,
    tick: Callable[[], None] = lambda: None,
    only: Collection[str] | None = None,
    folds: int = FOLDS,
) -> Calibration:
    """Fit all rows, then cross-validate over `folds` sets of shapes. `tick` follows each fit."""
    origin = {name: min(x, about(name)["most"]) for name, x in constants_of(start).items()}
    fit = Fit(rows, start := with_constants(start, origin), only)
    machine, host_us, fitted = fit.machine(), fit.host_us(), fit.determined()
    after = _errors(rows, machine, host_us)
    tick()
    shapes = {shape: n for n, shape in enumerate(dict.fromkeys(row.shape for row in rows))}
    fold_of = np.array([shapes[row.shape] % folds for row in rows])
    left_out = None
    if len(shapes) >= folds:
        left_out = np.zeros(len(rows))
        for unseen in (fold_of == fold for fold in range(folds)):
            logs = fit.refit_without(unseen)
            left_out[unseen] = _errors(
                [*compress(rows, unseen)], fit.machine(logs), fit.host_us(logs)
            )
            tick()

    covered = []
    for row, error in zip(rows, after if left_out is None else left_out, strict=True):
        share = host_us.get(row.host_clock or "", 0) / row.time_us
        if share <= _MOSTLY_HOST:
            covered.append((row.call.measured_facts(), error / (1 - share)))
    machine = replace(machine, measured=scopes_around(covered))
    moved = [name for name, value in constants_of(machine).items() if value != origin[name]]
    undetermined = [name for name in dict.fromkeys([*fit.names, *moved]) if name not in fitted]
    before = _errors(rows, start, host_us)
    return Calibration(machine, fitted, undetermined, host_us, before, after, left_out)


def _errors(rows: Sequence[Measurement], machine: Machine, host_us: Mapping[str, float]) -> Array:
    predicted = [row.timer(machine)(machine) + host_us.get(row.host_clock or "", 0) for row in rows]
    return np.divide(predicted, [row.time_us for row in rows]) - 1
