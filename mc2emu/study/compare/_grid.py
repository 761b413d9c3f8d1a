"""Turns the arguments of a comparison into its calls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from mc2emu._arguments import whole_number
from mc2emu._limits import rank_count
from mc2emu._operators import METHODS, bind_fused
from mc2emu.algorithms._algorithm import Algorithm, require_offered
from mc2emu.algorithms._builtin import AUTO, OF_MC2, is_auto, parse_algorithm
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import BFLOAT16, PLAIN_DTYPES
from mc2emu.formats._format import Encoding, Format, parse_encoding
from mc2emu.formats._layout import as_shape
from mc2emu.fused._call import VENDOR, Fused
from mc2emu.machines._auto import fused_algorithm
from mc2emu.machines._machine import Machine
from mc2emu.study.compare._schemes import (
    Scheme,
    SchemeOptions,
    chosen_baseline,
    named_schemes,
    several,
    wants_combinations,
)
from mc2emu.study.compare._user_data import read_user_data
from mc2emu.timing._plan import check_predictable
from mc2emu.timing._predict import collective_of

FORMATS = ("int8", "fp8_e4m3", "hif8", "mxfp8_e4m3", "mxfp4_e2m1")
_DEFAULTS = {"m": 4096, "k": 1024, "n": 4096}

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


def _algorithm(spec: str | Algorithm | None) -> Algorithm | None:
    """Parse an algorithm. "auto" gives None, for the machine's choice, and None gives fullmesh."""
    return None if is_auto(spec) else parse_algorithm(spec)


class Sizes(NamedTuple):
    """The sizes of one problem. All schemes are compared on each problem."""

    ranks: int
    m: int
    k: int | None
    n: int


