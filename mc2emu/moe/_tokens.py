"""What dispatch and combine have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np

from mc2emu.calls._call import Arguments, Call, Device, Request, Rule, Work
from mc2emu.calls._costs import COLLECTIVE_LAUNCH, COUNT_EXCHANGE, Pushed, VectorPass
from mc2emu.calls._jobs import COMM, VECTOR, Job, JobGraph
from mc2emu.calls._row_exchange import Arrivals
from mc2emu.formats._dtypes import Array, as_array
from mc2emu.formats._format import parse_scale_rule
from mc2emu.formats._layout import ceil_div
from mc2emu.machines._chips import chip_of
from mc2emu.moe._call import Routed, all_to_all_of
from mc2emu.moe._kernels import HIERARCHY, moe_rules, window_mib
from mc2emu.moe._router import typical_ids
from mc2emu.moe._routing import ExpertLayer, Hop, Pairs, check_id_table, checked_ids, expert_layer
from mc2emu.moe._wire import RowWire


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenCall(Routed):
    """A dispatch or a combine. The vendor's functions add `global_bs`, `hidden` and `version`."""

    operands = "x", "expert_ids"
    returns: ClassVar[bool]  # whether rows go back to their tokens
    matched: ClassVar[tuple[str, ...]]  # the optional tensors that all ranks or none must give

    layer: ExpertLayer
    top_k: int
    mask_axes: int
    global_bs: int | None  # the capacity in tokens, over all ranks

    @classmethod
    def bind(cls, request: Request) -> Self:
        arguments = request.arguments
        layer, (shape, dtype, _) = expert_layer(request.ranks, arguments), arguments["expert_ids"]
        check_id_table(shape, dtype)
        mask = arguments.get("mask")
        if mask and (mask.encoding != np.bool_ or mask.shape not in (shape, shape[:1])):
            raise ValueError(
                f"mask must be bool of shape {shape[:1]} or {shape}, got {mask.encoding} of "
                f"shape {mask.shape}"
            )
        rule = parse_scale_rule(arguments.get("scale_rule"))
        rows, wire = cls._wire(request, layer, rule)
        return cls(
            request=request,
            turn=all_to_all_of(request),
            dtype=rows,
            hidden=arguments.get("hidden") or arguments["x"].shape[1],
            wire=wire,
            scale_rule=rule,
            experts=layer.experts,
            comm_mode=arguments.get("comm_mode"),
            tokens=shape[0],
            layer=layer,
            top_k=shape[1],
            mask_axes=len(mask.shape) if mask else 0,
            global_bs=arguments.get("global_bs"),
        )

    @classmethod
    @abstractmethod
    def _wire(cls, request: Request, layer: ExpertLayer, rule: str) -> tuple[str, RowWire]:
        """Check `x`, and return the name of its type and how its rows travel."""

    @property
    def extras(self) -> tuple[str, ...]:
        """Those of the `matched` tensors that it was given."""
        return tuple(name for name in self.matched if name in self.request.arguments)

    @property
    def most_tokens(self) -> int:
        """The number of tokens per rank that the buffers must hold."""
        return ceil_div(self.global_bs, self.ranks) if self.global_bs else self.tokens

    def agreed(self) -> dict[str, Any]:
        own = {"top_k": self.top_k, "optional tensors": self.extras, "global_bs": self.global_bs}
        return super().agreed() | own | self.layer._asdict()

    def describe(self) -> dict[str, Any]:
        name = self.turn.algorithm.name
        if self.layer.server_ranks:
            name = HIERARCHY if name == "fullmesh" else f"{HIERARCHY} of {name}"
        return super().describe() | {"algorithm": name}

    def window_mib(self) -> int | None:
        return window_mib(self, chip) if (chip := chip_of(self.machine)) else None

    def foreseen(self, arguments: Arguments, rank: int, skew: float) -> Call:
        # What describes the rows that really came would contradict the typical ids.
        own: dict[str, Any] = dict.fromkeys(("mask", "counts", "ordinals", "sources"))
        own["expert_ids"] = typical_ids(range(self.tokens), self.top_k, self.experts)
        work = self.start({**arguments, **own}, Device.idle(rank))
        return work.settle(self, [(x, *work.table[1:]) for x in self._typical_places(skew)])

    def typical_counts(self, rank: int, skew: float) -> Array:
        """Return how many rows each of a rank's experts has, in the call that is foreseen."""
        return np.asarray(Pairs(self.layer, self._typical_places(skew)).counts(rank).sum(axis=1))

    def _typical_places(self, skew: float) -> list[Array]:
        tokens = range(self.ranks * self.tokens)
        ids = typical_ids(tokens, self.top_k, self.experts, skew, self.ranks)
        return [self.layer.places(*each) for each in enumerate(np.split(ids, self.ranks))]

    def pass_job(self, kind: str, turn: int | None, rows: int) -> Job:
        """Return the job of a pass over the busiest rank's rows."""
        return Job(VECTOR, kind, turn, (self.row_pass(kind, rows),))

    def hop_jobs(
        self, kinds: Sequence[str], hops: Sequence[Hop], wires: Sequence[RowWire]
    ) -> list[Job]:
        """Return the hops' all-to-alls, with a pass of these kinds before, between and after."""
        jobs = [self.pass_job(kinds[0], 0, hops[0].most_sent)]
        for turn, (kind, hop, wire) in enumerate(zip(kinds[1:], hops, wires, strict=True)):
            [before], moved = jobs[-1].costs, self.exchange(hop.counts, wire)
            cost = Pushed(moved, cast(VectorPass, before))
            rows = hops[turn + 1].most_sent if kind == "relay" else hop.most_received
            jobs.append(Job(COMM, "exchange", turn, (cost,), collective=moved))
            jobs.append(self.pass_job(kind, turn, rows))
        return jobs

    def _graph(self, rank: int) -> JobGraph:
        """The vector cores do it all, and HCCL issues nothing."""
        counts = () if self.returns else (COUNT_EXCHANGE,)
        return JobGraph(self.jobs, launch=(COLLECTIVE_LAUNCH, *counts), engine=self.engine)

    def _facts(self) -> dict[str, str | int]:
        size = self.tokens * self.top_k * self.wire.row_bytes
        return super()._facts() | {"top_k": self.top_k, "bytes": size}

    def _rules(self) -> Iterator[Rule]:
        if chip := chip_of(self.machine):
            yield from moe_rules(self, chip)


class TokenWork(Work):
    """One rank's part in a dispatch or a combine: its tokens, and where each slot goes."""

    _held: Array  # the bytes of the rows that this rank sends next
    _arrived: Arrivals

    def __init__(self, call: TokenCall, arguments: Arguments, device: Device) -> None:
        self._call, self._rank, self._exchange = call, device.rank, device.rows
        self._layer, self._wire = call.layer, call.wire
        ids, mask = as_array(arguments["expert_ids"]), arguments.get("mask")
        active = None if mask is None else np.broadcast_to(as_array(mask).T, ids.shape[::-1]).T
        self._ids = checked_ids(ids, call.layer.ids, active)
        self._places = call.layer.places(device.rank, self._ids)

    def _settled(self, jobs: list[Job], places: Sequence[Array], received: Array) -> Call:
        tokens, call = list(map(len, places)), self._call
        loads = received[call.layer.shared_ranks :]
        return call.settled(jobs, max(tokens), loads, tokens if call.returns else received)
