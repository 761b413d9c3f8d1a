"""Dispatch: each token goes to its experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mc2emu.calls._call import Arguments, Call, Device, Request, Work
from mc2emu.calls._jobs import Job
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, as_array, contiguous
from mc2emu.formats._format import COMBINE_INT8, Format, distinct_name
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, as_tensor, empty, spec_of
from mc2emu.moe._routing import ExpertLayer, Hop, Pairs, numbered_within, ordinals_of
from mc2emu.moe._tokens import TokenCall, TokenWork
from mc2emu.moe._wire import Payload, RowWire, wire_for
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


class Dispatch(TokenCall):
    """A token is encoded once, or once per expert with smooth_scales."""

    returns, matched = False, ("weights", "smooth_scales", "scales")
    tensors = frozenset({*matched, "mask"})

    @classmethod
    def _wire(cls, request: Request, layer: ExpertLayer, rule: str) -> tuple[str, RowWire]:
        arguments, chip = request.arguments, request.target.chip
        (shape, held, _), tokens = arguments["x"], arguments["expert_ids"].shape[0]
        if len(shape) != 2 or shape[0] != tokens:
            raise ValueError(
                f"x must be ({tokens}, hidden), as expert_ids has {tokens} tokens; got {shape}"
            )
        if isinstance(held, Format) or held not in PLAIN_DTYPES or "scales" in arguments:
            return distinct_name(held), _forwarding(arguments)
        as_npu = chip is not None and chip.has_mx
        wire = wire_for(arguments.get("comm_format"), rule, held, shape[1], as_npu=as_npu)
        if wire.name == COMBINE_INT8:
            raise ValueError(f"comm_format {COMBINE_INT8} is only for combine; use token_int8")
        if "smooth_scales" in arguments and not wire.converts:
            raise ValueError("smooth_scales apply before quantizing, so they need a comm_format")
        return distinct_name(held), wire

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _DispatchWork(self, arguments, device)

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        return (spec_of(self.wire.like.x)._replace(shape=(self.result_rows[rank], self.hidden)),)

    def row_origins(self, rank: int, result: Any) -> tuple[Array | None, Array | None]:
        return None, result.sources[:, 0]

    def main_result(self, result: Any) -> Tensor:
        """Rows with a scale each are decoded."""
        payload = Payload(*result[:2])
        return payload.x if payload.scales is None else payload.values()


class _DispatchWork(TokenWork):
    def __init__(self, call: TokenCall, arguments: Arguments, device: Device) -> None:
        super().__init__(call, arguments, device)
        x, layer, weights, self._smooth = as_tensor(arguments["x"]), call.layer, None, None
        if "weights" in call.extras:
            weights = np.full(self._places.shape, np.nan, FLOAT32)
            weights[:, : call.top_k] = floats(arguments["weights"], "weights", self._ids.shape)
        if "smooth_scales" in call.extras:
            shape = layer.shared_experts + layer.experts, x.shape[1]
            self._smooth = floats(arguments["smooth_scales"], "smooth_scales", shape)
        scales = as_array(arguments["scales"]) if "scales" in call.extras else None
        self.table, self._own = (self._places, weights), Payload(x, scales)

    def settle(self, call: Call, tables: Sequence[Any]) -> Call:
        places, self._weights = zip(*tables, strict=True)
        self._pairs = pairs = Pairs(self._layer, places)
        # For each pair, its row among those that its source encodes.
        self._row = pairs.token if self._smooth is None else numbered_within(pairs.source)
        if not self._layer.server_ranks:
            self._hops = [Hop(call.ranks, pairs.source, pairs.target)]
        else:
            self._hops = [
                Hop(call.ranks, pairs.source, pairs.relay, self._row),
                Hop(call.ranks, pairs.relay, pairs.target),
            ]
        kinds = "route", *["relay"] * (len(self._hops) - 1), "copy"
        jobs = self._call.hop_jobs(kinds, self._hops, [self._wire] * len(self._hops))
        return self._settled(jobs, places, pairs.received)

    def do(self, job: Job) -> None:
        if job.collective:
            self._arrived = self._exchange.send_rows(job.collective, self._held, self._picks)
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
        weights = pairs.column(self._weights)[own] if "weights" in self._call.extras else None
        ordinals = ordinals_of(self._places[:, : self._call.top_k])
        return Dispatched(
            *self._got, pairs.counts(self._rank), pairs.sources(own), weights, ordinals
        )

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


def _forwarding(arguments: Arguments) -> RowWire:
    """Return the wire for rows that are quantized already."""
    ((tokens, hidden), held, rule), scales = arguments["x"], arguments.get("scales")
    name, like = distinct_name(held), Payload(empty((0, hidden), held, rule))
    if scales and isinstance(held, Format):
        raise ValueError("x is a QuantizedTensor and has its scales, so leave `scales` out")
    if scales and (scales.shape[:1] != (tokens,) or scales.encoding.hasobject):
        raise ValueError(f"scales must have {tokens} rows of numbers, got shape {scales.shape}")
    if not isinstance(held, Format) and held.hasobject:
        raise TypeError(f"x must hold its values, not Python objects; got an array of {held}")
    if stray := arguments.keys() & {"comm_format", "smooth_scales"}:
        raise ValueError(
            f"{min(stray)} is for float32, float16 or bfloat16 tokens with no scales; x is {name}"
        )
    if not scales:
        return RowWire(name, like)
    like = like._replace(scales=np.empty((0, *scales.shape[1:]), scales.encoding))
    return RowWire(f"{name} with {scales.encoding} scales", like)
