"""Fits a machine's constants to measured times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from mc2emu._extras import require_extra
from mc2emu.collectives._collective import Collective
from mc2emu.collectives._fused import Fused
from mc2emu.collectives._jobs import jobs_of
from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._format import Format
from mc2emu.machines._machine import CONSTANTS, Machine
from mc2emu.machines._scope import Call, scopes_around
from mc2emu.timing._cube_time import Product, multiply
from mc2emu.timing._fused_time import Pricer
from mc2emu.timing._predict import launched_stages
from mc2emu.timing._search import best_cut
from mc2emu.timing._stages import duration
from mc2emu.timing._verdicts import described

FOLDS = 5
# A row that is further off than this counts less and less, as real tables have outliers.
_TYPICAL_ERROR = 0.05
# Doubling a constant costs as much as an error of 5% in one row. So one that the rows cannot tell
# stays where it was.
_STIFFNESS = 0.07
_FURTHEST = np.log(1000)
# A matmul by itself is often another kernel than the one within the fused operator.
_MATMUL_BESIDE_FUSED = 0.4
_ROUNDS = 3


class Matmul(NamedTuple):
    """A matmul on one NPU."""

    m: int
    product: Product


class Measurement(NamedTuple):
    """A call and how long it took. A fused one was tiled as well as can be, unless `tiled`."""

    op: str
    call: Matmul | Collective | Fused
    time_us: float
    source: DType | None = None
    tiled: bool = False


class Calibration(NamedTuple):
    """A fitted machine, and for each measurement a prediction's relative error."""

    machine: Machine
    fitted: list[str]
    before: Array
    after: Array
    left_out: Array | None  # by a fit that saw nothing of that shape; None if there are too few


def calibrate(rows: Sequence[Measurement], start: Machine, tick: Callable[[], None]) -> Calibration:
    """Fit all rows, and then all but a fifth of the shapes at a time. Each fit ends in a tick."""
    machine = _fit(rows, start)
    tick()
    shapes = {shape: index for index, shape in enumerate(dict.fromkeys(map(_shape, rows)))}
    folds = np.array([shapes[_shape(row)] % FOLDS for row in rows])
    left_out = None
    if len(shapes) >= FOLDS:
        left_out = np.zeros(len(rows))
        for fold in range(FOLDS):
            seen, unseen = (list(compress(rows, x)) for x in (folds != fold, folds == fold))
            left_out[folds == fold] = _errors(unseen, _fit(seen, start))
            tick()

    calls = (described(row.call) for row in rows if not isinstance(row.call, Matmul))
    # A table gives a collective's size, but not the length of its rows.
    sized = (Call(op, {name: v for name, v in facts.items() if name != "h"}) for op, facts in calls)
    machine = replace(machine, measured=scopes_around(sized))
    return Calibration(
        machine, _free(rows, start), _errors(rows, start), _errors(rows, machine), left_out
    )


def _fit(rows: Sequence[Measurement], start: Machine) -> Machine:
    require_extra("scipy", "fit", "calibrate")
    from scipy.optimize import least_squares

    names = _free(rows, start)
    origin = np.array([getattr(start, name) for name in names], float)
    measured = np.array([row.time_us for row in rows])
    any_fused = any(isinstance(row.call, Fused) for row in rows)
    weights = [_MATMUL_BESIDE_FUSED if any_fused and row.op == "matmul" else 1 for row in rows]

    def machine_at(logs: Array, digits: int = 17) -> Machine:
        values = [float(f"{value:.{digits}g}") for value in origin * np.exp(logs)]
        return replace(start, **dict(zip(names, values, strict=True)))  # type: ignore[arg-type]

    def residuals(timers: list[Callable[[Machine], float]], logs: Array) -> Array:
        machine = machine_at(logs)
        predicted = np.maximum([timer(machine) for timer in timers], 1e-9)
        return np.concatenate([np.log(predicted / measured) * weights, _STIFFNESS * logs])

    # The best tiling depends on the constants, so planning and fitting take turns.
    logs = np.zeros(len(names))
    for _ in range(_ROUNDS):
        timers = [_timer(row, machine_at(logs)) for row in rows]
        previous = logs
        logs = least_squares(
            partial(residuals, timers),
            previous,
            bounds=(-_FURTHEST, _FURTHEST),
            method="dogbox",
            loss="soft_l1",
            f_scale=_TYPICAL_ERROR,
            ftol=1e-3,
            max_nfev=30,
        ).x
        if np.allclose(logs, previous, atol=0.01):
            break
    return machine_at(logs, digits=4)


def _free(rows: Sequence[Measurement], start: Machine) -> list[str]:
    """Name the constants that such rows can tell. One that is 0 stays so."""
    kinds = set()
    for call in (row.call for row in rows):
        if isinstance(call, Matmul):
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
    if isinstance(call, Matmul):
        return lambda machine: machine.launch_us + multiply(call.product, [call.m], machine).us
    if isinstance(call, Collective):
        return lambda machine: duration(launched_stages(call, machine, row.source))
    jobs = jobs_of(call if row.tiled else replace(call, cut=best_cut(call, tiled_for)), 0)
    return lambda machine: machine.launch_us + Pricer(call, machine).span(jobs)


def _errors(rows: Sequence[Measurement], machine: Machine) -> Array:
    return np.array([_timer(row, machine)(machine) / row.time_us - 1 for row in rows])


def _shape(row: Measurement) -> object:
    """What a fused operator has in common with its matmul, so that they are left out together."""
    call = row.call
    if isinstance(call, Collective):
        return call.op, call.whole_shape
    if isinstance(call, Matmul):
        return call.m, call.product.k, call.product.n
    problem = call.problem
    gathered = problem.ranks if problem.collective == "all_gather" else 1
    return problem.m * gathered, problem.k, problem.n
