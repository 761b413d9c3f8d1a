"""Combine: each expert's row goes back to its token, where the rows are weighted and added."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mc2emu.calls._call import Arguments, Call, Device, Request, Work
from mc2emu.calls._jobs import Job
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, DType, as_array, new_array
from mc2emu.formats._format import COMBINE_INT8, Format
from mc2emu.formats._kernel import EncodedRows, add_rows, plain_rows
from mc2emu.formats._tensor import Spec
from mc2emu.moe._routing import ExpertLayer, Hop, Pairs, numbered_within
from mc2emu.moe._row_layout import layout_of, rows_of
from mc2emu.moe._tokens import TokenCall, TokenWork
from mc2emu.moe._wire import RowWire, wire_for
from mc2emu.npu._operands import floats
from mc2emu.npu._rms_norm import EPSILON, AddRmsNorm

# NumPy adds this many elements at a time, so that they stay in the cache.
_BLOCK_ELEMENTS = 1 << 16


class _Addends(NamedTuple):
    """The terms of each token's sum: row indices into the concatenated sources, or -1."""

    sources: list[EncodedRows]
    picks: Array
    weights: Array

    def with_last_term(self, rows: Array, marks: Array) -> _Addends:
        """Append rows[token] to the sum of each token that `marks` selects."""
        picks = np.where(marks, _count(self.sources) + np.arange(len(rows))[:, None], -1)
        weights = np.hstack([self.weights, np.ones(marks.shape, FLOAT32)])
        return _Addends([*self.sources, plain_rows(rows)], np.hstack([self.picks, picks]), weights)


class Combine(TokenCall):
    """With the hierarchy, a relay on each server first adds its rows."""

    returns, matched = True, ("row_weights", "shared_output")
    tensors = frozenset({*matched, "mask", "weights", "original"})
    data = frozenset({"counts", "ordinals", "sources", "residual", "gamma", "epsilon"})

    @classmethod
    def _wire(cls, request: Request, layer: ExpertLayer, rule: str) -> tuple[str, RowWire]:
        arguments, relayed = request.arguments, bool(layer.server_ranks)
        shape, dtype, _ = arguments["x"]
        if len(shape) != 2 or isinstance(dtype, Format) or dtype not in PLAIN_DTYPES:
            raise ValueError(f"x must be 2-D float32, float16 or bfloat16, got {dtype} {shape}")
        if layer.copy_experts and "original" not in arguments:
            raise ValueError(
                "copy_experts return the token itself, so they need `original`, the x of dispatch"
            )
        if "row_weights" in arguments and not relayed:
            raise ValueError("row_weights are for the hierarchy; give server_ranks too")
        wire = wire_for(arguments.get("comm_format"), rule, dtype, shape[1], relayed=relayed)
        return str(dtype), wire

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _CombineWork(self, arguments, device)

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        return (self.request.arguments["x"]._replace(shape=(self.result_rows[rank], self.hidden)),)


class CombineNorm(Combine):
    """Combine with AddRmsNorm. The residual is added before the sum is rounded."""

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _CombineNormWork(self, arguments, device)

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        return *super().outputs(rank) * 2, Spec((self.result_rows[rank], 1), FLOAT32)


