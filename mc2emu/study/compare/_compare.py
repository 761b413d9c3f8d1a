"""Schemes side by side: measured error, and predicted time against a baseline."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from mc2emu.machines._rules import refusals
from mc2emu.study._measures import Errors
from mc2emu.study.compare._grid import DEFAULT, PLANNED, UNFUSED, Grid, Sizes, Tiling
from mc2emu.study.compare._moe import MOE, MOE_ARGUMENTS, MoeComparison
from mc2emu.study.compare._rows import (
    Row,
    bits_per_element,
    mean_bits,
    note_fields,
    parse_error_rows,
    ranked,
    runs_on_device,
)
from mc2emu.study.compare._sampler import Sampler
from mc2emu.study.compare._schemes import Scheme, SchemeOptions
from mc2emu.tiling._turns import even_cut
from mc2emu.timing._predict import predict, predict_unfused, timer, unfused_stages
from mc2emu.timing._search import best_cut
from mc2emu.timing._stages import duration

Lengths: TypeAlias = int | Iterable[int] | None

COMPARED = [*COLLECTIVES, *FUSED, *MOE]
_MOST_ROWS = 1 << 16  # the largest m that the search for pays_from_m tries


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
    schemes: Mapping[str, SchemeOptions] | None = None,
    baseline: str | SchemeOptions | None = None,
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

    There is a row for each of `algorithms` in each of `formats`, and for each of `schemes`, which
    maps a name to its options: algorithm, format, scale_rule, and where the operator has them
    partial_format, gather_format, out_dtype, deterministic, tile_m and comm_mode. Speed-up is over
    `baseline`: a scheme's name, or a dict of options. By default it is what the machine runs.

    `m`, `k`, `n`, `ranks` and `tile_m` are each a number or a list; a `tile_m` of "vendor" adds
    the vendor's cut where it is known. A collective's tensor is (m, n), or `shape`. Time is
    predicted at that size. Error is measured on `error_rows` rows of `input` (each rank's tensor
    or product), of the operands `a` and `b`, or of generated data. `seed` seeds that data, the
    choice of rows and stochastic rounding.

    `partial_format`, `gather_format` and `scale_rule` apply to every quantized format, and
    `gather_format="same"` gathers each in its own format.

    The op "moe" gives the rows of dispatch and then those of combine. It takes the arguments from
    `tokens` on, as `predict_moe` does, and also has the algorithm "hierarchy".

    >>> ring = {"algorithm": "doublering", "format": "int8", "gather_format": "same"}
    >>> rows = compare("all_reduce", schemes={"ring": ring}, machine="atlas-a3", error_rows=16)
    >>> [(row["scheme"], row["bits_per_element"], row["speedup"] > 1) for row in rows]
    [('ring', 8.25, True), ('atlas-a3', 16.0, False)]
    """
    return comparison(**locals()).rows()


