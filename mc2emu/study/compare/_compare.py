"""Schemes side by side: measured error, and predicted time against a baseline."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from mc2emu._arguments import whole_number
from mc2emu._limits import ELEMENTS
from mc2emu.algorithms._builtin import AlgorithmLike, is_auto
from mc2emu.calls._call import Call
from mc2emu.calls._workload import VENDOR, Workload
from mc2emu.formats._format import EncodingLike
from mc2emu.formats._layout import bits_per_element
from mc2emu.formats._tensor import Tensor
from mc2emu.machines._files import MachineLike
from mc2emu.machines._scope import WINDOW
from mc2emu.machines.cutter._cut import UnknownCutError
from mc2emu.study._measures import Errors
from mc2emu.study.compare._grid import DEFAULT, PLANNED, UNFUSED, Grid, Tiling
from mc2emu.study.compare._rows import Row, mark_budget, parse_budget, ranked
from mc2emu.study.compare._sampler import Sampler
from mc2emu.study.compare._schemes import Scheme, SchemeOptions
from mc2emu.timing._predict import bfloat16_bytes, predict
from mc2emu.timing._search import with_best_cut
from mc2emu.timing._timetable import Timetable

Lengths: TypeAlias = int | Iterable[int] | None
_MOST_ROWS = 1 << 16  # the largest m that the search for pays_from_m tries
_MOST_ERROR_ROWS = 1 << 16


def compare(
    op: str,
    *,
    m: Lengths = None,
    k: Lengths = None,
    n: Lengths = None,
    shape: Sequence[int] | int | None = None,
    ranks: Lengths = None,
    algorithms: AlgorithmLike | Iterable[AlgorithmLike] | None = None,
    formats: EncodingLike | Iterable[EncodingLike] | None = None,
    schemes: Mapping[str, SchemeOptions] | None = None,
    baseline: str | SchemeOptions | None = None,
    min_sqnr_db: float | None = None,
    machine: MachineLike | None = None,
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

    There is a row for each of `algorithms` in each of `formats`, and for each of `schemes`, which
    maps a name to its options: algorithm, format, scale_rule, and where the operator has them
    wire_format, partial_format, gather_format, out_dtype, deterministic, tile_m and comm_mode.
    Speed-up is over `baseline`: a scheme's name, or a dict of options. By default it is what the
    machine runs. Each row is the call that those options make with `machine`, as in
    `predict_collective`.

    `min_sqnr_db` is an error budget. A row is `within_budget` if its results are finite and its
    median row has that SQNR, and each problem's fastest such row is `fastest_within_budget`.

    `m`, `k`, `n`, `ranks` and `tile_m` are each a number or a list; a `tile_m` of "vendor" adds
    the vendor's cut where it is known. A collective's tensor is (m, n), or `shape`. Time is
    predicted at that size. Error is measured on `error_rows` rows of `input` (each rank's tensor
    or product), of the operands `a` and `b`, or of generated data. `seed` seeds that data, the
    choice of rows and stochastic rounding.

    `partial_format`, `gather_format` and `scale_rule` apply to every quantized format, and
    `gather_format="same"` gathers each in its own format.

    The expert-parallel operators take the arguments from `tokens` on, as `predict_moe` does, and
    dispatch and combine have the algorithm "hierarchy". The op "moe" gives the rows of both.

    >>> ring = {"algorithm": "doublering", "format": "int8", "gather_format": "same"}
    >>> rows = compare("all_reduce", schemes={"ring": ring}, machine="atlas-a3", error_rows=16)
    >>> [(row["scheme"], row["bits_per_element"], row["speedup"] > 1) for row in rows]
    [('ring', 8.25, True), ('atlas-a3', 16.0, False)]
    """
    return Comparison(locals()).rows()


