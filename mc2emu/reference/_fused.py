"""The fused operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.machines._chips import A3, chip_of
from mc2emu.machines.cutter._input import Phase
from mc2emu.reference import _cube
from mc2emu.reference._fused_base import FusedReference
from mc2emu.reference._orders import reference_algorithm
from mc2emu.reference._quantize import parts_of


def matmul_all_reduce(a: Sequence[Tensor], b: Sequence[Tensor], **options: Any) -> list[Array]:
    """Compute what Communicator.matmul_all_reduce returns on each rank."""
    return _AllReduce(a, b, options).results()


def matmul_reduce_scatter(a: Sequence[Tensor], b: Sequence[Tensor], **options: Any) -> list[Array]:
    """Compute what Communicator.matmul_reduce_scatter returns on each rank."""
    return _ReduceScatter(a, b, options).results()


def all_gather_matmul(a: Sequence[Tensor], b: Sequence[Tensor], **options: Any) -> list[Any]:
    """Compute what Communicator.all_gather_matmul returns on each rank."""
    return _AllGather(a, b, options).results()


def matmul_all_reduce_add_rms_norm(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    residual: Sequence[Array] | Array,
    gamma: Sequence[Array] | Array,
    **options: Any,
) -> list[tuple[Array, Array]]:
    """Compute what Communicator.matmul_all_reduce_add_rms_norm returns on each rank."""
    arguments = {**options, "residual": residual, "gamma": gamma}
    return _AllReduceNorm(a, b, arguments).results()


def matmul_all_to_all(a: Sequence[Tensor], b: Sequence[Tensor], **options: Any) -> list[Array]:
    """Compute what Communicator.matmul_all_to_all returns on each rank."""
    return _AllToAllAfter(a, b, options).results()


def all_to_all_matmul(a: Sequence[Tensor], b: Sequence[Tensor], **options: Any) -> list[Any]:
    """Compute what Communicator.all_to_all_matmul returns on each rank."""
    return _AllToAllBefore(a, b, options).results()


class _AllReduce(FusedReference):
    op, phase = "matmul_all_reduce", Phase.REDUCE

    def _communicated(self, products: list[Array]) -> list[Any]:
        sums = products if self._debug_mode == 1 else self._all_reduce(products)
        return [total.reshape(*self._a[0].shape[:-1], total.shape[1]) for total in sums]

    def _all_reduce(self, products: list[Array]) -> list[Array]:
        options = self._options
        if "comm_quant_scale_1" in options:
            scales = options["comm_quant_scale_1"], options["comm_quant_scale_2"]
            return [_cube.static_int8_sum(products, *scales)] * self._size
        gather = options.get("comm_format") if self._algorithm.gathers else None
        turns = [
            self._reduction(
                (p[start:stop] for p in products), self._chip_sum(), turn, gather_format=gather
            ).all_reduce()
            for turn, (start, stop) in enumerate(self._turns(*products[0].shape))
        ]
        return [np.concatenate(bands) for bands in zip(*turns, strict=True)]


class _AllReduceNorm(_AllReduce):
    op = "matmul_all_reduce_add_rms_norm"

    @np.errstate(all="ignore")
    def exact(self) -> list[Array]:
        total, own = super().exact()[0], self._options
        y = total + own["residual"].reshape(total.shape).astype(np.float64)
        rms = np.sqrt(
            np.square(y).sum(axis=1, keepdims=True) / y.shape[1] + own.get("epsilon", 1e-6)
        )
        return [np.stack([y, y / rms * own["gamma"].astype(np.float64)])] * self._size

    def _communicated(self, products: list[Array]) -> list[Any]:
        sums = products if self._debug_mode == 1 else self._all_reduce(products)
        few = None
        if self._machine and chip_of(self._machine):
            heights = np.diff(self._turns(*products[0].shape)).ravel()
            few = np.repeat(heights <= 2 * self._machine.cube_cores, heights)
        return [
            _cube.add_rms_norm(total, own["residual"], own["gamma"], own.get("epsilon", 1e-6), few)
            for total, own in zip(sums, self.own, strict=True)
        ]


class _ReduceScatter(FusedReference):
    op, phase = "matmul_reduce_scatter", Phase.SCATTER

    def exact(self) -> list[Array]:
        return np.split(super().exact()[0], self._size)

    def _communicated(self, products: list[Array]) -> list[Any]:
        size, (m, n) = self._size, products[0].shape
        if m % size:
            raise ValueError(f"{size} ranks do not divide a's {m} rows")
        slices = [product.reshape(size, m // size, n) for product in products]
        if self._debug_mode == 1:
            return [slices[rank][rank] for rank in range(size)]

        chip_sum = self._chip_sum()
        by_turns = self._algorithm.lanes != 2 or self._whole_rings(m // size, n)
        if self._algorithm.lanes == 2:
            chip_sum = chip_sum._replace(
                ring_window=(chip_sum.ring_window or 200 << 20) if by_turns else None
            )

        height, half = m // size, math.ceil(m / size / 2)
        if by_turns:
            turns = [np.arange(start, stop) for start, stop in self._turns(height, n)]
        else:
            # One ring takes the front half of a slice, and the other takes the rest from the end.
            # With an odd number of rows, the front half has one more.
            turns = [
                np.r_[start:stop, max(height - stop, half) : height - start]
                for start, stop in self._turns_that_matter(half, n)
            ]
        sums = [np.empty((height, n), self._out) for _ in slices]
        for turn, rows in enumerate(turns):
            reduction = self._reduction(
                (np.concatenate(x[:, rows]) for x in slices), chip_sum, turn
            )
            for own, band in zip(sums, reduction.reduce_scatter(by_rows=not by_turns), strict=True):
                own[rows] = band
        return sums

    def _whole_rings(self, rows: int, n: int) -> bool:
        """Tell whether each turn is a double ring of its own, as on Atlas A3."""
        is_ring = self._algorithm == reference_algorithm("doublering")
        on_a3 = is_ring and chip_of(self._machine) is A3
        if self._msg:
            return (rows > 1 or on_a3) and n > 0 and sum(self._given_heights(n) or ()) == rows
        return on_a3 or isinstance(self._options.get("tile_m"), str)


class _AllGather(FusedReference):
    op, phase = "all_gather_matmul", Phase.GATHER

    @np.errstate(all="ignore")
    def exact(self) -> list[Array]:
        rows = np.concatenate(self._input_rows).astype(np.float64)
        return [rows @ b for b in self.weights]

    def _communicated(self, products: list[Array]) -> list[Any]:
        if not self._options.get("return_gathered"):
            return products
        return [(product, self._gathered(rank)) for rank, product in enumerate(products)]

    def _multiplied_rows(self) -> list[Array]:
        if "pertoken_scale" in self._options:
            scales = [np.ravel(own["pertoken_scale"]) for own in self.own]
            for rank, own in enumerate(self.own):
                own["pertoken_scale"] = self._stacked(scales, rank)
        sent = [_cube.rows_of(self._converted(x, rank)) for rank, x in enumerate(self._input_rows)]
        return [self._stacked(sent, rank) for rank in range(self._size)]

    def _product_dtype(self) -> DType:
        return self._out

    def _stacked(self, parts: Sequence[Array], rank: int) -> Array:
        """Concatenate the ranks' parts. In cube-only debug mode, other ranks' parts are zeros."""
        own = [x if index == rank else np.zeros(x.shape, x.dtype) for index, x in enumerate(parts)]
        return np.concatenate(own if self._debug_mode == 1 else parts)

    def _written(self, gathered: Array, rank: int) -> Array:
        """With has_comm_out 0 the server skips a rank's own block, whose bytes stay zero."""
        if self._msg and not self._msg.has_comm_out:
            np.split(gathered, self._size)[rank].view(np.uint8).fill(0)
        return gathered

    def _gathered(self, rank: int) -> Tensor:
        first = self._a[0]
        if not isinstance(first, QuantizedTensor):
            return self._written(self.rows[rank].astype(first.dtype.newbyteorder("=")), rank)
        quantized = [x for x in self._a if isinstance(x, QuantizedTensor)]
        planes = zip(*map(parts_of, quantized), strict=True)
        data, scales, *own = (self._stacked(plane, rank) for plane in planes)
        data, scales = self._written(data, rank), self._written(scales, rank)
        each = (x.repeat(math.prod(first.shape[1:-1])) for x in own)
        shape = self.rows[rank].shape
        return QuantizedTensor(
            data.ravel(), scales.ravel(), first.format, shape, first.scale_rule, 0, *each
        )


