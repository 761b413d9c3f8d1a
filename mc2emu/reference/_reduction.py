"""A sum over ranks: who adds each element, in which order, and where it rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, Array, plain_dtype
from mc2emu.formats._format import Encoding, EncodingLike, Format, has_tensor_scale, parse_encoding
from mc2emu.formats._levels import LevelsLike, parse_levels
from mc2emu.formats._noise import parse_seed
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.reference._chips import (
    ChipSumRules,
    level_owners,
    mesh_owners,
    ring_lanes,
    ring_owners,
    ruled_owners,
)
from mc2emu.reference._elements import key_of
from mc2emu.reference._orders import OwnAlgorithm, Tree, deterministic_order, ruled_order
from mc2emu.reference._quantize import dequantize, group_within, in_groups, in_rows, quantize_rows
from mc2emu.reference._scales import finite_amax, largest_held

_LARGEST = float(np.finfo(np.float32).max)


class _PartialSum(NamedTuple):
    """A partial sum of some units, and the ranks that have contributed to it."""

    values: Array
    units: Array  # the units' indices
    lowest: int  # the lowest contributing rank
    ranks: int  # the number of contributing ranks

    def plus(self, other: _PartialSum) -> _PartialSum:
        lowest = min(self.lowest, other.lowest)
        return _PartialSum(self.values + other.values, self.units, lowest, self.ranks + other.ranks)


class Reduction:
    """One sum over ranks. It holds each rank's values as an array of (units, elements per unit)."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        algorithm: OwnAlgorithm,
        chip_sum: ChipSumRules,
        out_dtype: DTypeLike | None = None,
        partial_format: LevelsLike | None = None,
        gather_format: EncodingLike | None = None,
        deterministic: bool | str = False,
        seed: int | None = None,
        wire_format: EncodingLike | None = None,
    ) -> None:
        if deterministic and not algorithm.reorderable:
            raise ValueError("deterministic=True cannot choose the order of this algorithm")
        if gather_format is not None and not algorithm.gathers:
            raise ValueError("gather_format does not apply: this algorithm has no all-gather phase")
        first = inputs[0]
        payload: Encoding
        if isinstance(first, QuantizedTensor):
            payload, default_out, self._rule = first.format, BFLOAT16, first.scale_rule
        else:
            payload = default_out = plain_dtype(first.dtype, "a plain input's dtype")
            self._rule = "floor"
        self._seed = parse_seed(seed, getattr(first, "seed", 0))
        self._algorithm, self._deterministic = algorithm, deterministic
        self._quantized = isinstance(payload, Format)
        self._out = default_out if out_dtype is None else plain_dtype(out_dtype, "out_dtype")
        self._chip_sum, self._shape = chip_sum, first.shape
        wide = chip_sum.in_float32 and not self._quantized
        self._wire = None if wire_format is None else parse_encoding(wire_format, "wire_format")
        if self._wire is not None and (self._quantized or deterministic):
            raise ValueError("wire_format is for unquantized inputs, and is not deterministic")
        sent = payload if self._wire is None else self._wire
        self._partials: tuple[Encoding, ...] = (FLOAT32 if wide else sent,)
        if partial_format is not None:
            self._partials = parse_levels(partial_format, "partial_format")
        self._gather: Encoding = self._out
        if gather_format is not None:
            self._gather = parse_encoding(gather_format, "gather_format")

        named = sent, *self._partials, self._gather
        group = math.lcm(*(f.group for f in named if isinstance(f, Format)))
        self.rows, self.width = math.prod(first.shape[:-1]), math.prod(first.shape[-1:])
        self.unit = group_within(group, self.width)
        self.row_units = math.ceil(self.width / self.unit)
        self._values = [self._in_units(x) for x in inputs]
        bounds = map(_bound_of, inputs, self._values) if any(map(has_tensor_scale, named)) else ()
        self._bound = np.array(min(math.fsum(bounds), _LARGEST), np.float32)  # of any sum
        # A chip cuts by bytes only where nothing is quantized, so that a unit is an element.
        self._itemsize = default_out.itemsize if group == 1 and self._wire is None else 0
        self._ascending = chip_sum.ascending and chip_sum.in_float32 != self._quantized

    @np.errstate(all="ignore")
    def reduce_scatter(self, by_rows: bool = False) -> list[Array]:
        """Return each rank's result of a reduce-scatter. `by_rows` splits lanes between rows."""
        if not self._shape:
            raise ValueError("reduce_scatter needs an axis to cut, but the inputs are scalars")
        grid = (self.rows, self.row_units) if len(self._shape) > 1 else (self.row_units,)
        blocks = np.array_split(np.arange(math.prod(grid)).reshape(grid), len(self._values))
        lanes = (self._lanes(block if by_rows else block.ravel(), not by_rows) for block in blocks)
        sums = self._sums("reduce_scatter", [list(map(np.ravel, own)) for own in lanes])
        if len(self._shape) == 1:
            ends = np.cumsum([block.size for block in sums])
            return np.split(np.concatenate(sums, axis=None)[: self.width], ends[:-1])
        return [
            in_rows(total.reshape(*block.shape, self.unit), self.width).copy()
            for total, block in zip(sums, blocks, strict=True)
        ]

    @np.errstate(all="ignore")
    def all_reduce(self) -> list[Array]:
        """Return each rank's result of an all-reduce."""
        chip_sum, size, count = self._chip_sum, len(self._values), self.rows * self.row_units
        if chip_sum.mesh_window is not None and self._itemsize:
            owners = mesh_owners(count, self._itemsize, size, chip_sum.mesh_window)
            pieces = [[np.flatnonzero(owners == rank)] for rank in range(size)]
        elif chip_sum.slices and self._itemsize:
            owners = ruled_owners(count, self._itemsize, size, chip_sum.slices, chip_sum.window)
            pieces = [[np.flatnonzero(owners == rank)] for rank in range(size)]
        elif chip_sum.ring_window is not None and self._itemsize:
            pieces = self._by_owner(
                size, *ring_owners(count, self._itemsize, size, chip_sum.ring_window)
            )
        else:
            blocks = len({block for block, _ in self._algorithm.check("all_reduce", size)[0]})
            if owned := self._own_slices(count, blocks):
                pieces = self._by_owner(blocks, *owned)
            else:
                pieces = [self._lanes(x, False) for x in np.array_split(np.arange(count), blocks)]
        shape = self.rows, self.row_units, self.unit
        grouped = (total.reshape(shape) for total in self._sums("all_reduce", pieces))
        return [in_rows(total, self.width).copy().reshape(self._shape) for total in grouped]

    def _own_slices(self, count: int, blocks: int) -> tuple[Array, Array] | None:
        if not (self._itemsize and (slices := self._algorithm.slices)):
            return None
        return level_owners(count, self._itemsize, blocks, self._chip_sum.window, slices)

    def _by_owner(self, blocks: int, owners: Array, lanes: Array) -> list[list[Array]]:
        return [
            [
                np.flatnonzero((owners == block) & (lanes == lane))
                for lane in range(self._algorithm.lanes)
            ]
            for block in range(blocks)
        ]

    def _lanes(self, block: Array, by_bytes: bool) -> list[Array]:
        size = in_ring = len(self._values)
        window, slices = self._chip_sum.ring_window, self._algorithm.slices
        if by_bytes and slices and slices[2] == 2 and self._own_slices(0, size):
            window, in_ring = self._chip_sum.window, min(slices[1][0], size)
        if window is None or not self._itemsize:
            return np.array_split(block, self._algorithm.lanes)
        rings = ring_lanes(len(block), self._itemsize, size, window, in_ring)
        return [block[rings == 0], block[rings == 1]]

    def _sums(self, op: str, pieces: list[list[Array]]) -> list[Array]:
        """Return the units that each rank ends with, given their indices by block and lane."""
        size, fixed = len(self._values), None
        if self._deterministic or self._ascending:
            width = self._chip_sum.server_ranks if self._deterministic == "strict" else None
            fixed = deterministic_order(size, self._quantized or self._ascending, width)
        # Ranks that receive the same sum share a tree object, so each is computed only once.
        known: dict[tuple[int, int, int], Array] = {}

        @cache
        def ruled(block: int) -> Tree | None:
            order, width = self._chip_sum.order, self._chip_sum.server_ranks
            return ruled_order(order, size, block, width) if order else None

        def piece(block: int, lane: int, tree: int | Tree) -> Array:
            if not len(pieces[block][lane]):
                return np.empty((0, self.unit), self._out)
            if (key := (block, lane, id(tree))) not in known:
                total = self._add(tree, pieces[block][lane])
                known[key] = self._round_trip(self._gather, total).values.astype(self._out)
            return known[key]

        results = []
        for trees in self._algorithm.check(op, size):
            numbers = np.concatenate([pieces[block][lane] for block, lane in trees])
            chosen = ((name, ruled(name[0]) or fixed or tree) for name, tree in trees.items())
            totals = np.concatenate([piece(*name, tree) for name, tree in chosen])
            results.append(totals[np.argsort(numbers, kind="stable")])
        return results

    def _add(self, tree: int | Tree, units: Array) -> _PartialSum:
        """Compute a sum in float32, leaving its last addition unrounded to the partial format."""
        if isinstance(tree, int):
            own = _PartialSum(self._values[tree][units], units, int(tree), 1)
            # A contribution that has crossed a link is an int with this attribute.
            if self._wire is not None and hasattr(tree, "sent"):
                return self._round_trip(self._wire, own)
            return own
        # A ring nests its first term once for each rank, which is too deep for recursion.
        nest = [tree]
        while not isinstance(first := nest[-1].terms[0], int):
            nest.append(first)
        total = self._add(first, units)
        starts_here = all(isinstance(term, int) for term in nest[-1].terms[:2])
        if starts_here and (self._quantized or self._chip_sum.from_zero):
            total = total._replace(values=np.float32(0) + total.values)
        for inner in reversed(nest):
            for index, term in enumerate(inner.terms[1:]):
                if index:
                    total = self._partial_sum(total, sent=False)
                total = total.plus(self._term(term, units))
            if inner is not tree:
                total = self._partial_sum(total, inner.sent, inner.level)
        return total

    def _term(self, tree: int | Tree, units: Array) -> _PartialSum:
        total = self._add(tree, units)
        return total if isinstance(tree, int) else self._partial_sum(total, tree.sent, tree.level)

    def _partial_sum(self, total: _PartialSum, sent: bool, level: int = 0) -> _PartialSum:
        """Round a partial sum: if it is sent, or under one plain format that is not the wire's."""
        partial = self._partials[min(level, len(self._partials) - 1)]
        on_links = isinstance(partial, Format) or (self._wire is not None and partial == self._wire)
        rounds = sent or (len(self._partials) == 1 and not on_links)
        return self._round_trip(partial, total) if rounds else total

    def _round_trip(self, encoding: Encoding, total: _PartialSum) -> _PartialSum:
        if not isinstance(encoding, Format):
            return total._replace(values=total.values.astype(encoding).astype(np.float32))
        values, key = np.zeros_like(total.values), key_of(self._seed, total.lowest, total.ranks)
        row, place = np.divmod(total.units, max(self.row_units, 1))
        starts = row * self.width + place * self.unit
        # A row's last unit may be short, and its padding is not part of the sum.
        lengths = np.minimum(self.width - place * self.unit, self.unit)
        for length in np.unique(lengths):
            own = lengths == length
            rows = total.values[own, :length]
            q = quantize_rows(rows, encoding, self._rule, key, starts[own], self._bound)
            values[own, :length] = dequantize(q)
        return total._replace(values=values)

    def _in_units(self, x: Tensor) -> Array:
        values = dequantize(x) if isinstance(x, QuantizedTensor) else x.astype(np.float32)
        return in_groups(values.reshape(self.rows, self.width), self.unit).reshape(-1, self.unit)


def _bound_of(x: Tensor, values: Array) -> float:
    """Return the largest magnitude that a tensor's own scale admits, or else that it holds."""
    if isinstance(x, QuantizedTensor) and x.tensor_scale is not None:
        return float(np.max(x.tensor_scale)) * largest_held(x.format)
    return float(finite_amax(values))