class Grid:
    """The problems and the schemes that the arguments of `compare` give, checked.

    In its schemes, an algorithm of None is the machine's choice, and a format of None is what the
    operator sends by default.
    """

    def __init__(self, op: str, given: Mapping[str, Any], machine: Machine) -> None:
        self.operator, self._given, self._machine = METHODS[op], given, machine
        family = self.operator.family
        inapplicable = ["shape"] if family else ["k", "a", "b"]
        inapplicable += sorted(
            {"tile_m", "partial_format", "gather_format"} - self.operator.options
        )
        for name in inapplicable:
            if given[name] is not None:
                raise ValueError(f"{name} does not apply to {op}")

        self.data = read_user_data(self.operator, given)
        # A collective's tensor keeps its axes, on which ownership depends.
        held = () if family else self.data.tensors.get("input", ())
        self.shape = held[0].shape if held else None
        if given["shape"] is not None:
            lengths = as_shape(given["shape"]) or (1,)
            self.shape = tuple(whole_number(x, "a length of shape", 1) for x in lengths)
        self._more_tilings = (
            [] if given["tile_m"] is None else several(given, "tile_m", (), _tiling)
        )
        self.problems = list(map(Sizes._make, itertools.product(self._ranks(), *self._sizes())))

        named = {own: self._parsed(own) for own in named_schemes(given, self.operator.options)}
        combined = self._combinations() if wants_combinations(given) else []
        self.schemes = [*named.values(), *combined]
        baseline = chosen_baseline(given, named, self.operator.options, machine.name)
        self.baseline = baseline and (named.get(baseline) or self._parsed(baseline))
        self.machine_scheme = self._parsed(Scheme(machine.name, {"algorithm": AUTO}))
        for sizes in self.problems:
            for scheme in *self.schemes, *filter(None, [self.baseline]):
                with scheme.named_in_errors():
                    self.call(sizes, scheme)

    def tilings(self, scheme: Scheme) -> list[Tiling]:
        """Return the tilings to predict for a scheme, its main one first."""
        if not self.operator.family:
            return [None]
        if "tile_m" in scheme.options:
            return [scheme.options["tile_m"]]
        usual = [PLANNED] if scheme.name else [PLANNED, DEFAULT]
        unfused = [] if scheme.name else [UNFUSED]
        return list(dict.fromkeys([*usual, *self._more_tilings, *unfused]))

    def call(self, sizes: Sizes, scheme: Scheme) -> Collective | Fused:
        """Return a scheme's call; a fused one has the default turns."""
        ranks, m, k, n = sizes
        op, kind = self.operator.name, self.data.kind
        options = {name: value for name, value in scheme.options.items() if name != "tile_m"}
        format, algorithm = options.pop("format"), options["algorithm"]
        if k is None:
            shape = self.shape if self.shape and math.prod(self.shape[:-1]) == m else (m, n)
            payload = kind if format is None else format
            options["algorithm"] = algorithm or AUTO
            return collective_of(op, shape, payload, ranks, self._machine, **options)
        options["comm_format"] = format
        given = op, ranks, (m, k, n), (kind, kind), options
        options["algorithm"] = algorithm or fused_algorithm(self._machine, *given)
        call = bind_fused(*given)
        check_predictable(call)
        return call

    def _combinations(self) -> list[Scheme]:
        contract, (own, fixed) = self.operator.contract, self._unconverted()
        offered = [algorithm for algorithm in OF_MC2 if contract.name in algorithm.ops]
        algorithms = several(self._given, "algorithms", offered, _algorithm)
        formats = several(self._given, "formats", [own, *(() if fixed else FORMATS)], self._format)
        pairs = itertools.product(algorithms, formats)
        return [Scheme(None, self._completed({"algorithm": a, "format": f})) for a, f in pairs]

    def _parsed(self, scheme: Scheme) -> Scheme:
        options = dict(scheme.options)
        with scheme.named_in_errors():
            options["algorithm"] = _algorithm(options.get("algorithm"))
            options["format"] = self._format(options["format"]) if "format" in options else None
            if "tile_m" in options:
                options["tile_m"] = _tiling(options["tile_m"])
            return Scheme(scheme.name, self._completed(options))

    def _completed(self, own: SchemeOptions) -> SchemeOptions:
        """Fill in the options that were given for all quantized formats."""
        algorithm, format = own["algorithm"], own["format"]
        if algorithm:
            require_offered(algorithm, self.operator.contract.name)
        options = {"scale_rule": self._given["scale_rule"]}
        if isinstance(format, Format):
            options["partial_format"] = self._given["partial_format"]
            if algorithm is None or algorithm.gathers:
                options["gather_format"] = self._given["gather_format"]
        options |= own
        if isinstance(gather := options.get("gather_format"), str) and gather == "same":
            options["gather_format"] = format
        given = {name: value for name, value in options.items() if value is not None}
        return {"algorithm": None, "format": None} | given

    def _ranks(self) -> list[int]:
        held = self.data.ranks
        counts = several(self._given, "ranks", held or 8, rank_count)
        if held and max(counts) > held:
            raise ValueError(f"the data is for {held} ranks, so ranks cannot be {max(counts)}")
        return counts

    def _sizes(self) -> list[list[int] | list[None]]:
        defaults = _DEFAULTS | self.data.lengths
        if self._given["shape"] is not None and self.shape:
            if self._given["m"] is not None or self._given["n"] is not None:
                raise ValueError("give shape, or m and n, but not both")
            defaults |= {"m": math.prod(self.shape[:-1]), "n": self.shape[-1]}
        sizes = {name: self._lengths(name, defaults[name]) for name in "mkn"}
        for name, length in self.data.lengths.items():
            if name != "m" and sizes[name] != [length]:
                raise ValueError(f"the data has {name} = {length}, so it cannot be {sizes[name]}")
        return [sizes["m"], sizes["k"] if self.operator.family else [None], sizes["n"]]

    def _unconverted(self) -> tuple[Encoding, bool]:
        """Return what the operator sends by default, and whether it can send nothing else."""
        kind, family = self.data.kind, self.operator.family
        if not isinstance(kind, Format) and kind in PLAIN_DTYPES:
            return kind, False
        fixed = family.sends_a if family else not self.operator.contract.reduces
        return kind if fixed else BFLOAT16, fixed

    def _format(self, spec: Any) -> Encoding | None:
        own, fixed = self._unconverted()
        if fixed and str(spec) == str(own):
            return None
        format = parse_encoding(spec, "format")
        return None if format == own else format

    def _lengths(self, name: str, default: int | None) -> list[int]:
        return several(self._given, name, default, partial(whole_number, argument=name, least=1))