class Comparison:
    """The work of `compare`, whose arguments it checks."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._budget = parse_budget(arguments["min_sqnr_db"])
        self._grid = grid = Grid(arguments)
        self.steps = sum(len(grid.schemes(problem)) for problem in grid.problems)
        rows = whole_number(arguments["error_rows"], "error_rows", 1, _MOST_ERROR_ROWS)
        self._sampler = Sampler(grid.data, grid.problems, rows, grid.seed)
        self._shows_baseline = arguments["schemes"] is not None or arguments["baseline"] is not None
        self._call, self._baseline = cache(self._bound), cache(self._fastest_baseline)
        self._resized = cache(lambda problem, m: problem.with_rows(m))
        self._pays_from: dict[object, int | None] = {}

    def rows(self, tick: Callable[[], None] = lambda: None) -> list[Row]:
        """Measure and predict, calling `tick` after each scheme of each problem."""
        rows = []
        for problem in self._grid.problems:
            problem_rows: list[Row] = []
            for scheme in self._grid.schemes(problem):
                with scheme.named_in_errors():
                    problem_rows += self._rows(problem, scheme, self._grid.tilings(scheme))
                tick()
            scheme, tiling = self._baseline(problem)
            if self._shows_baseline and not any(row["is_baseline"] for row in problem_rows):
                problem_rows += self._rows(problem, scheme, [tiling])
            problem_rows = ranked(problem_rows, self._predicted(problem, scheme, tiling))
            if self._budget is not None:
                mark_budget(problem_rows, self._budget)
            rows += problem_rows
        return rows

    def _rows(self, problem: Workload, scheme: Scheme, tilings: Sequence[Tiling]) -> Iterator[Row]:
        errors = self._sampler.errors(problem, self._call(problem, scheme, None))
        baseline = self._identity(problem, *self._baseline(problem))
        for tiling in tilings:
            if tiling == VENDOR and len(tilings) > 1 and not self._knows_cut(problem, scheme):
                continue
            identity = self._identity(problem, scheme, tiling)
            may_repeat = tiling == DEFAULT and PLANNED in tilings
            if may_repeat and identity == self._identity(problem, scheme, PLANNED):
                continue
            key = problem.ranks, *{**problem.sizes, "m": 0}.values(), scheme, tiling
            if key not in self._pays_from:
                self._pays_from[key] = self._break_even(problem, scheme, tiling)
            yield self._predicted(problem, scheme, tiling) | {
                **errors._asdict(),
                "pays_from_m": self._pays_from[key],
                "is_baseline": identity == baseline,
            }

    def _predicted(self, problem: Workload, scheme: Scheme, tiling: Tiling) -> Row:
        """Return a row in which the errors and pays_from_m are still None."""
        call = self._call(problem, scheme, tiling)
        prediction, turn, options = predict(call, tiling != UNFUSED), call.turn, call.describe()
        # The table has a column for the window that a call needs.
        refusals = [reason for reason in prediction.refusals if reason.argument != WINDOW]
        plain, window = bfloat16_bytes(call), call.window_mib()
        return {
            "op": problem.operator.name,
            "machine": call.machine.name,
            "ranks": call.ranks,
            **problem.sizes,
            **{name: options[name] for name in ("algorithm", "format")},
            "tiling": f"tile_m={tiling}" if isinstance(tiling, int) else tiling,
            "turns": _turns(call, tiling),
            "predicted_time_us": prediction.time_us,
            "bound": prediction.bound,
            "wire_bytes": prediction.wire_bytes,
            **dict.fromkeys([*Errors._fields, "pays_from_m"]),
            "pareto": False,
            "refusals": refusals,
            "uncalibrated": list(prediction.uncalibrated),
            "typical_error": prediction.typical_error,
            "auto": is_auto(scheme.options.get("algorithm")),
            "engine": prediction.engine,
            **({} if window is None else {"hccl_buffsize_mib": window}),
            "scheme": scheme.name,
            "wire_format": options.get("wire_format"),
            "partial_format": options["partial_format"] if turn.rounds_partial_sums else None,
            **{name: options[name] for name in ("gather_format", "scale_rule", "deterministic")},
            "bits_per_element": round(16 * prediction.wire_bytes / plain, 4)
            if plain
            else call.payload_bits,
            "payload_bits_per_element": call.payload_bits,
            "gather_bits_per_element": options["gather_format"]
            and bits_per_element(turn.gather, turn.size_shape[-1]),
            "runs_on_device": None if call.machine.accepts is None else not refusals,
        }

    def _fastest_baseline(self, problem: Workload) -> tuple[Scheme, Tiling]:
        """Return the user's baseline, or else what the machine runs: fused if it accepts that."""
        if chosen := self._grid.baseline:
            return chosen, self._grid.tilings(chosen)[0]

        def merit(scheme: Scheme) -> tuple[bool, float]:
            refusals = self._call(problem, scheme, None).refusals
            return any(x.argument != WINDOW for x in refusals), self._time(problem, scheme, None)

        scheme, *others = self._grid.machine_schemes(problem)
        scheme = min(scheme, *others, key=merit) if others else scheme
        if self._grid.tilings(scheme) == [None]:
            return scheme, None
        if self._call(problem, scheme, None).refusals:
            return scheme, UNFUSED
        return scheme, VENDOR if self._knows_cut(problem, scheme) else DEFAULT

    def _knows_cut(self, problem: Workload, scheme: Scheme) -> bool:
        with suppress(UnknownCutError):
            return bool(self._call(problem, scheme, VENDOR))
        return False

    def _bound(self, problem: Workload, scheme: Scheme, tiling: Tiling) -> Call:
        if tiling == PLANNED:
            return with_best_cut(self._call(problem, scheme, None))
        return self._grid.call(problem, scheme, None if tiling in (DEFAULT, UNFUSED) else tiling)

    def _time(self, problem: Workload, scheme: Scheme, tiling: Tiling) -> float:
        call = self._call(problem, scheme, tiling)
        return Timetable(
            call.unfused()[0] if tiling == UNFUSED else call.graph(), call.machine
        ).time()

    def _identity(self, problem: Workload, scheme: Scheme, tiling: Tiling) -> object:
        """Return what is equal for two rows that are the same call."""
        call = self._call(problem, scheme, tiling)
        return call.describe(), _turns(call, tiling), self._time(problem, scheme, tiling)

    def _break_even(self, problem: Workload, scheme: Scheme, tiling: Tiling) -> int | None:
        """Find the m from which a scheme always beats the baseline."""
        sizes, is_users = problem.sizes, self._grid.baseline
        tilings = tiling, self._baseline(problem)[1] if is_users else None
        if VENDOR in tilings or problem.with_rows(1) is None:
            return None
        most = min(_MOST_ROWS, ELEMENTS // max(sizes["n"], sizes["k"] or 1))
        lengths: Sequence[int] = range(1, most + 1)
        if tiling is not None:  # a search for the turns is too slow to be made for every m
            step = problem.ranks if problem.operator.contract.scatters else 1
            most = min(most, *(64 * own if isinstance(own, int) else most for own in tilings))
            lengths = sorted({step * round(2 ** (x / 4)) for x in range(4 * most.bit_length())})
            lengths = [m for m in lengths if m <= most]

        def pays(m: int) -> bool:
            other = self._resized(problem, m)
            return self._time(other, scheme, tiling) < self._time(other, *self._baseline(other))

        if not lengths or not pays(lengths[-1]):
            return None
        least, last = 0, len(lengths) - 1
        # A collective's engine changes with its size, so a format may win, lose and win again.
        while tiling in (None, UNFUSED) and last:
            lower = max(bisect.bisect_right(lengths, lengths[last] * 3 // 4) - 1, 0)
            if not pays(lengths[lower]):
                least = lower + 1
                break
            last = lower
        return lengths[bisect.bisect_left(lengths, True, least, last, key=pays)]


def _turns(call: Call, tiling: Tiling) -> str | None:
    return None if tiling in (None, UNFUSED) else str(call.summary()["matmul"]["turns"])
