"""The vendor's estimates of time, in microseconds. They are used only to choose its cut."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mc2emu.formats._layout import ceil_div
from mc2emu.machines._chips import A2, A3, A950
from mc2emu.machines.cutter._input import HostInput

MIB = 2**20


class Curve(NamedTuple):
    """A collective's time as a function of its MiB, and the vendor's inverse of that function."""

    us: Callable[[float], float]
    mib: Callable[[float], float]


def line(slope: float, start: float) -> Curve:
    """Return a straight curve."""
    return Curve(lambda mib: slope * mib + start, lambda us: (us - start) / slope)


def _joined(*parts: tuple[float, float, Curve]) -> Curve:
    """Join curves, each with the MiB and the time up to which it holds."""
    return Curve(
        lambda mib: next(curve for most, _, curve in parts if mib <= most).us(mib),
        lambda us: next(curve for _, most, curve in parts if us <= most).mib(us),
    )


def _flat(mib: float, us: float) -> tuple[float, float, Curve]:
    return mib, us, Curve(lambda _: us, lambda _: mib)


_PARABOLA = Curve(
    lambda mib: -0.9698202 * mib * mib + 27.0622573 * mib + 14.769,
    lambda us: 13.9522034 - math.sqrt(1.03111896 * (203.558059 - us)),
)
CURVES = {
    A2: _joined(
        _flat(1 / 16, 18), (8, 170, _PARABOLA), (math.inf, math.inf, line(13.58491263, 61.508333))
    ),
    A3: _joined(_flat(2, 250), (math.inf, math.inf, line(11.38154641, 248.151561))),
    A950: _joined(
        _flat(0.032, 5.6997),
        # The vendor's inverse divides by zero here, which gives 0 rows on an x86 host.
        (1.371, 9.448, line(2.86702, 5.608)._replace(mib=lambda _: 0)),
        (math.inf, math.inf, line(2.59568, 5.8887)),
    ),
}


def cube_rate(work: HostInput) -> int:
    """Return the multiply-adds of a cube core in a cycle."""
    return 8192 if work.int8_on_910b4 or (work.element == 1 and work.chip is A950) else 4096


def efficiency_by_shape(work: HostInput, slices: int, power: float = 0.7) -> float:
    """Estimate the cube's efficiency from k and from how square the whole product is."""
    rows = work.rows * slices
    side = rows * work.n / (rows + work.n)
    depth, area = min(1.4, (work.k / 1280) ** 0.7), min(1.4, (side / 820) ** power)
    return float(min(0.95, 0.75 * depth * area))


class Blocks:
    """The 128 x 256 blocks of a turn, and the MiB of operands that one round of them reads."""

    def __init__(self, work: HostInput, rows: int, slices: int) -> None:
        self._work, self._slices, cores = work, slices, work.machine.cube_cores
        self._down, self._across = ceil_div(rows, 128) * slices, ceil_div(work.n, 256)
        self._mib = self._mib_of(128 * min(self._down, cores) + 256 * min(self._across, cores))
        # The sizes up to which the L2 cache allows the first and the second efficiency.
        self._limits, self._levels = (128, 192), (0.85, 0.75, 0.65)
        if work.chip is A950:
            self._limits = 80, 128
        elif work.int8_on_910b4:
            self._limits, self._levels = (96, 96), (0.4, 0.4, 0.35)

    def efficiency(self) -> float:
        """Estimate the cube's efficiency from the busy cores and the cache."""
        cores, level = self._work.machine.cube_cores, sum(self._mib > x for x in self._limits)
        return min(self._down * self._across, cores) / cores * self._levels[level]

    def near_cache_limit(self) -> bool:
        """Tell whether one more block of rows would pass the next limit of the cache."""
        cores = self._work.machine.cube_cores
        more = self._mib_of(128 * (min(self._down + self._slices, cores) - min(self._down, cores)))
        limit = next((limit for limit in self._limits if self._mib <= limit), math.inf)
        return self._across > cores and self._mib + more > limit

    def _mib_of(self, rows: int) -> int:
        return rows * self._work.k * self._work.element // MIB


@dataclass
class Estimates:
    """Convert between a number of rows and their time, on the cube and on the links."""

    work: HostInput
    slices: int
    efficiency: float
    curve: Curve
    link_factor: float = 1.0
    newer: bool = False  # whether the Ascend 950's newer heuristics apply

    def cube_us(self, rows: int, slices: int) -> float:
        """Return the time to multiply `rows` rows from each of `slices` slices."""
        return max(rows, self._least_rows) * slices * self._row_us

    def cube_rows(self, us: float) -> int:
        """Return the rows of a turn that the cube multiplies in `us` microseconds."""
        return max(self._least_rows, math.floor(us / (self.slices * self._row_us)))

    def link_us(self, rows: int) -> float:
        """Return the time of the collective for a turn of `rows` rows."""
        return self.link_factor * self.curve.us(rows * self.work.row_bytes / MIB)

    def link_rows(self, us: float) -> int:
        """Return the rows of a turn that the links move in `us` microseconds."""
        mib = self.curve.mib(us if self.newer else us / self.link_factor)
        # The host casts to an unsigned number, so on x86 a negative height becomes a huge one.
        return int(mib * MIB / self.work.row_bytes) % 2**64

    @property
    def _least_rows(self) -> int:
        return 256 if self.newer else 128

    @property
    def _row_us(self) -> float:
        work, ghz = self.work, 1.65 if self.work.chip is A950 else 1.8
        rate = cube_rate(work) * 1024 * ghz * work.machine.cube_cores * self.efficiency
        return max(work.n, 256) * max(work.k, self._least_rows // 2) / rate
