"""An operator with sizes in place of tensors: what the predictions and the commands start from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import numpy as np

from mc2emu._arguments import whole_number
from mc2emu._limits import check_size, rank_count
from mc2emu.algorithms._algorithm import offers
from mc2emu.algorithms._builtin import AUTO, OF_MC2, hierarchical, is_auto, pipeline
from mc2emu.calls._call import Arguments, Call, Operator, bind
from mc2emu.calls._matmul import MatmulCall
from mc2emu.collectives._collective import block_lengths
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, PLAIN_DTYPES, kernel_input, plain_dtype
from mc2emu.formats._format import Encoding, Format, parse_encoding
from mc2emu.formats._layout import as_shape
from mc2emu.formats._noise import rounding_seed
from mc2emu.formats._quantize import quantize
from mc2emu.formats._rows import as_rows, take_rows
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor
from mc2emu.machines._files import MachineLike
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import Places, Target, ranks_in_a_server, target_of
from mc2emu.npu._operands import is_integer, operand_kind

FORMATS = "int8", "fp8_e4m3", "hif8", "mxfp8_e4m3", "mxfp4_e2m1"  # compared by default
Sizes = ChainMap[str, Any]  # the user's, and then the defaults
VENDOR = "vendor"  # the tile_m that asks for the vendor's own cut


@dataclass(frozen=True, eq=False)
class Workload(ABC):
    """A user's tensors, or their Specs, are its `data`. They replace the generated ones."""

    # The sizes that it takes, with their defaults: for a prediction, and for a run on real ranks.
    usual: ClassVar[Arguments]
    small: ClassVar[Arguments]
    npu_int8: ClassVar[str] = "int8"  # the format in which the NPU sends int8

    operator: Operator
    ranks: int
    dtype: Encoding
    sizes: Arguments  # as a table of results shows them

    @classmethod
    def of(
        cls, operator: Operator, ranks: int | None, sizes: Arguments, data: Arguments | None = None
    ) -> Self:
        """Check the sizes; None takes the default. With `data`, even none, those are small."""
        sizes = {name: value for name, value in sizes.items() if value is not None}
        ranks = operator.ranks if ranks is None else rank_count(ranks)
        defaults = dict(cls.usual if data is None else cls.small)
        return cls._of(operator, ranks, ChainMap(sizes, defaults), data or {})

    @classmethod
    @abstractmethod
    def _of(cls, operator: Operator, ranks: int | None, sizes: Sizes, data: Arguments) -> Self: ...

    @abstractmethod
    def specs(self) -> dict[str, Any]:
        """Return rank 0's arguments, with a Spec for each tensor."""

    @abstractmethod
    def arguments(
        self, rank: int, seed: int, data: Arguments, options: Arguments
    ) -> dict[str, Any]:
        """Return a rank's tensors, and any other arguments that go with them."""

    def call(self, options: Arguments, target: Target) -> Call:
        """Bind rank 0's call, as it is once the ranks have agreed."""
        return bind(self.operator, self.ranks, {**self.specs(), **options}, target)

    def bound(self, options: Arguments, machine: MachineLike | None, places: Places = None) -> Call:
        """Bind rank 0's call for a machine, or for none."""
        target = self.target(machine, places)
        return self.call(self.explicit(options, target), target)

    def target(self, machine: MachineLike | None, places: Places = None) -> Target:
        """Return the target for a machine. An operator that is one machine's own names it."""
        return target_of(self.operator.machine if machine is None else machine, places)

    def explicit(self, options: Arguments, target: Target) -> Arguments:
        """With no machine named, "auto" and "vendor" take only those choices from the usual one."""
        asks = is_auto(options.get("algorithm")) or is_vendor(options.get("tile_m"))
        if target.named or not asks:
            return options
        return {**options, **self.call(options, target._replace(named=True)).choices()}

    def summary(self, call: Call) -> dict[str, Any]:
        """Return a call's sizes for a report."""
        return call.summary()

    def origins(self, seed: int, supplied: Set[str]) -> list[str]:
        """Say how its data is generated, unless the user has given it."""
        spread = "uniform" if is_integer(self.dtype) else "standard normal"
        main = self.operator.family.operands[0]
        return [] if main in supplied else [f"{spread} {self.dtype}, seed {seed}"]

    def algorithms(self, machine: Machine) -> list[Any]:
        """List the algorithms to compare by default: MC2's, and across servers three more."""
        usual = [*OF_MC2]
        if self.operator.contract.has_algorithms and (
            width := ranks_in_a_server(machine, self.ranks)
        ):
            usual += [hierarchical(width), hierarchical(width, between="nhr"), pipeline(width)]
        offered = [each for each in usual if offers(each, self.operator.contract)]
        return offered if "algorithm" in self.operator.options else [None]

    def machine_algorithms(self, machine: Machine) -> list[Any]:
        """List the algorithms among which a user of the machine would choose the fastest."""
        return [AUTO]

    def formats(self) -> list[Any]:
        """List the formats to compare by default. None sends what the operator would."""
        return list(FORMATS) if self.operator.machine else [None, *FORMATS]

    def comm_format(self, spec: Any) -> Any:
        """Parse a format to send in. None, for the operator's own, stays None."""
        return None if spec is None else parse_encoding(spec, "format")

    @classmethod
    def row_size(cls, operator: Operator) -> str:
        """Name the size that is the length of a row that travels."""
        return "n"

    def with_rows(self, m: int) -> Self | None:
        """Return the workload with another m, if it has one."""
        return replace(self, sizes={**self.sizes, "m": m}) if "m" in self.sizes else None

    def sample(self, rows: int, seed: int, tensors: Arguments) -> list[Arguments] | None:
        """Return all ranks' arguments for about `rows` rows, if the reference measures its error.

        `tensors` has the user's data, a list for each argument of `compare`.
        """
        return None


