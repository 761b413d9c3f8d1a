"""Dispatch: each token goes to its experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, as_array, contiguous, describe
from mc2emu.formats._format import distinct_name
from mc2emu.formats._rows import take_rows
from mc2emu.formats._tensor import QuantizedTensor, Tensor, as_tensor
from mc2emu.fused._jobs import Job
from mc2emu.moe._call import Arguments, Routed
from mc2emu.moe._carrier import Carrier
from mc2emu.moe._routing import Hop, Pairs, numbered_within, ordinals_of
from mc2emu.moe._tokens import TokenWork
from mc2emu.moe._wire import COMBINE_INT8, Payload, RowWire, wire_for
from mc2emu.moe._workload import Maker, RoutedLoad
from mc2emu.npu._operands import floats


class Dispatched(NamedTuple):
    """The rows that a rank's experts received, by local expert, then source rank, then token.

    Attributes:
        x: The rows as they were sent: an array, or a QuantizedTensor if they are in a Format.
        scales: One for each row under a token_ format, or the rows' own `scales`. Else None.
        counts: How many rows each local expert has from each rank, as (experts, ranks).
        sources: Each row's (rank, token, slot).
        weights: Each row's weight, if `weights` was given. A shared expert's rows have NaN.
        ordinals: (tokens, top_k). For each slot of this rank's own tokens, how many of its earlier
            tokens chose the same expert.
    """

    x: Tensor
    scales: Array | None
    counts: Array
    sources: Array
    weights: Array | None
    ordinals: Array

    def dequantize(self) -> Array:
        """Return the rows as float32."""
        return Payload(self.x, self.scales).values()


class DispatchWork(TokenWork):
    """One rank's dispatch. A token is encoded once, or once per expert with smooth_scales."""

    returns, extras = False, ("weights", "smooth_scales", "scales")
    keeps_format, npu_int8 = True, "token_int8"
    x_axes: ClassVar[dict[str, int]] = {"tokens": 0, "hidden": 1}

    @classmethod
    def sample(cls, load: RoutedLoad, rank: int, make: Maker) -> dict[str, Any]:
        ids = load.ids[rank]
        return {"x": make((len(ids), load.hidden)), "expert_ids": ids, "experts": load.experts}

    def route(self, tables: Sequence[Any]) -> Routed:
        places, self._weights = zip(*tables, strict=True)
        self._pairs = pairs = Pairs(self._layer, places)
        # For each pair, its row among those that its source encodes.
        self._row = pairs.token if self._smooth is None else numbered_within(pairs.source)
        ranks = self._layer.ranks
        if not self._layer.server_ranks:
            self._hops = [Hop(ranks, pairs.source, pairs.target)]
        else:
            self._hops = [
                Hop(ranks, pairs.source, pairs.relay, self._row),
                Hop(ranks, pairs.relay, pairs.target),
            ]
        jobs = [Job("route", 0, self._hops[0].busiest()[0])]
        passes = [Job("relay", 0, hop.busiest()[0]) for hop in self._hops[1:]]
        passes.append(Job("copy", len(passes), self._hops[-1].busiest()[1]))
        for hop, then in zip(self._hops, passes, strict=True):
            jobs += Job("exchange", then.turn, (), (), self.call.exchange(hop.counts)), then
        return self._routed(pairs, places, jobs)

    def do(self, job: Job, carrier: Carrier) -> None:
        if job.call:
            self._arrived = carrier.send_rows(job.call, self._held, self._picks)
        elif job.kind == "route":
            self._held = self._encoded()
            self._picks: Array | None = self._row[self._hops[0].sent_by(self._rank)]
        elif job.kind == "copy":
            rows = self._hops[-1].arrival(self._pairs.on(self._rank))
            self._got = self._wire.unpack(self._arrived, rows)
        else:
            rows = self._hops[0].arrival(self._hops[1].sent_by(self._rank))
            self._held, self._picks = self._arrived.take(rows), None

    def result(self) -> Dispatched:
        pairs, own = self._pairs, self._pairs.on(self._rank)
        weights = pairs.column(self._weights)[own] if "weights" in self.call.extras else None
        ordinals = ordinals_of(self._places[:, : self.call.top_k])
        return Dispatched(
            *self._got, pairs.counts(self._rank), pairs.sources(own), weights, ordinals
        )

    def _check_arguments(self, given: Arguments, rule: str) -> tuple[str, int, RowWire]:
        x, (tokens, top_k), layer = as_tensor(given.get("x", ())), self._ids.shape, self._layer
        if len(x.shape) != 2 or x.shape[0] != tokens:
            raise ValueError(
                f"x must be ({tokens}, hidden), as expert_ids has {tokens} tokens; got {x.shape}"
            )
        weights, self._smooth = None, None
        if "weights" in given:
            weights = np.full(self._places.shape, np.nan, FLOAT32)
            weights[:, :top_k] = floats(given["weights"], "weights", (tokens, top_k))
        self.table, self._own = (self._places, weights), Payload(x, _scales(given, x))
        dtype = distinct_name(x.format if isinstance(x, QuantizedTensor) else x.dtype)
        if isinstance(x, QuantizedTensor) or x.dtype not in PLAIN_DTYPES or "scales" in given:
            return dtype, x.shape[1], self._forwarding(dtype, given)
        as_npu = self._traits.own_quantizers
        wire = wire_for(given.get("comm_format"), rule, x.dtype, x.shape[1], as_npu=as_npu)
        if wire.name == COMBINE_INT8:
            raise ValueError(f"comm_format {COMBINE_INT8} is only for combine; use token_int8")
        if "smooth_scales" in given:
            if not wire.converts:
                raise ValueError(
                    "smooth_scales apply before quantizing, so they need a comm_format"
                )
            shape = layer.shared_experts + layer.experts, x.shape[1]
            self._smooth = floats(given["smooth_scales"], "smooth_scales", shape)
        return dtype, x.shape[1], wire

    def _forwarding(self, dtype: str, given: Arguments) -> RowWire:
        """Return the wire for rows that are quantized already."""
        x, scales = self._own
        if isinstance(x, np.ndarray) and x.dtype.hasobject:
            raise TypeError(f"x must hold its values, not Python objects; got {describe(x)}")
        if stray := given.keys() & {"comm_format", "smooth_scales"}:
            raise ValueError(
                f"{min(stray)} is for float32, float16 or bfloat16 tokens with no scales; "
                f"x is {dtype}"
            )
        like = Payload(take_rows(x, slice(0)), None if scales is None else scales[:0])
        return RowWire(dtype if scales is None else f"{dtype} with {scales.dtype} scales", like)

    @np.errstate(all="ignore")
    def _encoded(self) -> Array:
        x = self._own.x
        if not self._wire.converts or isinstance(x, QuantizedTensor):
            return self._wire.pack(self._own)
        if self._smooth is None:
            return self._wire.encode(x)
        token, slot = np.nonzero(self._places >= 0)
        shared = np.tile(np.arange(self._layer.shared_experts), (len(x), 1))
        rows = np.hstack([self._ids + self._layer.shared_experts, shared])[token, slot]
        return self._wire.encode(convert(contiguous(x), FLOAT32)[token] * self._smooth[rows])


def _scales(given: Arguments, x: Tensor) -> Array | None:
    if "scales" not in given:
        return None
    if isinstance(x, QuantizedTensor):
        raise ValueError("x is a QuantizedTensor and has its scales, so leave `scales` out")
    if (scales := as_array(given["scales"])).shape[:1] != x.shape[:1] or scales.dtype.hasobject:
        raise ValueError(f"scales must have {len(x)} rows of numbers, got shape {scales.shape}")
    return scales
