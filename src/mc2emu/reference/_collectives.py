"""Reduce-scatter, all-reduce and all-gather."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mc2emu.formats._dtypes import BFLOAT16, Array, plain_dtype
from mc2emu.formats._format import Encoding, EncodingLike, Format, parse_encoding
from mc2emu.formats._tensor import QuantizedTensor, Tensor, as_tensor
from mc2emu.reference._orders import OwnAlgorithm, Tree, deterministic_order, stated
from mc2emu.reference._quantize import dequantize, group_within, in_groups, in_rows, quantize


@np.errstate(all="ignore")
def reduce_scatter(
    inputs: Sequence[Tensor],
    *,
    algorithm: str | OwnAlgorithm | None = None,
    out_dtype: DTypeLike | None = None,
    partial_format: EncodingLike | None = None,
    deterministic: bool = False,
) -> list[Array]:
    """State what Communicator.reduce_scatter returns on each rank."""
    inputs = alike(inputs, first_axis=0)
    job = _Reduction(inputs, stated(algorithm), out_dtype, partial_format, None, deterministic)
    shape, size = inputs[0].shape, len(inputs)
    if not shape:
        raise ValueError("reduce_scatter needs an axis to cut, but the inputs are scalars")
    units = np.arange(job.rows * job.row_units)
    if len(shape) == 1:
        sums = job.sums("reduce_scatter", np.array_split(units, size))
        ends = np.cumsum([block.size for block in sums])
        return np.split(np.concatenate(sums, axis=None)[: job.width], ends[:-1])
    rows = np.array_split(units.reshape(job.rows, job.row_units), size)
    sums = job.sums("reduce_scatter", [block.ravel() for block in rows])
    return [
        in_rows(total.reshape(*block.shape, job.unit), job.width).copy()
        for total, block in zip(sums, rows, strict=True)
    ]


@np.errstate(all="ignore")
def all_reduce(
    inputs: Sequence[Tensor],
    *,
    algorithm: str | OwnAlgorithm | None = None,
    out_dtype: DTypeLike | None = None,
    partial_format: EncodingLike | None = None,
    deterministic: bool = False,
    gather_format: EncodingLike | None = None,
) -> list[Array]:
    """State what Communicator.all_reduce returns on each rank."""
    inputs, algorithm = alike(inputs, first_axis=0), stated(algorithm)
    job = _Reduction(inputs, algorithm, out_dtype, partial_format, gather_format, deterministic)
    blocks = len({block for block, _ in algorithm.check("all_reduce", len(inputs))[0]})
    sums = job.sums("all_reduce", np.array_split(np.arange(job.rows * job.row_units), blocks))
    grouped = (total.reshape(job.rows, job.row_units, job.unit) for total in sums)
    return [in_rows(total, job.width).copy().reshape(inputs[0].shape) for total in grouped]


def all_gather(
    inputs: Sequence[Tensor], *, algorithm: str | OwnAlgorithm | None = None
) -> list[Any]:
    """State what Communicator.all_gather returns on each rank; no algorithm changes it."""
    inputs = alike(inputs, first_axis=1)
    stated(algorithm).check("all_gather", len(inputs))
    return [joined(inputs) for _ in inputs]


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors of one kind along axis 0."""
    quantized = [x for x in parts if isinstance(x, QuantizedTensor)]
    if not quantized:
        return np.concatenate([np.asarray(x) for x in parts])
    first = quantized[0]
    shape = (sum(q.shape[0] for q in quantized), *first.shape[1:])
    lengths = [q.shape[0] for q in quantized if q.shape[0]]
    if len(shape) == 1 and any(length % first.format.group for length in lengths[:-1]):
        raise ValueError(f"1-D {first.format} tensors join only between groups, got {lengths}")
    data, scales = (
        np.concatenate(x) for x in zip(*((q.data, q.scales) for q in quantized), strict=True)
    )
    return QuantizedTensor(data, scales, first.format, shape, first.scale_rule)


