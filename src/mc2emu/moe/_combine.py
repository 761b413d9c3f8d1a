"""Combine: each expert's row goes back to its token, where the rows are weighted and added."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, DType, as_array
from mc2emu.fused._jobs import Job
from mc2emu.moe._call import Arguments, Communicate, Routed
from mc2emu.moe._claims import claims_of, rows_of
from mc2emu.moe._routing import Hop, Pairs, expert_layer, numbered_within
from mc2emu.moe._tokens import TokenWork
from mc2emu.moe._wire import COMBINE_INT8, Wire, wire_for
from mc2emu.moe._workload import Maker, Workload
from mc2emu.npu._operands import floats
from mc2emu.npu._rms_norm import EPSILON, AddRmsNorm

# Tokens are summed this many elements at a time, which stay in the cache.
_BLOCK_ELEMENTS = 1 << 16


class CombineWork(TokenWork):
    """Under the hierarchy, one rank of each server first adds that server's rows of a token."""

    returns, extras = True, ("row_weights", "shared_output")
    npu_int8 = COMBINE_INT8

    @classmethod
    def sample(cls, load: Workload, rank: int, make: Maker) -> dict[str, Any]:
        layer, ids = expert_layer(load.ranks, {"experts": load.experts}), load.ids[rank]
        chosen = np.concatenate(load.ids, axis=None) // layer.local
        # The slots are in the order of the router's liking.
        weights = 1 / np.arange(1.0, ids.shape[1] + 1)
        return {
            "x": make((int(np.count_nonzero(chosen == rank)), load.hidden)),
            "expert_ids": ids,
            "weights": np.tile(weights / weights.sum(), (len(ids), 1)).astype(FLOAT32),
            "experts": load.experts,
        }

    def route(self, tables: Sequence[Any]) -> Routed:
        places, claims, weights = zip(*tables, strict=True)
        self._pairs = pairs = Pairs(self._layer, places)
        self._rows, ranks = rows_of(pairs, claims), self._layer.ranks
        each = np.arange(len(pairs.row))
        if not self._layer.server_ranks:
            self._hops = [Hop(ranks, pairs.target, pairs.source, each)]
        else:
            self._hops = [
                Hop(ranks, pairs.target, pairs.relay, each),
                Hop(ranks, pairs.relay, pairs.source, pairs.token),
            ]
            self._relayed_weights = self._pair_weights(weights)
        jobs = [Job("encode", 0, self._hops[0].busiest()[0])]
        for turn, (hop, wire) in enumerate(zip(self._hops, self._wires, strict=True)):
            exchange = Job("exchange", turn, (), (), self.call.exchange(hop.counts, wire.row_bytes))
            jobs += exchange, Job("weigh", turn, hop.busiest()[1])
        return self._routed(pairs, places, jobs + self._last_jobs(max(map(len, places))))

    @np.errstate(all="ignore")
    def do(self, job: Job, communicate: Communicate) -> None:
        if job.call:
            self._held = communicate(job.call, self._held)
        elif job.kind == "encode":
            self._held = _picked(
                self._x, self._rows[self._hops[0].sent_by(self._rank)], self._wires[0]
            )
        elif job.turn == len(self._hops) - 1:
            self._total = self._from_servers() if self._layer.server_ranks else self._from_experts()
            if self._shared is not None:
                active = (self._ids >= 0).any(axis=1)
                self._total[active] += self._shared[active]
        else:
            self._held = self._wire.encode(self._server_sums())

    def result(self) -> Any:
        return convert(self._total, self._x.dtype)

    def _take(self, given: Arguments, rule: str) -> tuple[str, int, Wire]:
        x, layer = as_array(given["x"]), self._layer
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
            raise ValueError("copy experts return the token itself, so they need `original`")
        relayed, rows = bool(layer.server_ranks), len(x)
        shared = self._weights if relayed else None
        if "row_weights" in given:
            if not relayed:
                raise ValueError("row_weights are for the hierarchy; give server_ranks too")
            shared = floats(given["row_weights"], "row_weights", (np.size(given["row_weights"]),))
            rows = min(rows, len(shared))
        self.table = self._places, claims_of(given, rows, self._places, top_k), shared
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

    def _from_experts(self) -> Array:
        """Multiply and then add, slot by slot."""
        pairs, own = self._pairs, self._pairs.source == self._rank
        terms = np.full(self._places.shape, -1)
        terms[pairs.token[own], pairs.slot[own]] = self._hops[0].arrival[own]
        copies = self._ids >= self._layer.ids - self._layer.copy_experts

        def rows(tokens: Array, slot: int) -> Array:
            if not (arrived := terms[tokens, slot] >= 0).all() and self._original is not None:
                values = self._original[tokens]
                values[arrived] = self._wire.decode(self._held, terms[tokens[arrived], slot])
            else:
                values = self._wire.decode(self._held, terms[tokens, slot])
            values *= self._weights[tokens, slot, None]
            return values

        present = terms >= 0
        present[:, : copies.shape[1]] |= copies
        return self._summed(present, rows, np.add)

    def _server_sums(self) -> Array:
        """Add by fused multiply-adds. From -0.0, the first of them is a plain product."""
        pairs, (first, second) = self._pairs, self._hops
        own = np.flatnonzero(pairs.relay == self._rank)
        sums, order = (
            second.departure[own],
            pairs.slot if self._traits.sums_by_slot else pairs.place,
        )
        terms = np.full((second.counts[self._rank].sum(), self.call.top_k), -1)
        terms[sums, numbered_within(sums, order[own])] = own

        def products(rows: Array, column: int) -> Array:
            picked = terms[rows, column]
            weights = self._relayed_weights[picked, None].astype(np.float64)  # so they are exact
            return np.asarray(self._wires[0].decode(self._held, first.arrival[picked]) * weights)

        return self._summed(terms >= 0, products, partial(_added_once, FLOAT32), start=-0.0)

    def _from_servers(self) -> Array:
        pairs, own, size = self._pairs, self._pairs.source == self._rank, self._layer.server_ranks
        terms = np.full((len(self._ids), self._layer.ranks // size), -1)
        terms[pairs.token[own], pairs.target[own] // size] = self._hops[1].arrival[own]
        in_halves = self._wire.name == COMBINE_INT8 and self._x.dtype == np.float16
        return self._summed(
            terms >= 0,
            lambda tokens, server: self._wire.decode(self._held, terms[tokens, server]),
            partial(_added_once, self._x.dtype) if in_halves else np.add,
        )

    def _summed(
        self,
        present: Array,
        term: Callable[[Array, int], Array],
        add: Callable[..., Any],
        start: float = 0.0,
    ) -> Array:
        """Return a sum for each row of `present`, over the columns that it marks, from the left."""
        total = np.full((len(present), self.call.hidden), start, FLOAT32)
        height = max(_BLOCK_ELEMENTS // max(self.call.hidden, 1), 1)
        for first in range(0, len(present), height):
            block = total[first : first + height]
            for column, marks in enumerate(present[first : first + height].T):
                if len(rows := np.flatnonzero(marks)) == len(block):
                    add(block, term(first + rows, column), out=block)
                elif len(rows):
                    part = block[rows]
                    block[rows] = add(part, term(first + rows, column), out=part)
        return total


class CombineNormWork(CombineWork):
    """The residual is added to the sum before that is rounded."""

    @classmethod
    def sample(cls, load: Workload, rank: int, make: Maker) -> dict[str, Any]:
        norm = {"residual": make((len(load.ids[rank]), load.hidden)), "gamma": make((load.hidden,))}
        return super().sample(load, rank, make) | norm

    def do(self, job: Job, communicate: Communicate) -> None:
        if job.kind == "norm":
            self._normed = self._norm.normalize(self._total, slice(None), self._x.dtype)
        else:
            super().do(job, communicate)

    def result(self) -> tuple[Array, Array, Array]:
        return self._normed

    def _take(self, given: Arguments, rule: str) -> tuple[str, int, Wire]:
        dtype, hidden, wire = super()._take(given, rule)
        tensors: tuple[Any, Any] = given.get("residual"), given.get("gamma")
        self._norm = AddRmsNorm(*tensors, given.get("epsilon", EPSILON), len(self._ids), hidden)
        return dtype, hidden, wire

    def _last_jobs(self, tokens: int) -> list[Job]:
        return [Job("norm", None, (range(tokens),))]


def _picked(x: Array, rows: Array, wire: Wire) -> Array:
    """Return the bytes of some rows. Encoding them first leaves less to copy."""
    data: Array = wire.encode(x[: len(rows)])[rows]
    return data


def _added_once(dtype: DType, total: Array, term: Array, out: Array) -> Array:
    """Add with a single rounding to `dtype`. On the way, float64 rounds to odd."""
    first, second = total.astype(np.float64), term.astype(np.float64)
    wide = first + second
    lost = (first - (wide - (late := wide - first))) + (second - late)
    even = (wide.view(np.int64) & 1 == 0) & (np.abs(lost) > 0)
    out[...] = np.where(even, np.nextafter(wide, lost * np.inf), wide).astype(dtype)
    return out