def comparison(op: str, **given: Any) -> Comparison | MoeComparison:
    """Check the arguments of `compare`, and return the object that computes its rows."""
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
        data, problems = self.grid.data, self.grid.problems
        self.steps = len(self.grid.schemes) * len(problems)
        available = data.rows or max(sizes.m for sizes in problems)
        rows = min(parse_error_rows(given["error_rows"]), available)
        self._sampler = Sampler(data, rows, whole_number(given["seed"], "seed", 0))
        self._source = None if isinstance(data.kind, Format) else data.kind
        self._shows_baseline = given["schemes"] is not None or given["baseline"] is not None
        self._pays_from = cache(self._break_even)
        self._time = cache(self._time_us)
        self._tiled = cache(self._cut)

    def rows(self, tick: Callable[[], None] = lambda: None) -> list[Row]:
        """Measure and predict, calling `tick` after each scheme of each problem."""
        rows = []
        for sizes in self.grid.problems:
            problem_rows: list[Row] = []
            for scheme in self.grid.schemes:
                with scheme.named_in_errors():
                    problem_rows += self._rows(sizes, scheme, self.grid.tilings(scheme))
                tick()
            scheme, tiling = self._baseline(sizes)
            if self._shows_baseline and not any(row["is_baseline"] for row in problem_rows):
                problem_rows += self._rows(sizes, scheme, [tiling])
            rows += ranked(problem_rows, self._predicted(sizes, scheme, tiling))
        return rows

    def _rows(self, sizes: Sizes, scheme: Scheme, tilings: Sequence[Tiling]) -> Iterator[Row]:
        call, baseline = self.grid.call(sizes, scheme), self._baseline(sizes)
        errors = self._sampler.errors(call)
        for tiling in tilings:
            if tiling == VENDOR and len(tilings) > 1 and not self._knows_cut(call):
                continue
            tiled = self._tiled(sizes, scheme, tiling)
            may_repeat = tiling == DEFAULT and PLANNED in tilings
            if may_repeat and tiled == self._tiled(sizes, scheme, PLANNED):
                continue
            same = tiled == self._tiled(sizes, *baseline)
            yield self._predicted(sizes, scheme, tiling) | {
                **errors._asdict(),
                "pays_from_m": self._pays_from(sizes._replace(m=0), scheme, tiling),
                "is_baseline": same and (tiling == UNFUSED) == (baseline[1] == UNFUSED),
            }

    def _predicted(self, sizes: Sizes, scheme: Scheme, tiling: Tiling) -> Row:
        """Return a row in which the errors and pays_from_m are still None."""
        call, turns = self._tiled(sizes, scheme, tiling), None
        if isinstance(call, Collective):
            prediction = predict(call, self._machine, self._source)
        elif tiling == UNFUSED:
            prediction = predict_unfused(call, self._machine)
        else:
            prediction, turns = predict(call, self._machine), str(call.cut)
        turn, options = call.turn, call.describe()
        bits = bits_per_element(turn.payload, width := turn.size_shape[-1])
        return {
            "op": call.op,
            "machine": self._machine.name,
            **sizes._asdict(),
            "algorithm": turn.algorithm.name,
            "format": str(turn.payload),
            "tiling": f"tile_m={tiling}" if isinstance(tiling, int) else tiling,
            "turns": turns,
            "predicted_time_us": prediction.time_us,
            "bound": prediction.bound,
            "wire_bytes": prediction.wire_bytes,
            **dict.fromkeys([*Errors._fields, "pays_from_m"]),
            **note_fields(prediction),
            "auto": scheme.options["algorithm"] is None,
            "engine": prediction.engine,
            "scheme": scheme.name,
            "partial_format": options["partial_format"] if turn.rounds_partial_sums else None,
            **{name: options[name] for name in ("gather_format", "scale_rule", "deterministic")},
            "bits_per_element": mean_bits(call, prediction, bits),
            "payload_bits_per_element": bits,
            "gather_bits_per_element": options["gather_format"]
            and bits_per_element(turn.gather, width),
            "runs_on_device": runs_on_device(prediction, self._machine),
        }

    def _baseline(self, sizes: Sizes) -> tuple[Scheme, Tiling]:
        """Return the user's baseline, or else what the machine runs: fused if it accepts that."""
        if chosen := self.grid.baseline:
            return chosen, self.grid.tilings(chosen)[0]
        own = self.grid.machine_scheme
        if not self.grid.operator.family:
            return own, None
        if refusals(call := self.grid.call(sizes, own), self._machine):
            return own, UNFUSED
        return own, VENDOR if self._knows_cut(call) else DEFAULT

    def _knows_cut(self, call: Collective | Fused) -> bool:
        return isinstance(call, Fused) and knows_cut(call, self._machine)

    def _time_us(self, sizes: Sizes, scheme: Scheme, tiling: Tiling) -> float:
        call = self._tiled(sizes, scheme, tiling)
        if isinstance(call, Fused) and tiling == UNFUSED:
            return duration(unfused_stages(call, self._machine))
        return timer(call, self._machine, self._source)(self._machine)

    def _cut(self, sizes: Sizes, scheme: Scheme, tiling: Tiling) -> Collective | Fused:
        call = self.grid.call(sizes, scheme)
        if isinstance(call, Collective) or tiling == UNFUSED:
            return call
        if tiling == VENDOR:
            return with_vendor_cut(call, self._machine)
        if tiling == PLANNED:
            return replace(call, cut=best_cut(call, self._machine))
        return replace(call, cut=even_cut(call.problem, _height(tiling)))

    def _break_even(self, sizes: Sizes, scheme: Scheme, tiling: Tiling) -> int | None:
        """Find the m from which a scheme always beats the baseline."""
        tilings = tiling, self._baseline(sizes)[1] if self.grid.baseline else None
        if VENDOR in tilings or (self.grid.shape and len(self.grid.shape) == 1):
            return None
        most = min(_MOST_ROWS, ELEMENTS // max(sizes.n, sizes.k or 1))
        lengths: Sequence[int] = range(1, most + 1)
        if tiling is not None:  # a search for the turns is too slow to be made for every m
            step = sizes.ranks if self.grid.operator.contract.scatters else 1
            most = min(most, *(64 * (_height(own) or most) for own in tilings))
            lengths = sorted({step * round(2 ** (x / 4)) for x in range(4 * most.bit_length())})
            lengths = [m for m in lengths if m <= most]

        def pays(m: int) -> bool:
            other = sizes._replace(m=m)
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


def _height(tiling: Tiling) -> int | None:
    return tiling if isinstance(tiling, int) else None
