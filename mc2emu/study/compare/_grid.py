"""Turns the arguments of a comparison into its problems, schemes and calls."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from mc2emu._arguments import one_of, whole_number
from mc2emu._limits import rank_count
from mc2emu._operators import OPERATORS
from mc2emu.algorithms._builtin import AUTO, is_auto, is_builtin, parse_algorithm
from mc2emu.calls._call import Call, Operator
from mc2emu.calls._workload import VENDOR, Workload
from mc2emu.formats._layout import as_shape
from mc2emu.machines._files import parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.study._inputs import read_expert_ids
from mc2emu.study.compare._schemes import Scheme, chosen_baseline, named_schemes, several
from mc2emu.study.compare._user_data import read_user_data

# What can be compared, and the operators that it stands for.
COMPARED = {name: [name] for name in OPERATORS} | {"moe": ["moe_dispatch", "moe_combine"]}
_LISTS = "m", "k", "n", "tokens"  # the sizes that may have several values
_SIZES = *_LISTS, "shape", "hidden", "experts", "top_k", "skew", "expert_ids"

# How a fused operator is cut into turns: one of these, or the rows of a turn.
Tiling: TypeAlias = str | int | None
PLANNED, DEFAULT, UNFUSED = "planned", "default", "unfused"
_TILINGS = PLANNED, DEFAULT, VENDOR, UNFUSED


def _tiling(tile_m: object) -> Tiling:
    if not isinstance(tile_m, str):
        return whole_number(tile_m, "tile_m", 1)
    if tile_m.lower() not in _TILINGS:
        raise ValueError(f"tile_m must be a number of rows, {', '.join(_TILINGS)}; got {tile_m!r}")
    return tile_m.lower()


class Grid:
    """All schemes are compared on each problem, which is an operator with its sizes."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        op = one_of(arguments["op"], "op", COMPARED)
        operators = [OPERATORS[name] for name in COMPARED[op]]
        self._arguments, self._options = arguments, (first := operators[0]).options
        takes = {*first.workload.usual, *first.family.operands, *first.options}
        for name in *_SIZES, "a", "b", "tile_m", "partial_format", "gather_format":
            if arguments[name] is not None and name not in takes:
                raise ValueError(f"{name} does not apply to {op}")
        self.seed = whole_number(arguments["seed"], "seed", 0)
        self._machine = (
            None if arguments["machine"] is None else parse_machine(arguments["machine"])
        )
        self.data = read_user_data(first, arguments)
        self._more_tilings = (
            [] if arguments["tile_m"] is None else several(arguments, "tile_m", (), _tiling)
        )
        self.problems = [
            self._problem(operator, ranks, dict(zip(_LISTS, sizes, strict=True)))
            for ranks, *sizes in itertools.product(self._ranks(), *map(self._lengths, _LISTS))
            for operator in operators
        ]
        self._named = named_schemes(arguments, self._options)
        self.baseline = chosen_baseline(arguments, self._named, self._options, self._npu().name)
        self._made: dict[tuple[object, ...], Scheme] = {}
        self.schemes = cache(self._schemes)
        for problem in self.problems:
            for scheme in filter(None, [*self.schemes(problem), self.baseline]):
                with scheme.named_in_errors():
                    self.call(problem, scheme, None).agreed()

    def machine_schemes(self, problem: Workload) -> list[Scheme]:
        """Return the ways in which the machine itself may run a problem."""
        algorithms = problem.machine_algorithms(npu := self._npu())
        return [self._scheme(npu.name, algorithm, None) for algorithm in algorithms]

    def tilings(self, scheme: Scheme) -> list[Tiling]:
        """Return the tilings to predict for a scheme, its main one first."""
        if "tile_m" not in self._options:
            return [None]
        if "tile_m" in scheme.options:
            with scheme.named_in_errors():
                return [_tiling(scheme.options["tile_m"])]
        usual = [PLANNED] if scheme.name else [PLANNED, DEFAULT]
        unfused = [] if scheme.name else [UNFUSED]
        return list(dict.fromkeys([*usual, *self._more_tilings, *unfused]))

    def call(self, problem: Workload, scheme: Scheme, tile_m: Tiling) -> Call:
        """Return a scheme's call, with the options that were given for all quantized formats."""
        options = {"scale_rule": self._arguments["scale_rule"], **scheme.options, "tile_m": tile_m}
        options["comm_format"] = format = problem.comm_format(options.pop("format", None))
        format = problem.comm_format(options.get("wire_format", format))
        if format is not None and not isinstance(format, np.dtype):
            options.setdefault("partial_format", self._arguments["partial_format"])
            algorithm = options.get("algorithm")
            gathers = "gather_format" in self._options
            if gathers and (is_auto(algorithm) or parse_algorithm(algorithm).gathers):
                options.setdefault("gather_format", self._arguments["gather_format"])
        if "algorithm" not in self._options and not is_auto(options.get("algorithm", AUTO)):
            raise ValueError(f"algorithm does not apply to {problem.operator.name}")
        if isinstance(gather := options.get("gather_format"), str) and gather == "same":
            options["gather_format"] = format
        return problem.bound(options, self._machine)

    def _npu(self) -> Machine:
        return self.problems[0].target(self._machine).machine

    def _schemes(self, problem: Workload) -> list[Scheme]:
        """With named schemes, the default is not to try each algorithm with each format."""
        arguments = self._arguments
        if self._named and arguments["algorithms"] is arguments["formats"] is None:
            return self._named
        algorithms = several(arguments, "algorithms", self._usual_algorithms(problem), _algorithm)
        formats = several(arguments, "formats", problem.formats(), problem.comm_format)
        return [
            *self._named,
            *(self._scheme(None, *pair) for pair in itertools.product(algorithms, formats)),
        ]

    def _usual_algorithms(self, problem: Workload) -> list[Any]:
        """Return the workload's algorithms, and the machine's own for this problem."""
        usual = problem.algorithms(self._npu())
        if self._arguments["algorithms"] is None and "algorithm" in self._options:
            calls = (self.call(problem, scheme, None) for scheme in self.machine_schemes(problem))
            usual += [call.describe()["algorithm"] for call in calls]
        return usual

    def _scheme(self, name: str | None, algorithm: Any, format: Any) -> Scheme:
        """Return the same scheme for every problem, so that they share its break-even point."""
        options = {"algorithm": algorithm, "format": format}
        scheme = Scheme(name, {key: value for key, value in options.items() if value is not None})
        return self._made.setdefault((name, algorithm, format), scheme)

    def _ranks(self) -> list[int | None]:
        held = self.data.ranks if "m" in self.data.lengths else None
        counts = several(
            self._arguments, "ranks", [held], lambda x: None if x is None else rank_count(x)
        )
        if held and (most := max(filter(None, counts))) > held:
            raise ValueError(f"the data is for {held} ranks, so ranks cannot be {most}")
        return counts

    def _lengths(self, name: str) -> list[int] | list[None]:
        if self._arguments[name] is None:
            return [None]
        return several(self._arguments, name, None, partial(whole_number, argument=name, least=1))

    def _problem(self, operator: Operator, ranks: int | None, lists: Mapping[str, Any]) -> Workload:
        sizes = {name: self._arguments[name] for name in _SIZES} | {**lists, "seed": self.seed}
        if sizes["expert_ids"] is not None:
            sizes["expert_ids"] = read_expert_ids(sizes["expert_ids"], ranks)
        if sizes["shape"] is not None:
            lengths = as_shape(sizes["shape"]) or (1,)
            sizes["shape"] = shape = tuple(whole_number(x, "a length of shape", 1) for x in lengths)
        asked = sizes | ({"n": shape[-1]} if sizes["shape"] else {})
        for name, length in self.data.lengths.items():
            if name != "m" and asked[name] not in (None, length):
                raise ValueError(f"the data has {name} = {length}, so it cannot be {asked[name]}")
        all_rows = sizes["m"] in (None, self.data.lengths.get("m"))
        if sizes["shape"] is None and self.data.shape and all_rows:  # ownership depends on the axes
            sizes |= {"shape": self.data.shape, "m": None, "n": None}
        elif sizes["shape"] is None:
            sizes |= {name: sizes[name] or length for name, length in self.data.lengths.items()}
        return operator.workload.of(operator, ranks, sizes | {"dtype": self.data.kind})


def _algorithm(spec: Any) -> Any:
    """Make equal algorithms equal. A name that only a workload knows is left as it is."""
    return parse_algorithm(spec) if isinstance(spec, str) and is_builtin(spec) else spec
