"""Combine: each expert's row goes back to its token, where the rows are weighted and added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, DType, as_array, new_array
from mc2emu.formats._kernel import EncodedRows, add_rows, plain_rows
from mc2emu.fused._jobs import Job
from mc2emu.moe._call import Arguments, Routed
from mc2emu.moe._carrier import Carrier
from mc2emu.moe._routing import Hop, Pairs, expert_layer, numbered_within
from mc2emu.moe._row_layout import layout_of, rows_of
from mc2emu.moe._tokens import TokenWork
from mc2emu.moe._wire import COMBINE_INT8, RowWire, wire_for
from mc2emu.moe._workload import Maker, RoutedLoad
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


class CombineWork(TokenWork):
    """One rank's combine. With the hierarchy, a relay on each server first adds its rows."""

    returns, extras = True, ("row_weights", "shared_output")
    npu_int8 = COMBINE_INT8

    @classmethod
    def sample(cls, load: RoutedLoad, rank: int, make: Maker) -> dict[str, Any]:
        layer, ids = expert_layer(load.ranks, {"experts": load.experts}), load.ids[rank]
        chosen = np.concatenate(load.ids, axis=None) // layer.local
        # The slots are sorted by the router's score, so the weights decrease.
        weights = 1 / np.arange(1.0, ids.shape[1] + 1)
        return {
            "x": make((int(np.count_nonzero(chosen == rank)), load.hidden)),
            "expert_ids": ids,
            "weights": np.tile(weights / weights.sum(), (len(ids), 1)).astype(FLOAT32),
            "experts": load.experts,
        }

    def route(self, tables: Sequence[Any]) -> Routed:
        places, layouts, weights = zip(*tables, strict=True)
        self._pairs = pairs = Pairs(self._layer, places)
        self._rows, ranks = rows_of(pairs, layouts), self._layer.ranks
        if not self._layer.server_ranks:
            self._hops = [Hop(ranks, pairs.target, pairs.source)]
        else:
            self._hops = [
                Hop(ranks, pairs.target, pairs.relay),
                Hop(ranks, pairs.relay, pairs.source, pairs.token),
            ]
            self._relayed_weights = self._pair_weights(weights)
        jobs = [Job("encode", 0, self._hops[0].busiest()[0])]
        for turn, (hop, wire) in enumerate(zip(self._hops, self._wires, strict=True)):
            exchange = Job("exchange", turn, (), (), self.call.exchange(hop.counts, wire.row_bytes))
            jobs += exchange, Job("weigh", turn, hop.busiest()[1])
        return self._routed(pairs, places, jobs + self._last_jobs(max(map(len, places))))

    @np.errstate(all="ignore")
    def do(self, job: Job, carrier: Carrier) -> None:
        if job.call:
            self._arrived = carrier.send_rows(job.call, self._held)
        elif job.kind == "encode":
            rows = self._rows[self._hops[0].sent_by(self._rank)]
            self._held = self._wires[0].encode(self._x, rows, carrier.allocate)
        elif job.turn == len(self._hops) - 1:
            self._total = self._sums()
        else:
            self._held = self._wire.encode(self._server_sums())

    def result(self) -> Any:
        return self._total

    def _check_arguments(self, given: Arguments, rule: str) -> tuple[str, int, RowWire]:
        x, layer = as_array(given.get("x")), self._layer
        if x.ndim != 2 or x.dtype not in PLAIN_DTYPES:
            raise ValueError(f"x must be 2-D float32, float16 or bfloat16, got {x.dtype} {x.shape}")
        self._x, (tokens, top_k), hidden = x, self._ids.shape, x.shape[1]
        self._weights = np.ones(self._places.shape, FLOAT32)
        if "weights" in given:
            self._weights[:, :top_k] = floats(given["weights"], "weights", (tokens, top_k))
        self._original, self._shared = (
            floats(given[name], name, (tokens, hidden)) if name in given else None
            for name in ("original", "shared_output")
        )
        if layer.copy_experts and self._original is None:
            raise ValueError(
                "copy_experts return the token itself, so they need `original`, the x of dispatch"
            )
        relayed, rows = bool(layer.server_ranks), len(x)
        shared = self._weights if relayed else None
        if "row_weights" in given:
            if not relayed:
                raise ValueError("row_weights are for the hierarchy; give server_ranks too")
            shared = floats(given["row_weights"], "row_weights", (np.size(given["row_weights"]),))
            rows = min(rows, len(shared))
        self.table = self._places, layout_of(given, rows, self._places, top_k), shared
        wire = wire_for(given.get("comm_format"), rule, x.dtype, hidden, relayed=relayed)
        self._wires = [wire_for(None, rule, x.dtype, hidden), wire] if relayed else [wire]
        return str(x.dtype), hidden, wire

    def _last_jobs(self, tokens: int) -> list[Job]:
        return []

    def _pair_weights(self, weights: Sequence[Array]) -> Array:
        if "row_weights" not in self.call.extras:
            return self._pairs.column(weights)
        starts = np.cumsum([0, *map(len, weights)])
        return np.asarray(np.concatenate(weights)[starts[self._pairs.target] + self._rows])

    def _sum_dtype(self) -> DType:
        return self._x.dtype

    def _sums(self) -> Array:
        """Add each token's terms: its slots' or its servers', and then the shared output."""
        terms = self._from_servers() if self._layer.server_ranks else self._from_experts()
        if self._shared is not None:
            terms = terms.with_last_term(self._shared, self._ids.max(axis=1, keepdims=True) >= 0)
        total = new_array((len(self._ids), self.call.hidden), self._sum_dtype())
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
        sums, order = (
            second.departure(own),
            pairs.slot if self._traits.sums_by_slot else pairs.place,
        )
        terms = np.full((second.counts[self._rank].sum(), self.call.top_k), -1)
        terms[sums, numbered_within(sums, order[own])] = own

        def products(rows: Array, column: int) -> Array:
            picked = terms[rows, column]
            weights = self._relayed_weights[picked, None].astype(np.float64)  # for exact products
            return np.asarray(self._wires[0].decode(self._arrived, first.arrival(picked)) * weights)

        return _fused_sums(terms >= 0, products, self.call.hidden, FLOAT32, -0.0)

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

        total = _fused_sums(picks >= 0, parts, self.call.hidden, self._x.dtype, 0.0)
        each = np.arange(len(total))[:, None]
        return _Addends([plain_rows(total)], each, np.ones(each.shape, FLOAT32))


class CombineNormWork(CombineWork):
    """Combine with AddRmsNorm. The residual is added before the sum is rounded."""

    @classmethod
    def sample(cls, load: RoutedLoad, rank: int, make: Maker) -> dict[str, Any]:
        norm = {"residual": make((len(load.ids[rank]), load.hidden)), "gamma": make((load.hidden,))}
        return super().sample(load, rank, make) | norm

    def do(self, job: Job, carrier: Carrier) -> None:
        if job.kind == "norm":
            self._normed = self._norm.normalize(self._total, slice(None), self._x.dtype)
        else:
            super().do(job, carrier)

    def result(self) -> tuple[Array, Array, Array]:
        return self._normed

    def _check_arguments(self, given: Arguments, rule: str) -> tuple[str, int, RowWire]:
        dtype, hidden, wire = super()._check_arguments(given, rule)
        tensors: tuple[Any, Any] = given.get("residual"), given.get("gamma")
        self._norm = AddRmsNorm(*tensors, given.get("epsilon", EPSILON), len(self._ids), hidden)
        return dtype, hidden, wire

    def _sum_dtype(self) -> DType:
        return FLOAT32

    def _last_jobs(self, tokens: int) -> list[Job]:
        return [Job("norm", None, (range(tokens),))]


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
