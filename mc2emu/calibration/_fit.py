"""Robust least squares, over the logarithms of the times and of the constants' changes.

Predicting is slow, but a time is nearly a sum of terms, each proportional to one cost or to the
inverse of one rate. So the search runs the predictor only to measure those terms, and then solves
on their sum.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from mc2emu._extras import require_extra
from mc2emu.calibration._measurement import Measurement
from mc2emu.formats._dtypes import Array
from mc2emu.machines._machine import Machine, about, constants_of, with_constants

# The scale of the robust loss: larger errors are down-weighted, as real tables have outliers.
_TYPICAL_ERROR = 0.05
# Doubling a constant costs as much as a typical error in one row, so a constant that the rows do
# not determine keeps its value. If the rows fit well, this weight drops to as little as a fifth.
_REGULARIZATION = 0.07
_MAX_LOG_CHANGE = np.log(1000)
# A file's host overhead has no known starting value, so it is regularized much less.
_HOST_PRIOR_WEIGHT = 0.1
# These have nearly the same effect as the link rate. They are regularized more, so that they change
# only if the link rate cannot explain the rows.
_CORRECTIONS = "link_share", "reduce_gb_per_s", "stage_us_per_mb", "copy_us_per_mb"
_CORRECTION_PRIOR_WEIGHT = 12
# The weight of standalone matmuls among fused rows: they often run a different kernel.
_MATMUL_WEIGHT = 0.4
_ROUNDS, _STEPS = 3, 12
# A search ends when a step would save less than this for each row.
_TOLERANCE = 2e-4
# The rows determine a constant if they leave at most this share of its prior uncertainty.
_DETERMINED = 0.125


class _Terms(NamedTuple):
    """The predicted times at a point, and the part of each that each unknown accounts for."""

    logs: Array
    times: Array
    parts: Array  # rows by unknowns

    def at(self, logs: Array) -> tuple[Array, Array]:
        """Extrapolate the times and the parts to another point."""
        parts = self.parts * np.exp(logs - self.logs)
        return np.maximum(self.times + (parts - self.parts).sum(1), self.times / 1000), parts


class Fit:
    """Fits the constants that the rows may adjust, or `only` some. A constant of 0 stays 0.

    The unknowns are the logarithms of how much slower each constant is than at the start, followed
    by the logarithms of each file's host overhead.
    """

    def __init__(
        self, rows: Sequence[Measurement], start: Machine, only: Collection[str] | None = None
    ) -> None:
        require_extra("scipy", "fit", "calibrate")
        self._rows, self._start = rows, start
        self._measured = np.array([row.time_us for row in rows])
        values, used = constants_of(start), [set(row.constants(start)) for row in rows]
        free = set[str]().union(*used) if only is None else only
        self.names = [name for name, value in values.items() if value and name in free]
        # A constant fitted for one row may affect other rows, unless their engine overrides it.
        self._acts = np.array([[self._may_act(n, own) for n in self.names] for own in used], bool)
        self._origin = np.array([values[name] for name in self.names], float)
        self._signs = np.array([1 if about(name)["cost"] else -1 for name in self.names])

        self._files = list(dict.fromkeys(row.host_clock for row in rows if row.host_clock))
        clocks = np.array([[row.host_clock == f for f in self._files] for row in rows], bool)
        self._hosts = clocks * [self._measured[own].min() / 2 for own in clocks.T]
        matmul = _MATMUL_WEIGHT if any(row.graph.overlaps for row in rows) else 1
        self._weights = np.array([1 if r.graph.collectives else matmul for r in rows])
        corrects = [only is None and name.rpartition(".")[2] in _CORRECTIONS for name in self.names]
        self._prior_weights = np.append(
            np.where(corrects, _CORRECTION_PRIOR_WEIGHT, 1), [_HOST_PRIOR_WEIGHT] * len(self._files)
        )
        self._regularization = _REGULARIZATION
        self._bounds = self._limits()
        self._best = self._solve()

    def machine(self, logs: Array | None = None, digits: int = 4) -> Machine:
        """Return the machine at a point, by default the best."""
        own = (self._best.logs if logs is None else logs)[: len(self.names)]
        values = dict(zip(self.names, self._origin * np.exp(self._signs * own), strict=True))
        if values.get("cube_efficiency", 0) > 1:  # a chip that beats the start's peak
            values["clock_ghz"] = self._start.clock_ghz * values["cube_efficiency"]
        within = {n: float(f"{min(x, about(n)['most']):.{digits}g}") for n, x in values.items()}
        return with_constants(self._start, within)

    def host_us(self, logs: Array | None = None) -> dict[str, float]:
        """Return each file's host overhead at a point, by default the best."""
        own = (self._best.logs if logs is None else logs)[len(self.names) :]
        return dict(zip(self._files, (self._hosts.max(0) * np.exp(own)).tolist(), strict=True))

    def refit_without(self, unseen: Array) -> Array:
        """Return the best point when the rows in the mask `unseen` are left out."""
        return self._minimum(self._best, weights=self._weights * ~unseen)

    def determined(self) -> list[str]:
        """List the constants that the rows bound from both sides, independently of the others."""
        up, down = (
            self._terms(self._best.logs, step).parts * (self._weights / self._best.times)[:, None]
            for step in (0.2, -0.2)
        )
        weaker = np.linalg.norm(up, axis=0) < np.linalg.norm(down, axis=0)
        slopes = np.where(weaker, up, down) / self._regularization
        # Latencies add, so a small one can replace a large one by growing: give them a wider prior.
        loose = [name.endswith("_us") for name in self.names] + [True] * len(self._files)
        prior = self._prior_weights / np.where(loose, 4, 1)
        held, free = (
            np.diag(np.linalg.inv(slopes.T @ slopes + np.diag(own**2)))
            for own in (prior, np.minimum(prior, 1))
        )
        return list(compress(self.names, np.where(prior > 1, free, held) < _DETERMINED**2))

    @staticmethod
    def _may_act(name: str, own: set[str]) -> bool:
        replaced = any(other.endswith(f".{name}") for other in own)
        return name in own or not ("." in name or replaced)

    def _limits(self) -> Array:
        most = [np.inf if name == "cube_efficiency" else about(name)["most"] for name in self.names]
        ends = (
            np.minimum(np.log(most / self._origin), _MAX_LOG_CHANGE),
            np.full(len(most), -_MAX_LOG_CHANGE),
        )
        hosts = np.tile([[-_MAX_LOG_CHANGE], [_MAX_LOG_CHANGE]], len(self._files))
        return np.hstack([np.sort(self._signs * np.array(ends), axis=0), hosts])

    def _solve(self) -> _Terms:
        """Alternate between planning and fitting, as the best tiling depends on the constants."""
        logs = np.zeros(len(self._prior_weights))
        for _ in range(_ROUNDS):
            machine = self.machine(logs, 17)
            self._timers = [row.timer(machine) for row in self._rows]
            best = self._descend(self._terms(logs))
            for index in np.flatnonzero(~best.parts.any(axis=0)).tolist():
                best = self._escape_plateau(best, index)
            previous, logs = logs, best.logs
            if np.allclose(logs, previous, atol=0.01):
                break
            noise = 2 * np.median(np.abs(np.log(best.times / self._measured) * self._weights))
            self._regularization = _REGULARIZATION * np.clip(noise / _TYPICAL_ERROR, 0.2, 1)
        return best

    def _descend(self, here: _Terms) -> _Terms:
        """Step to the extrapolated minimum, and shrink the step whenever the real cost rises."""
        radius = 2.0
        for _ in range(_STEPS):
            logs, cost = self._minimum(here, radius), self._cost_at(here)
            if cost - self._cost_at(here, logs) < _TOLERANCE * len(self._rows):
                break
            if self._cost(logs, times := self._times(logs)) < cost:
                here = self._terms(logs, times=times)
            else:
                radius = np.abs(logs - here.logs).max() / 3
        return here

    def _escape_plateau(self, here: _Terms, index: int) -> _Terms:
        """Try distant values of a constant that has no effect here, and restart from the best.

        A time is often the larger of two terms, and the smaller has no slope to follow.
        """
        least, start = self._cost_at(here) - 10 * _TOLERANCE * len(self._rows), None
        for factor in 1 / 64, 1 / 8, 1 / 2, 2, 4, 16, 64:
            moved = here.logs + np.log(factor) * np.eye(len(here.logs))[index]
            logs = np.clip(moved, *self._bounds)
            if not np.allclose(times := self._times(logs), here.times):
                other = _Terms(logs, times, here.parts.copy())
                other.parts[:, index] = self._part(logs, times, index, 0.02)
                if (cost := self._cost_at(other, self._minimum(other))) < least:
                    least, start = cost, logs
        if start is None:
            return here
        return min(here, self._descend(self._terms(start)), key=self._cost_at)

    def _minimum(self, here: _Terms, radius: float = np.inf, weights: Array | None = None) -> Array:
        from scipy.optimize import least_squares

        scale = self._weights if weights is None else weights
        if not len(here.logs):
            return here.logs
        # SciPy's initial trust radius is the norm of the starting point, so start from all ones.
        shift = here.logs - 1

        def slopes(x: Array) -> Array:
            times, parts = here.at(x + shift)
            penalty = np.diag(self._regularization * self._prior_weights)
            return np.vstack([parts * (scale / times)[:, None], penalty])

        limits = np.clip([here.logs - radius, here.logs + radius], *self._bounds) - shift
        found = least_squares(
            lambda x: self._residuals(x + shift, here.at(x + shift)[0], scale),
            np.clip(1, *limits),
            slopes,
            bounds=limits,
            loss="soft_l1",
            f_scale=_TYPICAL_ERROR,
            ftol=1e-5,
        )
        return np.asarray(found.x + shift)

    def _residuals(self, logs: Array, times: Array, weights: Array) -> Array:
        penalty = self._regularization * self._prior_weights * logs
        return np.concatenate([np.log(times / self._measured) * weights, penalty])

    def _cost(self, logs: Array, times: Array) -> float:
        residuals = self._residuals(logs, times, self._weights) / _TYPICAL_ERROR
        return float(np.sum(np.sqrt(1 + residuals**2) - 1))

    def _cost_at(self, here: _Terms, logs: Array | None = None) -> float:
        logs = here.logs if logs is None else logs
        return self._cost(logs, here.at(logs)[0])

    def _terms(self, logs: Array, step: float = 0.02, times: Array | None = None) -> _Terms:
        times = self._times(logs) if times is None else times
        parts = [self._part(logs, times, index, step) for index in range(len(self.names))]
        hosts = self._hosts * np.exp(logs[len(self.names) :])
        return _Terms(logs, times, np.column_stack([*parts, hosts]))

    def _part(self, logs: Array, times: Array, index: int, step: float) -> Array:
        """Measure one constant's part of the times, by a finite difference within its limits."""
        step *= 1 if self._bounds[0, index] <= logs[index] + step <= self._bounds[1, index] else -1
        acts, part = self._acts[:, index], np.zeros(len(times))
        moved = self._times(logs + step * np.eye(len(logs))[index], acts)
        part[acts] = (moved - times[acts]) / np.expm1(step)
        return part

    def _times(self, logs: Array, rows: Array | None = None) -> Array:
        rows = np.ones(len(self._rows), bool) if rows is None else rows
        machine = self.machine(logs, 17)
        own = np.array([time_on(machine) for time_on in compress(self._timers, rows)])
        times: Array = np.maximum(own, 1e-9) + self._hosts[rows] @ np.exp(logs[len(self.names) :])
        return times
