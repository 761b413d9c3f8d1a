"""Fits a machine's constants to measured times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from mc2emu._extras import require_extra
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._format import Format
from mc2emu.fused._call import Fused
from mc2emu.machines._machine import CONSTANTS, Machine
from mc2emu.machines._rules import described
from mc2emu.machines._scope import CallFacts, scopes_around
from mc2emu.timing._cube_time import Product, multiply
from mc2emu.timing._fused_time import Pricer
from mc2emu.timing._predict import launched_stages
from mc2emu.timing._search import best_cut
from mc2emu.timing._stages import duration

FOLDS = 5
# A row that is further off than this counts less and less, as real tables have outliers.
_TYPICAL_ERROR = 0.05
# Doubling a constant costs as much as a typical error in one row, so one that the rows do not
# determine stays where it was. Rows that fit better than is typical weigh up to five times more.
_STIFFNESS = 0.07
_FURTHEST = np.log(1000)
# A matmul by itself is often another kernel than the one within the fused operator.
_MATMUL_BESIDE_FUSED = 0.4
_ROUNDS = 3
# The rows determine a constant if they leave at most this share of its prior uncertainty.
_DETERMINED = 0.125
_UPPER_LIMITS = {constant.name: constant.metadata["most"] for constant in CONSTANTS}


class BareMatmul(NamedTuple):
    """A matmul on one NPU."""

    m: int
    product: Product


class Measurement(NamedTuple):
    """A call and how long it took. A fused one was tiled as well as can be, unless `tiled`."""

    op: str
    call: BareMatmul | Collective | Fused
    time_us: float
    source: DType | None = None
    tiled: bool = False


class Calibration(NamedTuple):
    """A fitted machine, and for each measurement a prediction's relative error."""

    machine: Machine
    fitted: list[str]
    undetermined: list[str]  # these may have moved too, where only their joint effect is known
    before: Array
    after: Array
    left_out: Array | None  # by a fit that saw nothing of that shape; None if there are too few


def calibrate(rows: Sequence[Measurement], start: Machine, tick: Callable[[], None]) -> Calibration:
    """Fit all rows, and then all but a fifth of the shapes at a time. Each fit ends in a tick."""
    start = replace(start, **{n: min(getattr(start, n), most) for n, most in _UPPER_LIMITS.items()})
    machine, fitted = (fit := _Fit(rows, start)).machine, fit.determined()
    tick()
    shapes = {shape: index for index, shape in enumerate(dict.fromkeys(map(_shape, rows)))}
    folds = np.array([shapes[_shape(row)] % FOLDS for row in rows])
    left_out = None
    if len(shapes) >= FOLDS:
        left_out = np.zeros(len(rows))
        for fold in range(FOLDS):
            seen, unseen = (list(compress(rows, x)) for x in (folds != fold, folds == fold))
            left_out[folds == fold] = _errors(unseen, _Fit(seen, start).machine)
            tick()

    calls = (described(row.call) for row in rows if not isinstance(row.call, BareMatmul))
    # A table gives a collective's size, but not the length of its rows.
    sized = (
        CallFacts(op, {name: v for name, v in facts.items() if name != "h"}) for op, facts in calls
    )
    machine = replace(machine, measured=scopes_around(sized))
    moved = [name for name in _UPPER_LIMITS if getattr(machine, name) != getattr(start, name)]
    undetermined = [name for name in dict.fromkeys([*fit.names, *moved]) if name not in fitted]
    return Calibration(
        machine, fitted, undetermined, _errors(rows, start), _errors(rows, machine), left_out
    )