class _CombineWork(TokenWork):
    def __init__(self, call: TokenCall, arguments: Arguments, device: Device) -> None:
        super().__init__(call, arguments, device)
        self._x, (tokens, top_k) = as_array(arguments["x"]), self._ids.shape
        self._sum_dtype, present = self._x.dtype, call.request.arguments
        self._weights = np.ones(self._places.shape, FLOAT32)
        if "weights" in present:
            self._weights[:, :top_k] = floats(arguments["weights"], "weights", (tokens, top_k))
        self._original, self._shared = (
            floats(arguments[name], name, (tokens, call.hidden)) if name in present else None
            for name in ("original", "shared_output")
        )
        self._wires, rows, shared = [call.wire], len(self._x), None
        if call.layer.server_ranks:
            self._wires.insert(0, wire_for(None, call.scale_rule, self._x.dtype, call.hidden))
            shared = self._weights
        if "row_weights" in present:
            count = math.prod(present["row_weights"].shape)
            shared = floats(arguments["row_weights"], "row_weights", (count,))
            rows = min(rows, count)
        self.table = self._places, layout_of(arguments, rows, self._places, top_k), shared

    def settle(self, call: Call, tables: Sequence[Any]) -> Call:
        places, layouts, weights = zip(*tables, strict=True)
        self._pairs = pairs = Pairs(self._layer, places)
        self._rows = rows_of(pairs, layouts)
        if not self._layer.server_ranks:
            self._hops = [Hop(call.ranks, pairs.target, pairs.source)]
        else:
            self._hops = [
                Hop(call.ranks, pairs.target, pairs.relay),
                Hop(call.ranks, pairs.relay, pairs.source, pairs.token),
            ]
            self._relayed_weights = self._pair_weights(weights)
        jobs = self._call.hop_jobs(
            ["encode", *["weigh"] * len(self._hops)], self._hops, self._wires
        )
        return self._settled(jobs + self._last_jobs(max(map(len, places))), places, pairs.received)

    @np.errstate(all="ignore")
    def do(self, job: Job) -> None:
        if job.collective:
            self._arrived = self._exchange.send_rows(job.collective, self._held)
        elif job.kind == "encode":
            rows = self._rows[self._hops[0].sent_by(self._rank)]
            self._held = self._wires[0].encode(self._x, rows, self._exchange.allocate)
        elif job.turn == len(self._hops) - 1:
            self._total = self._sums()
        else:
            self._held = self._wire.encode(self._server_sums())

    def result(self) -> Any:
        return self._total

    def _last_jobs(self, tokens: int) -> list[Job]:
        return []

    def _pair_weights(self, weights: Sequence[Array]) -> Array:
        if "row_weights" not in self._call.extras:
            return self._pairs.column(weights)
        starts = np.cumsum([0, *map(len, weights)])
        return np.asarray(np.concatenate(weights)[starts[self._pairs.target] + self._rows])

    def _sums(self) -> Array:
        """Add each token's terms: its slots' or its servers', and then the shared output."""
        terms = self._from_servers() if self._layer.server_ranks else self._from_experts()
        if self._shared is not None:
            terms = terms.with_last_term(self._shared, self._ids.max(axis=1, keepdims=True) >= 0)
        total = new_array((len(self._ids), self._call.hidden), self._sum_dtype)
        add_rows(terms.sources, plain_rows(total), total.shape[1], terms.picks, terms.weights)
        return total

    def _from_experts(self) -> _Addends:
        pairs, own = self._pairs, np.flatnonzero(self._pairs.source == self._rank)
        picks = np.full(self._places.shape, -1)
        sources, places = self._wire.terms(self._arrived)
        picks[pairs.token[own], pairs.slot[own]] = places[self._hops[0].arrival(own)]
        if self._original is not None:
            token, slot = np.nonzero(self._ids >= self._layer.ids - self._layer.copy_experts)
            picks[token, slot] = _count(sources) + token
            sources.append(plain_rows(self._original))
        return _Addends(sources, picks, self._weights)

    def _server_sums(self) -> Array:
        """Add this server's weighted rows by fused multiply-adds.

        Sums start at -0.0, so that the first step gives exactly the product.
        """
        pairs, (first, second) = self._pairs, self._hops
        own = np.flatnonzero(pairs.relay == self._rank)
        sums, chip = second.departure(own), self._call.request.target.chip
        order = pairs.slot if chip and chip.sums_by_slot else pairs.place
        terms = np.full((second.counts[self._rank].sum(), self._call.top_k), -1)
        terms[sums, numbered_within(sums, order[own])] = own

        def products(rows: Array, column: int) -> Array:
            picked = terms[rows, column]
            weights = self._relayed_weights[picked, None].astype(np.float64)  # for exact products
            return np.asarray(self._wires[0].decode(self._arrived, first.arrival(picked)) * weights)

        return _fused_sums(terms >= 0, products, self._call.hidden, FLOAT32, -0.0)

    def _from_servers(self) -> _Addends:
        pairs, own, size = self._pairs, self._pairs.source == self._rank, self._layer.server_ranks
        picks = np.full((len(self._ids), self._layer.ranks // size), -1)
        picks[pairs.token[own], pairs.target[own] // size] = self._hops[1].arrival(own)
        if self._wire.name != COMBINE_INT8 or self._x.dtype != np.float16:
            sources, places = self._wire.terms(self._arrived)
            picks[picks >= 0] = places[picks[picks >= 0]]
            return _Addends(sources, picks, np.ones(picks.shape, FLOAT32))

        def parts(tokens: Array, server: int) -> Array:
            return self._wire.decode(self._arrived, picks[tokens, server])

        total = _fused_sums(picks >= 0, parts, self._call.hidden, self._x.dtype, 0.0)
        each = np.arange(len(total))[:, None]
        return _Addends([plain_rows(total)], each, np.ones(each.shape, FLOAT32))


class _CombineNormWork(_CombineWork):
    def __init__(self, call: TokenCall, arguments: Arguments, device: Device) -> None:
        super().__init__(call, arguments, device)
        epsilon = EPSILON if arguments.get("epsilon") is None else arguments["epsilon"]
        tensors: tuple[Any, Any] = arguments.get("residual"), arguments.get("gamma")
        self._norm = AddRmsNorm(*tensors, epsilon, len(self._ids), call.hidden)
        self._sum_dtype = FLOAT32

    def do(self, job: Job) -> None:
        if job.kind == "norm":
            self._normed = self._norm.normalize(self._total, slice(None), self._x.dtype)
        else:
            super().do(job)

    def result(self) -> tuple[Array, Array, Array]:
        return self._normed

    def _last_jobs(self, tokens: int) -> list[Job]:
        return [self._call.pass_job("norm", None, tokens)]


def _count(sources: Sequence[EncodedRows]) -> int:
    return sum(len(source.planes[0]) for source in sources)


def _fused_sums(
    present: Array, term: Callable[[Array, int], Array], width: int, dtype: DType, start: float
) -> Array:
    """For each row of `present`, add the terms of its True columns from left to right."""
    total = np.full((len(present), width), start, FLOAT32)
    for column, marks in enumerate(present.T):
        every = np.flatnonzero(marks)
        for rows in np.array_split(every, len(every) * width // _BLOCK_ELEMENTS + 1):
            total[rows] = _add_rounding_once(dtype, total[rows], term(rows, column))
    return total


def _add_rounding_once(dtype: DType, total: Array, term: Array) -> Array:
    """Add with a single rounding to `dtype`. The intermediate float64 is rounded to odd."""
    first, second = total.astype(np.float64), term.astype(np.float64)
    wide = first + second
    lost = (first - (wide - (late := wide - first))) + (second - late)
    even = (wide.view(np.int64) & 1 == 0) & (np.abs(lost) > 0)
    return np.where(even, np.nextafter(wide, lost * np.inf), wide).astype(dtype)
