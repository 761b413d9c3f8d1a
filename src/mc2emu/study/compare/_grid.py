"""Turns the arguments of a comparison into its calls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mc2emu._arguments import whole_number
from mc2emu._limits import rank_count
from mc2emu._operators import METHODS, bind_fused
from mc2emu.algorithms._algorithm import Algorithm, traced
from mc2emu.algorithms._builtin import AUTO, BUILTIN, is_auto, parse_algorithm
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import PLAIN_DTYPES
from mc2emu.formats._format import Encoding, Format, parse_encoding
from mc2emu.formats._layout import as_shape
from mc2emu.fused._call import Fused
from mc2emu.machines._auto import fused_algorithm
from mc2emu.machines._device import wants_vendor_cut
from mc2emu.machines._machine import Machine
from mc2emu.study.compare._user_data import read_user_data
from mc2emu.timing._plan import check_predictable
from mc2emu.timing._predict import collective_of

_T = TypeVar("_T")

FORMATS = ("int8", "fp8_e4m3", "hif8", "mxfp8_e4m3", "mxfp4_e2m1")
_DEFAULTS = {"m": 4096, "k": 1024, "n": 4096}


def _height(tile_m: object) -> int | None:
    """Read the rows of a turn. None stands for the vendor's cut."""
    return None if wants_vendor_cut({"tile_m": tile_m}) else whole_number(tile_m, "tile_m", 1)


def _algorithm(spec: str | Algorithm) -> Algorithm | None:
    return None if is_auto(spec) else parse_algorithm(spec)


def several(
    arguments: Mapping[str, Any], name: str, default: object, parse: Callable[[Any], _T]
) -> list[_T]:
    """Read an argument that is one value or several, each once."""
    given = default if arguments[name] is None else arguments[name]
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not (values := list(dict.fromkeys(map(parse, items)))):
        raise ValueError(f"{name} is empty")
    return values


class GridPoint(NamedTuple):
    """One call, whose error does not depend on the tiling. The first four fields are a problem."""

    ranks: int
    m: int
    k: int | None
    n: int
    algorithm: Algorithm | None  # None for the machine's own choice
    format: Encoding | None  # None for what the operator sends by default


class Grid:
    """Every combination of the arguments of `compare`, checked."""

    def __init__(self, op: str, given: Mapping[str, Any], machine: Machine) -> None:
        self.operator, self._given, self._machine = METHODS[op], given, machine
        family, contract = self.operator.family, self.operator.contract
        idle = ["shape"] if family else ["k", "a", "b"]
        idle += sorted({"tile_m", "partial_format", "gather_format"} - self.operator.options)
        for name in idle:
            if given[name] is not None:
                raise ValueError(f"{name} does not apply to {op}")

        self.data = read_user_data(self.operator, given)
        # A collective's tensor keeps its axes, on which ownership depends.
        held = () if family else self.data.tensors.get("input", ())
        self.shape = held[0].shape if held else None
        if given["shape"] is not None:
            lengths = as_shape(given["shape"]) or (1,)
            self.shape = tuple(whole_number(x, "a length of shape", 1) for x in lengths)
        self.tile_heights = (
            [] if given["tile_m"] is None else several(self._given, "tile_m", None, _height)
        )
        offered = [algorithm for algorithm in BUILTIN.values() if contract.name in algorithm.ops]
        algorithms = several(self._given, "algorithms", offered, _algorithm)
        axes = self._ranks(), *self._sizes(), algorithms, self._formats()
        self.all = list(itertools.starmap(GridPoint, itertools.product(*axes)))
        for point in self.all:
            self.call(point)

    def call(self, point: GridPoint) -> Collective | Fused:
        """Return the call of a point; a fused one has the default turns."""
        ranks, m, k, n, algorithm, format = point
        op, kind = self.operator.name, self.data.kind
        if algorithm:  # this raises if it is not offered, or wrong
            traced(algorithm, self.operator.contract, ranks, None)
        options = {"algorithm": algorithm or AUTO, "scale_rule": self._given["scale_rule"]}
        options |= self._quantized_options(point)
        if k is None:
            shape = self.shape if self.shape and math.prod(self.shape[:-1]) == m else (m, n)
            payload = kind if format is None else format
            return collective_of(op, shape, payload, ranks, self._machine, **options)
        options["comm_format"] = format
        given = op, ranks, (m, k, n), (kind, kind), options
        options["algorithm"] = algorithm or fused_algorithm(self._machine, *given)
        call = bind_fused(*given)
        check_predictable(call)
        return call

    def _quantized_options(self, point: GridPoint) -> dict[str, Any]:
        if not isinstance(point.format, Format):
            return {}
        gathers = point.algorithm is None or point.algorithm.gathers
        gather = self._given["gather_format"] if gathers else None
        gather = point.format if str(gather) == "same" else gather
        options = {"partial_format": self._given["partial_format"], "gather_format": gather}
        return {name: value for name, value in options.items() if value is not None}

    def _ranks(self) -> list[int]:
        held = self.data.ranks
        counts = several(self._given, "ranks", held or 8, rank_count)
        if held and max(counts) > held:
            raise ValueError(f"the data is for {held} ranks, so it cannot serve {max(counts)}")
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

    def _formats(self) -> list[Encoding | None]:
        kind = self.data.kind
        plain = not isinstance(kind, Format) and kind in PLAIN_DTYPES
        family = self.operator.family
        fixed = not plain and (
            family.sends_a if family else not self.operator.contract.reduces
        )  # it travels as it is
        own = str(kind) if plain or fixed else "bfloat16"

        def parse(spec: Any) -> Encoding | None:
            format = kind if fixed and str(spec) == own else parse_encoding(spec, "format")
            return None if str(format) == own else format

        return several(self._given, "formats", [own, *FORMATS * (not fixed)], parse)

    def _lengths(self, name: str, default: int | None) -> list[int]:
        return several(self._given, name, default, partial(whole_number, argument=name, least=1))