class _AllToAll(FusedReference):
    def _sent(self, blocks: list[Array], rank: int) -> list[Array]:
        """Return a rank's blocks as they arrive. A turn sends the same rows of each."""
        bands = []
        for turn, (start, stop) in enumerate(self._turns_that_matter(*blocks[0].shape)):
            own = np.concatenate([block[start:stop] for block in blocks])
            bands.append(np.split(_cube.rows_of(self._converted(own, rank, turn)), self._size))
        return list(map(np.concatenate, zip(*bands, strict=True)))


class _AllToAllAfter(_AllToAll):
    op = "matmul_all_to_all"

    @np.errstate(all="ignore")
    def exact(self) -> list[Array]:
        operands = zip(self.rows, self.weights, strict=True)
        blocks = (np.hsplit(a.astype(np.float64) @ b, self._size) for a, b in operands)
        return list(map(np.vstack, zip(*blocks, strict=True)))

    def _communicated(self, products: list[Array]) -> list[Any]:
        blocks = (self._sent(np.hsplit(x, self._size), rank) for rank, x in enumerate(products))
        return [np.vstack(own).astype(self._out) for own in zip(*blocks, strict=True)]


class _AllToAllBefore(_AllToAll):
    op = "all_to_all_matmul"

    @np.errstate(all="ignore")
    def exact(self) -> list[Array]:
        operands = zip(self._swapped(self._input_rows), self.weights, strict=True)
        return [a.astype(np.float64) @ b for a, b in operands]

    def _communicated(self, products: list[Array]) -> list[Any]:
        if not self._options.get("return_gathered"):
            return products
        dtype = np.asarray(self._a[0]).dtype.newbyteorder("=")
        return [(y, rows.astype(dtype)) for y, rows in zip(products, self.rows, strict=True)]

    def _multiplied_rows(self) -> list[Array]:
        own = (self._sent(np.split(x, self._size), rank) for rank, x in enumerate(self._input_rows))
        return self._swapped(list(map(np.concatenate, own)))

    def _product_dtype(self) -> DType:
        return self._out

    def _swapped(self, xs: list[Array]) -> list[Array]:
        return list(map(np.hstack, zip(*(np.split(x, self._size) for x in xs), strict=True)))


class _OneRank(FusedReference):
    op = "matmul"

    def _communicated(self, products: list[Array]) -> list[Any]:
        return [x.reshape(*self._a[0].shape[:-1], x.shape[1]) for x in products]


_SUMS = _AllReduce, _ReduceScatter, _AllReduceNorm
_OTHERS = _AllGather, _AllToAllAfter, _AllToAllBefore, _OneRank
FUSED_REFERENCES = {kind.op: kind for kind in (*_SUMS, *_OTHERS)}