class _Reduction:
    """Every rank's values as an array of (unit, element in it), and how their sums round."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        algorithm: OwnAlgorithm,
        out_dtype: DTypeLike | None,
        partial_format: EncodingLike | None,
        gather_format: EncodingLike | None,
        deterministic: bool,
    ) -> None:
        if deterministic and not algorithm.reorderable:
            raise ValueError("deterministic=True cannot choose the order of this algorithm")
        if gather_format is not None and not algorithm.gathers:
            raise ValueError("gather_format does not apply: this algorithm has no all-gather phase")
        first = inputs[0]
        payload: Encoding
        if isinstance(first, QuantizedTensor):
            payload, natural, self._rule = first.format, BFLOAT16, first.scale_rule
        else:
            payload = natural = plain_dtype(first.dtype, "a plain input's dtype")
            self._rule = "floor"
        self._algorithm, self._deterministic = algorithm, deterministic
        self._quantized = isinstance(payload, Format)
        self._out = natural if out_dtype is None else plain_dtype(out_dtype, "out_dtype")
        self._partial = _given(partial_format, "partial_format", payload)
        self._gather = _given(gather_format, "gather_format", self._out)

        named = payload, self._partial, self._gather
        group = max((f.group for f in named if isinstance(f, Format)), default=1)
        self.rows, self.width = math.prod(first.shape[:-1]), math.prod(first.shape[-1:])
        self.unit = group_within(group, self.width)
        self.row_units = math.ceil(self.width / self.unit)
        self._values = [self._in_units(x) for x in inputs]

    def sums(self, op: str, blocks: list[Array]) -> list[Array]:
        """Return the units that each rank ends with, given the numbers of each block's units."""
        size = len(self._values)
        orders = self._algorithm.check(op, size)
        lanes = self._algorithm.lanes
        fixed = deterministic_order(size, self._quantized) if self._deterministic else None
        # Ranks that receive one sum name one tree, which is then worked out once.
        known: dict[tuple[int, int, int], Array] = {}

        def piece(block: int, lane: int, tree: int | Tree) -> Array:
            if (key := (block, lane, id(tree))) not in known:
                total = self._add(tree, np.array_split(blocks[block], lanes)[lane])
                known[key] = self._through(self._gather, total).astype(self._out)
            return known[key]

        return [
            np.concatenate([piece(*name, fixed or trees[name]) for name in sorted(trees)])
            for trees in orders
        ]

    def _add(self, tree: int | Tree, units: Array) -> Array:
        """Work out a sum in float32, all but the rounding of its last addition."""
        if isinstance(tree, int):
            return self._values[tree][units]
        # A ring nests its first term once for each rank, which is too deep for recursion.
        nest = [tree]
        while not isinstance(first := nest[-1].terms[0], int):
            nest.append(first)
        total: Array = self._values[first][units]
        if self._quantized and all(isinstance(term, int) for term in nest[-1].terms[:2]):
            total = np.float32(0) + total
        for inner in reversed(nest):
            for index, term in enumerate(inner.terms[1:]):
                if index:
                    total = self._partial_sum(total, sent=False)
                total = total + self._term(term, units)
            if inner is not tree:
                total = self._partial_sum(total, inner.sent)
        return total

    def _term(self, tree: int | Tree, units: Array) -> Array:
        total = self._add(tree, units)
        return total if isinstance(tree, int) else self._partial_sum(total, tree.sent)

    def _partial_sum(self, total: Array, sent: bool) -> Array:
        rounds = sent or not isinstance(self._partial, Format)
        return self._through(self._partial, total) if rounds else total

    def _through(self, encoding: Encoding, x: Array) -> Array:
        if isinstance(encoding, Format):
            return dequantize(quantize(x, encoding, self._rule))
        return x.astype(encoding).astype(np.float32)

    def _in_units(self, x: Tensor) -> Array:
        values = dequantize(x) if isinstance(x, QuantizedTensor) else x.astype(np.float32)
        return in_groups(values.reshape(self.rows, self.width), self.unit).reshape(-1, self.unit)


def _given(spec: EncodingLike | None, argument: str, default: Encoding) -> Encoding:
    return default if spec is None else parse_encoding(spec, argument)


def alike(inputs: Sequence[Tensor], first_axis: int) -> list[Tensor]:
    """Return the ranks' inputs, which must be of one kind, and of one shape from an axis on."""
    inputs = list(map(as_tensor, inputs))
    if len(inputs) == 0:
        raise ValueError("inputs must hold one tensor for each rank, got none")
    kinds = [
        f"{x.format} {x.scale_rule} {x.shape[first_axis:]}"
        if isinstance(x, QuantizedTensor)
        else f"{x.dtype.name} {x.shape[first_axis:]}"
        for x in inputs
    ]
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(f"the inputs differ: rank 0 has {kinds[0]}, rank {rank} has {kind}")
    return inputs