@dataclass(frozen=True, eq=False)
class CollectiveWorkload(Workload):
    """Every rank has a tensor of the same shape. `m` counts its rows, and `n` is their length."""

    usual: ClassVar[Arguments] = {"m": 4096, "n": 4096, "shape": None, "dtype": "bfloat16"}
    small: ClassVar[Arguments] = {"shape": (128, 1024), "dtype": "float32"}

    shape: tuple[int, ...]

    @classmethod
    def _of(cls, operator: Operator, ranks: int | None, sizes: Sizes, data: Arguments) -> Self:
        if "shape" in sizes.maps[0] and sizes.maps[0].keys() & {"m", "n"}:
            raise ValueError("give shape, or m and n, but not both")
        if "x" in data:
            shape, dtype, _ = data["x"]
        else:
            lengths = (sizes["m"], sizes["n"]) if sizes["shape"] is None else sizes["shape"]
            shape = tuple(whole_number(x, "a length of shape", 0) for x in as_shape(lengths))
            dtype = sizes["dtype"]
            dtype = dtype if isinstance(dtype, Format) else plain_dtype(dtype, "dtype")
        check_size(*shape)
        shown = {"m": math.prod(shape[:-1]), "k": None, "n": math.prod(shape[-1:])}
        return cls(operator, ranks or 8, dtype, shown, shape)

    def specs(self) -> dict[str, Any]:
        return {"x": Spec(self.shape, self.dtype)}

    def arguments(
        self, rank: int, seed: int, data: Arguments, options: Arguments
    ) -> dict[str, Any]:
        x = data["x"] if "x" in data else generated(self.specs()["x"], seed, rank)
        if self._converts(options) and not isinstance(x, QuantizedTensor):
            x = kernel_input(x, "a rank's tensor")
        return {"x": x, "seed": rounding_seed(seed, rank)}

    def call(self, options: Arguments, target: Target) -> Call:
        readable = isinstance(self.dtype, Format) or self.dtype in PLAIN_DTYPES
        if self._converts(options) and not readable:
            options = {**options, "x": Spec(self.shape, FLOAT32)}
        if (counts := options.get("send_counts")) is not None and self.shape:
            lengths = block_lengths(self.shape[0], self.ranks, counts)
            options = {**options, "lengths": lengths * self.ranks}
        return super().call(options, target)

    def with_rows(self, m: int) -> Self | None:
        shape = self.shape if m == self.sizes["m"] else (m, self.sizes["n"])
        other = replace(self, sizes={**self.sizes, "m": m}, shape=shape)
        return other if len(self.shape) > 1 else None

    def _converts(self, options: Arguments) -> bool:
        """Tell whether the call reads the values. It takes any that are not plain as float32."""
        return self.operator.contract.reduces or options.get("comm_format") is not None


