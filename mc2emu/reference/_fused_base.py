"""The base class of the fused operators' references: options, products, turns and sums."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np

from mc2emu.formats._dtypes import (
    BFLOAT16,
    FLOAT32,
    PLAIN_DTYPES,
    Array,
    DType,
    as_array,
    plain_dtype,
)
from mc2emu.formats._format import (
    Format,
    distinct_name,
    has_tensor_scale,
    is_stochastic,
    parse_encoding,
)
from mc2emu.formats._levels import parse_levels
from mc2emu.formats._noise import parse_seed
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, as_tensor
from mc2emu.machines._chips import A950, chip_of
from mc2emu.machines._machine import accepted
from mc2emu.machines._scope import CallFacts
from mc2emu.machines.cutter._cut import vendor_cut
from mc2emu.machines.cutter._input import HostInput, Phase
from mc2emu.reference import _cube
from mc2emu.reference._chips import (
    ChipSumRules,
    default_algorithm,
    hccl_chip_sum,
    in_levels,
    named_machine,
    placed_algorithm,
    ruling,
)
from mc2emu.reference._collectives import quantizes, sum_facts
from mc2emu.reference._elements import key_of
from mc2emu.reference._orders import reference_algorithm
from mc2emu.reference._quantize import quantize
from mc2emu.reference._reduction import Reduction

_PER_RANK = {"bias", "x3", "dequant_scale", "pertoken_scale", "antiquant_scale", "antiquant_offset"}
_PER_RANK |= {"comm_quant_scale_1", "comm_quant_scale_2", "residual", "gamma", "late_bias"}
_OF_THE_SUM = {"partial_format", "gather_format", "deterministic"}
_FORMATS = "comm_format", "partial_format", "gather_format"
_OTHERS = {"out_dtype", "algorithm", "tile_m", "msg", "comm_format", "scale_rule", "accumulate"}
_OTHERS |= {"transpose_b", "antiquant_group_size", "return_gathered", "epsilon"}
_OTHERS |= {"machine", "places", "comm_mode", "seed"}
_COMM_ALGS = {1: "fullmesh", 2: "doublering", 3: "switchwing"}


class FusedReference(ABC):
    """A fused operator on all ranks. It trusts an Mc2Msg; only the Communicator validates one."""

    op: ClassVar[str]
    phase: ClassVar[Phase | None] = None  # if the vendor's cut is known

    @np.errstate(all="ignore")
    def __init__(
        self, a: Sequence[Tensor], b: Sequence[Tensor], options: Mapping[str, Any]
    ) -> None:
        if unknown := options.keys() - _PER_RANK - _OF_THE_SUM - _OTHERS:
            raise TypeError(f"the operator has no option {min(unknown)!r}")
        if len(a) != len(b) or not len(a):
            raise ValueError(f"a and b must hold one tensor per rank, got {len(a)} and {len(b)}")
        a, b = list(map(as_tensor, a)), list(map(as_tensor, b))
        self._a, self._size = a, len(a)
        self.own = [_own(options, rank, len(a)) for rank in range(len(a))]
        self._options = options = self.own[0]
        self._msg = options.get("msg")
        self._debug_mode = self._msg.debug_mode if self._msg else 0
        self._kinds = [
            x.format if isinstance(x, QuantizedTensor) else x.dtype for x in (a[0], b[0])
        ]
        self._narrow_weights, self._block = _is_narrow(b[0]), _cube.block_of(a[0], b[0])
        self._machine = machine = named_machine(options.get("machine"), options.get("places"))
        self._on_950 = chip_of(machine) is A950
        # Before the Ascend 950, an 8-bit scatter has kernels of its own, as "aiv" has.
        narrow = _is_narrow(a[0]) and self.phase is not Phase.REDUCE and not self._on_950
        self._hccl = None if narrow or options.get("comm_mode") == "aiv" else machine
        plain = not isinstance(a[0], QuantizedTensor) and a[0].dtype.name in map(str, PLAIN_DTYPES)
        default_out = np.asarray(a[0]).dtype if plain else BFLOAT16
        self._out = plain_dtype(options.get("out_dtype", default_out), "out_dtype")

        self.weights = [_cube.weights_of(*rank) for rank in zip(a, b, self.own, strict=True)]
        self._input_rows = [_cube.rows_of(x) for x in a]
        self.rows = self._multiplied_rows()
        algorithm = options.get("algorithm")
        if algorithm is None or (machine and algorithm == "auto"):
            algorithm = _COMM_ALGS.get(self._msg.comm_alg if self._msg else 0) or self._chosen()
        self._algorithm = placed_algorithm(algorithm, machine, self._size)
        ranks = zip(self.rows, self.weights, self.own, strict=True)
        self._accumulators = [_cube.accumulate(*rank, self._block) for rank in ranks]

    def _chosen(self) -> str | None:
        """Name the machine's algorithm for a sum. No other collective's changes a bit."""
        options, machine, size = self._options, self._machine, self._size
        if machine is None or self.phase not in (Phase.REDUCE, Phase.SCATTER):
            return None
        (m, k), n = self.rows[0].shape, self.weights[0].shape[1]
        a, b = map(distinct_name, self._kinds)
        sent = parse_encoding(options.get("comm_format", self._out), "comm_format")
        gather = options.get("gather_format", None if sent == self._out else sent)
        facts = sum_facts(Spec((m, n), sent), options.get("partial_format"), gather)
        facts |= {"m": m, "k": k, "n": n, "dtype": a, "b_dtype": "same" if a == b else b}
        call = CallFacts(self.op, facts | {"comm_mode": options.get("comm_mode", "default")})
        ordered, gathers = options.get("deterministic", False), gather is not None
        rule = ruling(machine, size, call, self.op, self.phase.value, ordered, gathers)
        quantized = quantizes(None, *(options.get(name) for name in _FORMATS))
        name = str(rule.algorithm) if rule else default_algorithm(self._hccl, quantized, ordered)
        kernel = accepted(machine, self.op)
        has_kernel = kernel and not any(kernel.misses(CallFacts(self.op, {"ranks": size})))
        return name if has_kernel else in_levels(name, machine, size, ordered)

    @np.errstate(all="ignore")
    def adopt(self, observed: Sequence[Iterable[tuple[Any, Array]]]) -> bool | None:
        """Continue from the ranks' own accumulators, and tell whether they are near the ideal ones.

        This is for BLAS's float32 sums, which have no fixed bits. Return None if there are none.
        """
        near = []
        ranks = zip(self.rows, self.weights, self._accumulators, observed, strict=True)
        for a, b, ideal, parts in ranks:
            for rows, accumulator in parts:
                # In any order, each of K terms meets at most K roundings, or a subnormal step.
                size = (np.abs(a[rows]) @ np.abs(b)).astype(np.float64)
                bound = (len(b) + 2) * (2.0**-24 * size + 2.0**-149)
                near.append(
                    np.all((np.abs(accumulator - ideal[rows]) <= bound) | ~np.isfinite(bound))
                )
                ideal[rows] = accumulator
        return all(near) if near else None

    @np.errstate(all="ignore")
    def results(self) -> list[Any]:
        """Return each rank's result."""
        products = [
            _cube.finish(accumulator, self._product_dtype(), own)
            for accumulator, own in zip(self._accumulators, self.own, strict=True)
        ]
        if self._debug_mode == 4:
            products = [np.zeros_like(product) for product in products]
        return self._communicated(products)

    @np.errstate(all="ignore")
    def exact(self) -> list[Array]:
        """Return each rank's result in float64, with no bias, output scales or comm_format."""
        operands = zip(self._input_rows, self.weights, strict=True)
        return [sum((a.astype(np.float64) @ b for a, b in operands), np.zeros(()))] * self._size

    @abstractmethod
    def _communicated(self, products: list[Array]) -> list[Any]: ...

    def _multiplied_rows(self) -> list[Array]:
        return self._input_rows

    def _product_dtype(self) -> DType:
        return FLOAT32 if "comm_format" in self._options and self._debug_mode != 1 else self._out

    def _turns(self, rows: int, n: int) -> list[tuple[int, int]]:
        if not rows * n:
            return [(0, rows)]
        if (heights := self._given_heights(n)) is not None:
            edges = [0, *accumulate(heights)]
            if edges[-1] != rows:
                raise ValueError(f"msg covers {edges[-1]} rows, expected {rows}")
        else:
            height = self._options.get("tile_m", 128 * math.ceil(rows / 8 / 128))
            edges = [*range(0, rows, height), rows]
        return list(pairwise(edges))

    def _turns_that_matter(self, rows: int, n: int) -> list[tuple[int, int]]:
        """List the turns if a format rounds stochastically, or has a tensor scale.

        Otherwise they affect no bit, so return one turn of all rows.
        """
        specs = (self._options[name] for name in _FORMATS if name in self._options)
        formats = [x for spec in specs for x in parse_levels(spec, "format")]
        if any(is_stochastic(x) or has_tensor_scale(x) for x in formats):
            return self._turns(rows, n)
        return [(0, rows)]

    def _given_heights(self, n: int) -> list[int] | None:
        """List the rows of each turn, if a message or the vendor's host decides them."""
        if msg := self._msg:
            lead = "send_cnt" if self._debug_mode == 4 and msg.comm_type == 2 else "recv_cnt"
            counts = [getattr(msg, lead)] * (msg.turn_num - msg.tail_num)
            row = n * (self._size if msg.comm_type == 10 else 1)  # an all-to-all's n is a block's
            return [x // row for x in counts + [getattr(msg, f"tail_{lead}")] * msg.tail_num]
        options, asked = self._options, isinstance(self._options.get("tile_m"), str)
        if asked and (self._machine is None or options["tile_m"].lower() != "vendor"):
            raise TypeError(
                "tile_m must be a whole number, or 'vendor' where a machine is given; "
                f"got {options['tile_m']!r}"
            )
        if self._machine is None or self.phase is None or ("tile_m" in options and not asked):
            return None
        sent = parse_encoding(options.get("comm_format", self._out), "comm_format")
        work = HostInput(
            machine=self._machine,
            op=self.op,
            phase=self.phase,
            ranks=self._size,
            m=len(self.rows[0]),
            k=len(self.weights[0]),
            n=n,
            a=self._kinds[0],
            b=self._kinds[1],
            out=self._out,
            comm_format=None if sent == self._out else sent,
            static_int8="comm_quant_scale_1" in options,
            deterministic=bool(options.get("deterministic")),
            comm_mode=options.get("comm_mode"),
        )
        if not asked and any(work.uncovered()):
            return None
        tiles, tile_m, tails, tail_m = vendor_cut(work)
        return [tile_m] * tiles + [tail_m] * tails

    def _chip_sum(self) -> ChipSumRules:
        """Return how the chip sums the products."""
        options, size = self._options, self._size
        ccu, reduces = options.get("comm_mode") == "ccu", self.phase is Phase.REDUCE
        if self._on_950 and self._hccl and self._algorithm == reference_algorithm("fullmesh"):
            if quantizes(None, options.get("comm_format")):
                return ChipSumRules(ascending=reduces)
            deep = len(self.weights[0]) >= 4608 and self._narrow_weights
            if (size == 4 or (size == 8 and not (ccu and deep))) if reduces else ccu:
                return ChipSumRules(ascending=True, in_float32=True, from_zero=True)
        return hccl_chip_sum(self._hccl, self._algorithm, size, ccu)

    def _reduction(
        self, products: Iterable[Array], chip_sum: ChipSumRules, turn: int, **defaults: Any
    ) -> Reduction:
        options = {name: value for name, value in self._options.items() if name in _OF_THE_SUM}
        parts = [self._converted(x, rank, turn) for rank, x in enumerate(products)]
        options["seed"] = self._seed(0, turn)
        return Reduction(parts, self._algorithm, chip_sum, self._out, **defaults | options)

    def _seed(self, rank: int, turn: int) -> int:
        return key_of(parse_seed(self._options.get("seed")), rank, turn)

    def _converted(self, x: Array, rank: int, turn: int = 0) -> Tensor:
        if "comm_format" not in self._options:
            return x
        encoding = parse_encoding(self._options["comm_format"], "comm_format")
        if isinstance(encoding, Format):
            rule = self._options.get("scale_rule", "floor")
            return quantize(x, encoding, rule, seed=self._seed(rank, turn))
        return x.astype(encoding)


def _is_narrow(x: Tensor) -> bool:
    return isinstance(x, QuantizedTensor) or x.itemsize == 1


def _own(options: Mapping[str, Any], rank: int, size: int) -> dict[str, Any]:
    """Return the options that a rank gives."""
    own = dict(options)
    for name in _PER_RANK & own.keys():
        if isinstance(own[name], list | tuple):
            if len(own[name]) != size:
                raise ValueError(f"{name} as a list must have one entry for each of {size} ranks")
            own[name] = own[name][rank]
        if hasattr(own[name], "shape"):
            own[name] = as_array(own[name])
    return {name: value for name, value in own.items() if value is not None}