class _Fit:
    """Robust least squares, over the logarithms of the times and of the constants' changes."""

    def __init__(self, rows: Sequence[Measurement], start: Machine) -> None:
        require_extra("scipy", "fit", "calibrate")
        self.names, self._start = _free(rows, start), start
        self._origin = np.array([getattr(start, name) for name in self.names], float)
        self._most = np.array([_UPPER_LIMITS[name] for name in self.names])
        self._measured = np.array([row.time_us for row in rows])
        any_fused = any(isinstance(row.call, Fused) for row in rows)
        self._weights = [
            _MATMUL_BESIDE_FUSED if any_fused and isinstance(r.call, BareMatmul) else 1
            for r in rows
        ]

        # The best tiling depends on the constants, so planning and fitting take turns.
        self._logs, self._stiffness = np.zeros(len(self.names)), _STIFFNESS
        for _ in range(_ROUNDS):
            self._timers = [_timer(row, self._machine_at(self._logs)) for row in rows]
            previous, self._logs = self._logs, self._search(self._logs)
            if np.allclose(self._logs, previous, atol=0.01):
                break
            noise = 2 * np.median(np.abs(self._misfit(self._logs))) / _TYPICAL_ERROR
            self._stiffness = _STIFFNESS * np.clip(noise, 0.2, 1)
        self.machine = self._machine_at(self._logs, digits=4)

    def determined(self) -> list[str]:
        """Name the constants that no others can stand in for, and that the rows bound both ways."""
        here, step, slopes = self._misfit(self._logs), 0.2, []
        for unit in np.eye(len(self.names)):
            sides = ((self._misfit(self._logs + x * unit) - here) / x for x in (step, -step))
            slopes.append(min(sides, key=np.linalg.norm) / self._stiffness)
        jacobian = np.reshape(slopes, (len(slopes), len(here)))
        # Latencies add, so a small one may stand in for a large one by growing many times over.
        prior = np.diag([1 / 16 if name.endswith("_us") else 1.0 for name in self.names])
        variances = np.diag(np.linalg.inv(jacobian @ jacobian.T + prior))
        return list(compress(self.names, variances < _DETERMINED**2))

    def _search(self, logs: Array) -> Array:
        """Descend, and again from where each constant that has no effect there begins to have one.

        A time is often the larger of two terms, and the smaller has no slope to follow.
        """
        best = self._descend(logs)
        for unit in np.eye(len(logs)):
            here = self._misfit(best.x)
            moves = (sign * power * np.log(2) * unit for power in (1, 2, 4, 6) for sign in (-1, 1))
            felt = (move for move in moves if not np.allclose(self._misfit(best.x + move), here))
            if not (best.jac[: len(here)] @ unit).any() and (move := next(felt, None)) is not None:
                best = min(best, self._descend(best.x + move), key=lambda result: result.cost)
        found: Array = best.x
        return found

    def _descend(self, logs: Array) -> Any:
        from scipy.optimize import least_squares

        highest = np.minimum(np.log(self._most / self._origin), _FURTHEST)
        # A chip that beats the start's peak has a higher one; _machine_at moves that to the clock.
        highest[np.equal(self.names, "cube_efficiency")] = _FURTHEST
        return least_squares(
            lambda x: np.concatenate([self._misfit(x), self._stiffness * x]),
            np.clip(logs, -_FURTHEST, highest),
            bounds=(-_FURTHEST, highest),
            method="dogbox",
            loss="soft_l1",
            f_scale=_TYPICAL_ERROR,
            ftol=1e-3,
            max_nfev=30,
        )

    def _misfit(self, logs: Array) -> Array:
        machine = self._machine_at(logs)
        predicted = np.maximum([timer(machine) for timer in self._timers], 1e-9)
        misfit: Array = np.log(predicted / self._measured) * self._weights
        return misfit

    def _machine_at(self, logs: Array, digits: int = 17) -> Machine:
        values = dict(zip(self.names, self._origin * np.exp(logs), strict=True))
        if values.get("cube_efficiency", 0) > 1:
            values["clock_ghz"] = self._start.clock_ghz * values["cube_efficiency"]
        within = {n: float(f"{min(x, _UPPER_LIMITS[n]):.{digits}g}") for n, x in values.items()}
        return replace(self._start, **within)  # type: ignore[arg-type]


def _free(rows: Sequence[Measurement], start: Machine) -> list[str]:
    """Select the constants that such measurements depend on. One that is 0 stays so."""
    kinds = set()
    for call in (row.call for row in rows):
        if isinstance(call, BareMatmul):
            kinds.add("matmul")
            continue
        kinds |= {"matmul", "fused"} if isinstance(call, Fused) else {"collective"}
        turn = call.turn if isinstance(call, Fused) else call
        if isinstance(turn.payload, Format):
            kinds.add("quantized")
        if turn.ranks > start.ranks_per_server:
            kinds.add("network")
    return [
        c.name for c in CONSTANTS if c.metadata["fitted_by"] in kinds and getattr(start, c.name)
    ]


def _timer(row: Measurement, tiled_for: Machine) -> Callable[[Machine], float]:
    call = row.call
    if isinstance(call, BareMatmul):
        return lambda machine: machine.launch_us + multiply(call.product, [call.m], machine).us
    if isinstance(call, Collective):
        return lambda machine: duration(launched_stages(call, machine, row.source))
    jobs = (call if row.tiled else replace(call, cut=best_cut(call, tiled_for))).jobs()
    return lambda machine: machine.launch_us + Pricer(call, machine).span(jobs)


def _errors(rows: Sequence[Measurement], machine: Machine) -> Array:
    return np.array([_timer(row, machine)(machine) / row.time_us - 1 for row in rows])


def _shape(row: Measurement) -> object:
    """What a fused operator has in common with its matmul, so that they are left out together."""
    call = row.call
    if isinstance(call, Collective):
        return call.op, call.whole_shape
    if isinstance(call, BareMatmul):
        return call.m, call.product.k, call.product.n
    return call.problem.multiplied_rows, call.problem.k, call.problem.n