@dataclass(frozen=True, eq=False)
class MatmulWorkload(Workload):
    """Every rank multiplies (m, k) by (k, n)."""

    small: ClassVar[Arguments] = {"m": 1024, "k": 256, "n": 512, "dtype": "bfloat16"}
    usual: ClassVar[Arguments] = {**small, "m": 4096, "k": 1024, "n": 4096, "b_dtype": None}

    b: Encoding
    data: Arguments

    @classmethod
    def _of(cls, operator: Operator, ranks: int | None, sizes: Sizes, data: Arguments) -> Self:
        m, k, n = (whole_number(sizes[name], name, 0) for name in "mkn")
        for shape in (m, k), (k, n), (m, n):
            check_size(*shape)
        a = BFLOAT16 if data else operand_kind(sizes["dtype"], "dtype")
        b = a if sizes.get("b_dtype") is None else operand_kind(sizes["b_dtype"], "b_dtype")
        return cls(operator, ranks or 8, a, {"m": m, "k": k, "n": n}, b, data)

    def specs(self, transposed: bool = False) -> dict[str, Any]:
        (m, k, n), family = self.sizes.values(), cast(type[MatmulCall], self.operator.family)
        b = Spec((n, k) if transposed or isinstance(self.b, Format) else (k, n), self.b)
        a = Spec(family.given_shape(m, k, self.ranks), self.dtype)
        return dict(self.data) or {"a": a, "b": b}

    def arguments(
        self, rank: int, seed: int, data: Arguments, options: Arguments
    ) -> dict[str, Any]:
        specs = self.specs()
        tensors = {
            name: as_operand(data[name]) if data else generated(specs[name], seed, rank, stream)
            for stream, name in enumerate("ab")
        }
        plain = {"out_dtype": options.get("out_dtype")}
        call = cast(MatmulCall, self.call(plain, target_of(None)))
        return tensors | call.sample_tensors(np.random.default_rng(seed))

    def call(self, options: Arguments, target: Target) -> Call:
        specs = self.specs(bool(options.get("transpose_b")))
        return bind(self.operator, self.ranks, {**specs, **options}, target)

    @classmethod
    def row_size(cls, operator: Operator) -> str:
        return "k" if cast(type[MatmulCall], operator.family).sends_a else "n"

    def formats(self) -> list[Any]:
        return [None] if self._has_one_format() else super().formats()

    def comm_format(self, spec: Any) -> Any:
        is_own = self._has_one_format() and str(spec) == str(self.dtype)
        if spec is not None and not is_own and "comm_format" not in self.operator.options:
            raise ValueError(f"a format does not apply to {self.operator.name}; give its dtype")
        return None if is_own else super().comm_format(spec)

    def sample(self, rows: int, seed: int, tensors: Arguments) -> list[Arguments] | None:
        if "comm_format" in self.operator.options:
            return None
        if "a" in tensors:
            return [{"a": take_rows(as_rows(tensors["a"][0]), slice(rows)), "b": tensors["b"][0]}]
        return [replace(self, sizes={**self.sizes, "m": rows}).arguments(0, seed, {}, {})]

    def _has_one_format(self) -> bool:
        """Tell whether nothing travels, or only operands that cannot be converted."""
        plain = not isinstance(self.dtype, Format) and self.dtype in PLAIN_DTYPES
        sends_a = self.row_size(self.operator) == "k"
        return "comm_format" not in self.operator.options or (sends_a and not plain)


def generated(spec: Spec, seed: int, rank: int, stream: int = 0) -> Tensor:
    """Make standard normal values, or uniform integers. Each rank and `stream` is independent."""
    rng, (shape, kind, _) = np.random.default_rng([seed, rank, stream + 1]), spec
    if isinstance(kind, Format):
        return quantize(rng.standard_normal(shape, np.float32), kind)
    if is_integer(kind):
        limit = 128 if kind == np.int8 else 8
        return rng.integers(-limit, limit, shape, np.int8).astype(kind)
    return rng.standard_normal(shape, np.float32).astype(kind, copy=False)


def as_operand(x: Tensor) -> Tensor:
    """Convert float64, NumPy's default, to float32, and leave other tensors as they are."""
    wide = not isinstance(x, QuantizedTensor) and x.dtype == np.float64
    return kernel_input(x, "an operand") if wide else x


def is_vendor(tile_m: object) -> bool:
    """Tell whether a tile_m asks for the vendor's cut."""
    return isinstance(tile_m, str) and tile_m.lower() == VENDOR
