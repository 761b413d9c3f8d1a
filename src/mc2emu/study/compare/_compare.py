"""Algorithms against formats: measured error beside predicted time."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from mc2emu._arguments import whole_number
from mc2emu._limits import ELEMENTS
from mc2emu._operators import COLLECTIVES, FUSED
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.collectives._collective import Collective
from mc2emu.formats._format import EncodingLike, Format
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._call import VENDOR, Fused
from mc2emu.machines._device import knows_cut, with_vendor_cut
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.study.compare._grid import Grid, GridPoint
from mc2emu.study.compare._moe import MOE, MOE_ARGUMENTS, MoeComparison
from mc2emu.study.compare._rows import Row, ranked, verdict_fields
from mc2emu.study.compare._sampler import Sampler
from mc2emu.tiling._turns import even_cut
from mc2emu.timing._predict import predict, predict_unfused, timer, unfused_stages
from mc2emu.timing._prediction import Prediction
from mc2emu.timing._search import best_cut
from mc2emu.timing._stages import duration

Lengths: TypeAlias = int | Iterable[int] | None

COMPARED = [*COLLECTIVES, *FUSED, *MOE]
_MOST_ROWS = 1 << 16  # that a format is given to pay off in


def compare(
    op: str,
    *,
    m: Lengths = None,
    k: Lengths = None,
    n: Lengths = None,
    shape: Sequence[int] | int | None = None,
    ranks: Lengths = None,
    algorithms: str | Algorithm | Iterable[str | Algorithm] | None = None,
    formats: EncodingLike | Iterable[EncodingLike] | None = None,
    machine: MachineLike = "atlas-a2",
    dtype: EncodingLike | None = None,
    input: str | os.PathLike[str] | Sequence[Tensor] | None = None,
    a: str | os.PathLike[str] | Sequence[Tensor] | None = None,
    b: str | os.PathLike[str] | Sequence[Tensor] | None = None,
    tile_m: int | str | Iterable[int | str] | None = None,
    partial_format: EncodingLike | None = None,
    gather_format: EncodingLike | None = None,
    scale_rule: str = "floor",
    error_rows: int = 256,
    seed: int = 0,
    tokens: Lengths = None,
    hidden: int | None = None,
    experts: int | None = None,
    top_k: int | None = None,
    skew: float | None = None,
    expert_ids: str | os.PathLike[str] | ArrayLike | None = None,
) -> list[Row]:
    """Return the rows of `mc2emu compare`, as dicts: each problem's in turn, the fastest first.

    `m`, `k`, `n`, `ranks` and `tile_m` are each a number or several; a `tile_m` of "vendor" adds
    the vendor's cut where it is known. A collective's tensor is
    (m, n), or `shape`. Time is predicted at that size, and error is measured on `error_rows` rows:
    of `input` (each rank's tensor or product), of the operands `a` and `b`, or of generated data.
    The other options apply to the quantized formats, and `gather_format="same"` gathers in each.

    The op "moe" gives the rows of dispatch and then those of combine. It takes the arguments from
    `tokens` on, as `predict_moe` does, and has the algorithm "hierarchy" too.

    >>> rows = compare("reduce_scatter", m=8192, ranks=4, machine="ascend-950", error_rows=16)
    >>> [row["format"] for row in rows if row["pareto"]]
    ['int8', 'bfloat16']
    """
    return comparison(**locals()).rows()


def comparison(op: str, **given: Any) -> Comparison | MoeComparison:
    """Check the arguments of `compare`."""
    if op not in COMPARED:
        raise ValueError(f"op must be one of {', '.join(COMPARED)}, got {op!r}")
    return MoeComparison(op, **given) if op in MOE else Comparison(op, **given)


class Comparison:
    """The work of `compare` for a collective or a fused operator."""

    def __init__(self, op: str, **given: Any) -> None:
        for name in MOE_ARGUMENTS:
            if given[name] is not None:
                raise ValueError(f"{name} does not apply to {op}")
        self._machine = parse_machine(given["machine"])
        self.grid = Grid(op, given, self._machine)
        data, self.steps = self.grid.data, len(self.grid.all)
        available = data.rows or max(point.m for point in self.grid.all)
        rows = min(whole_number(given["error_rows"], "error_rows", 1), available)
        self._sampler = Sampler(data, rows, whole_number(given["seed"], "seed", 0))
        self._source = None if isinstance(data.kind, Format) else data.kind
        self._pays_from = cache(self._break_even)
        self._time = cache(self._time_us)

    def rows(self, tick: Callable[[], None] = lambda: None) -> list[Row]:
        """Measure and predict, with a tick after each point."""
        rows = []
        for _, points in itertools.groupby(self.grid.all, lambda point: point[:4]):
            rivals: list[Row] = []
            for point in points:
                rivals += self._rows(point)
                tick()
            rows += ranked(rivals)
        return rows

    def _rows(self, point: GridPoint) -> Iterator[Row]:
        call = self.grid.call(point)
        errors = self._sampler.errors(call)
        turn = call.turn
        tilings = self._tilings()
        if VENDOR in tilings and not (isinstance(call, Fused) and knows_cut(call, self._machine)):
            del tilings[VENDOR]
        predictions = {tiling: self._predict(point, tiling) for tiling in tilings}
        if "default" in predictions and predictions["default"][0] == predictions["planned"][0]:
            del predictions["default"]
        for tiling, (turns, prediction) in predictions.items():
            yield {
                "op": call.op,
                "machine": self._machine.name,
                **{name: getattr(point, name) for name in ("ranks", "m", "k", "n")},
                "algorithm": turn.algorithm.name,
                "format": str(turn.payload),
                "tiling": tiling,
                "turns": turns,
                "predicted_time_us": prediction.time_us,
                "bound": prediction.bound,
                "wire_bytes": prediction.wire_bytes,
                **errors._asdict(),
                "pays_from_m": self._pays_from(point._replace(m=0), tiling),
                **verdict_fields(prediction),
                "auto": point.algorithm is None,
                "engine": prediction.engine,
            }

    def _tilings(self) -> dict[str | None, int | None]:
        """Name them, each with its height if it has one."""
        if not self.grid.operator.family:
            return {None: None}
        own = {
            f"tile_m={height}" if height else VENDOR: height for height in self.grid.tile_heights
        }
        return {name: own.get(name) for name in ("planned", "default", *own, "unfused")}

    def _predict(self, point: GridPoint, tiling: str | None) -> tuple[str | None, Prediction]:
        """Return the turns, and the prediction."""
        call = self._tiled(point, tiling)
        if isinstance(call, Collective):
            return None, predict(call, self._machine, self._source)
        if tiling == "unfused":
            return None, predict_unfused(call, self._machine)
        return str(call.cut), predict(call, self._machine)

    def _time_us(self, point: GridPoint, tiling: str | None) -> float:
        call = self._tiled(point, tiling)
        if isinstance(call, Fused) and tiling == "unfused":
            return duration(unfused_stages(call, self._machine))
        return timer(call, self._machine, self._source)(self._machine)

    def _tiled(self, point: GridPoint, tiling: str | None) -> Collective | Fused:
        call = self.grid.call(point)
        if isinstance(call, Collective) or tiling == "unfused":
            return call
        if tiling == VENDOR:
            return with_vendor_cut(call, self._machine)
        if tiling == "planned":
            return replace(call, cut=best_cut(call, self._machine))
        return replace(call, cut=even_cut(call.problem, self._tilings()[tiling]))

    def _break_even(self, point: GridPoint, tiling: str | None) -> int | None:
        """Find the m from which a format always beats the plain one, both tiled alike."""
        if (
            point.format is None
            or tiling == VENDOR
            or (self.grid.shape and len(self.grid.shape) == 1)
        ):
            return None
        most = min(_MOST_ROWS, ELEMENTS // max(point.n, point.k or 1))
        sizes: Sequence[int] = range(1, most + 1)
        if tiling is not None:  # a search for the turns is too slow to be made for every m
            step = point.ranks if self.grid.operator.contract.scatters else 1
            most = min(most, 64 * (self._tilings()[tiling] or most))
            sizes = sorted({step * round(2 ** (x / 4)) for x in range(4 * most.bit_length())})
            sizes = [m for m in sizes if m <= most]

        def pays(m: int) -> bool:
            own, plain = (
                self._time(point._replace(m=m, format=f), tiling) for f in (point.format, None)
            )
            return own < plain

        if not sizes or not pays(sizes[-1]):
            return None
        least, last = 0, len(sizes) - 1
        # A collective's engine changes with its size, so a format may pay, then lose, then pay.
        while tiling in (None, "unfused") and last:
            lower = max(bisect.bisect_right(sizes, sizes[last] * 3 // 4) - 1, 0)
            if not pays(sizes[lower]):
                least = lower + 1
                break
            last = lower
        return sizes[bisect.bisect_left(sizes, True, least, last, key=pays)]
