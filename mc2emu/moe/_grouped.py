"""An all-to-all-v before or after the experts' matmul, in turns of a few experts each.

Rows have two orders. On the token side, a rank's rows are sorted by (peer, local expert). On the
expert side, they are sorted by (local expert, peer).
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mc2emu._arguments import check_bool, whole_number
from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, DType, as_array
from mc2emu.formats._format import parse_scale_rule
from mc2emu.fused._call import parse_comm_mode
from mc2emu.fused._jobs import Job, Rows
from mc2emu.moe._call import (
    Arguments,
    ChipTraits,
    Routed,
    RoutedWork,
    is_balanced,
    wire_fields,
)
from mc2emu.moe._carrier import Arrivals, Carrier
from mc2emu.moe._routing import expert_layer
from mc2emu.moe._wire import wire_for
from mc2emu.moe._workload import Maker, RoutedLoad
from mc2emu.npu._cube import Cube
from mc2emu.npu._matmul import Matmul
from mc2emu.npu._operands import accumulation_of
from mc2emu.npu._weights import Weights


class GroupedResult(NamedTuple):
    """What alltoallv_gmm and gmm_alltoallv return.

    Attributes:
        y: The product. Its rows are sorted by (local expert, source rank) after alltoallv_gmm, and
            by expert after gmm_alltoallv.
        counts: How many rows have come from each rank for each local expert, as (ranks, experts).
        mm: `mm_a` @ `mm_b`, if they were given.
        permuted: The rows that alltoallv_gmm multiplied, if `return_permuted` is set.
    """

    y: Array
    counts: Array
    mm: Array | None
    permuted: Array | None


@dataclass(frozen=True, kw_only=True)
class GroupedCall(Routed):
    """A grouped matmul, in which each expert's weights are (k, n)."""

    overlaps: ClassVar[bool] = True
    private: ClassVar[tuple[str, ...]] = (*Routed.private, "mm", "transposed")

    k: int
    n: int
    transposed: bool
    experts_per_turn: int | None
    mm: tuple[int, int, int] | None  # the (m, k, n) of mm_a @ mm_b

    def sizes(self) -> dict[str, int]:
        own = {"k": self.k, "n": self.n, "local_experts": self.experts // self.turn.ranks}
        return super().sizes() | own | {"bytes": self.tokens * self.row_bytes}


class _GroupedWork(RoutedWork):
    call: GroupedCall
    multiplies = True
    sends_first: ClassVar[bool]

    def __init__(
        self, op: str, rank: int, ranks: int, given: Arguments, traits: ChipTraits
    ) -> None:
        x, weights = as_array(given.get("x")), as_array(given.get("weights"))
        if (x.ndim, weights.ndim) != (2, 3) or not len(weights):
            raise ValueError(
                f"x must be (rows, k) and weights (experts, k, n), got {x.shape}, {weights.shape}"
            )
        if x.dtype not in PLAIN_DTYPES or weights.dtype != x.dtype:
            raise TypeError(
                f"x and weights must both be float32, float16 or bfloat16, got {x.dtype} and "
                f"{weights.dtype}"
            )
        transposed = check_bool(given.get("transpose_b", False), "transpose_b")
        self._rank, self._x = rank, x
        self._weights = weights.swapaxes(1, 2) if transposed else weights
        local, k, n = self._weights.shape
        if k != x.shape[1]:
            raise ValueError(
                f"x has k = {x.shape[1]}, but weights of shape {weights.shape} have k = {k}"
            )
        self._accumulation = accumulation_of(x.dtype, x.dtype, given)
        options = {"accumulate": given.get("accumulate")}
        if ("mm_a" in given) != ("mm_b" in given):
            raise ValueError("mm_a and mm_b must be given together")
        self._side_matmul = (
            Matmul(given["mm_a"], given["mm_b"], options) if "mm_a" in given else None
        )
        self._returns_permuted = check_bool(given.get("return_permuted", False), "return_permuted")
        sends, receives = (_counts(given, x, ranks, local) for x in ("send_counts", "recv_counts"))
        if sends is None or sends.sum() != len(x):
            raise ValueError(
                f"send_counts must add up to the {len(x)} rows of x, got {given.get('send_counts')}"
            )
        self.table = sends, receives
        rule, hidden = parse_scale_rule(given.get("scale_rule")), k if self.sends_first else n
        self._wire = wire_for(given.get("comm_format"), rule, x.dtype, hidden)
        per_turn = given.get("experts_per_turn")
        self.call = GroupedCall(
            **wire_fields(op, ranks, x.dtype, hidden, self._wire, rule, given),
            experts=ranks * local,
            comm_mode=parse_comm_mode(given.get("comm_mode")),
            tokens=len(x) if self.sends_first else 0 if receives is None else int(receives.sum()),
            k=k,
            n=n,
            transposed=transposed,
            experts_per_turn=None
            if per_turn is None
            else whole_number(per_turn, "experts_per_turn", 1),
            mm=self._side_matmul.shape if self._side_matmul else None,
        )

    @classmethod
    def sample(cls, load: RoutedLoad, rank: int, make: Maker) -> dict[str, Any]:
        local = expert_layer(load.ranks, {"experts": load.experts}).local
        counts = np.array([np.bincount(x.ravel(), minlength=load.experts) for x in load.ids])
        own = counts[rank] if cls.sends_first else counts[:, rank * local : (rank + 1) * local]
        k, n = (load.hidden, load.n) if cls.sends_first else (load.n, load.hidden)
        tensors = {"x": make((int(own.sum()), k)), "weights": make((local, k, n))}
        return tensors | {"send_counts": own}

    def route(self, tables: Sequence[Any]) -> Routed:
        sent = np.array([sends for sends, _ in tables])  # by source, destination and local expert
        for rank, (_, claimed) in enumerate(tables):
            if claimed is not None and len(wrong := np.argwhere(claimed != sent[:, rank])):
                peer, expert = wrong[0]
                raise ValueError(
                    f"rank {peer} sends {sent[peer, rank, expert]} rows of local expert {expert} "
                    f"to rank {rank}, whose recv_counts has {claimed[peer, expert]}"
                )
        self._sends, self._receives = sent[self._rank], sent[:, self._rank]
        held = sent.sum(0 if self.sends_first else 1)  # rows by rank and local expert
        tokens, local = int(sent.sum((1, 2) if self.sends_first else (0, 2)).max()), held.shape[1]
        step = self.call.experts_per_turn or self._default_experts_per_turn(tokens)
        self._turns = [slice(first, first + step) for first in range(0, local, step)]
        self._in_flight: dict[int | None, Array] = {}
        self._mm: Array | None = None
        rows, dtype = self._receives.sum(), self._x.dtype
        self._y = np.empty((rows, self.call.n), dtype)
        self._permuted = np.empty((rows, self.call.k), dtype) if self._returns_permuted else None
        jobs = []
        for turn, experts in enumerate(self._turns):
            busiest = held[held[:, experts].sum(1).argmax(), experts]
            ranges = tuple(map(range, busiest.tolist()))
            jobs += self._jobs(turn, ranges, self.call.exchange(sent[..., experts].sum(2)))
        # mm_a @ mm_b overlaps the first transfer, or the last.
        side = [Job("mm", None, (range(self.call.mm[0]),))] if self.call.mm else []
        jobs = side + jobs if self.sends_first else jobs + side
        return replace(
            self.call, tokens=tokens, balanced=is_balanced(held.sum(1)), jobs=tuple(jobs)
        )

    def do(self, job: Job, carrier: Carrier) -> None:
        if job.turn is None and self._side_matmul:
            self._mm = self._side_matmul.whole(self._x.dtype)
        elif job.call:
            self._exchange(job, self._turns[job.turn or 0], partial(carrier.communicate, job.call))
        else:
            self._multiply(job, self._turns[job.turn or 0])

    def result(self) -> GroupedResult:
        return GroupedResult(self._y, self._receives, self._mm, self._permuted)

    @abstractmethod
    def _jobs(self, turn: int, rows: Rows, exchange: Collective) -> list[Job]: ...

    @abstractmethod
    def _exchange(self, job: Job, experts: slice, send: Callable[[Array], Array]) -> None: ...

    @abstractmethod
    def _multiply(self, job: Job, experts: slice) -> None: ...

    def _default_experts_per_turn(self, tokens: int) -> int:
        return 1

    def _products(self, rows: Array, counts: Array, experts: slice, dtype: DType) -> Array:
        """Multiply the rows of some experts, which are in expert-side order."""
        parts = np.split(rows, np.cumsum(counts[:, experts].sum(0))[:-1])
        made = [
            convert(Cube(Weights(weights), None, self._accumulation).multiply(part), dtype)
            for part, weights in zip(parts, self._weights[experts], strict=True)
            if len(part)
        ]
        return np.concatenate([np.empty((0, self.call.n), dtype), *made])


class ExchangeThenMultiply(_GroupedWork):
    """One rank's alltoallv_gmm."""

    sends_first = True

    def _default_experts_per_turn(self, tokens: int) -> int:
        """The vendor's rule."""
        ranks, local = self._sends.shape
        if local > 16 and tokens // ranks * self.call.n < 20 << 20:
            return max(1, min(128 // ranks, local // 2))
        return 1 if local <= 4 else 4

    def _jobs(self, turn: int, rows: Rows, exchange: Collective) -> list[Job]:
        after = (("exchange", turn),)
        return [Job("exchange", turn, (), (), exchange), Job("multiply", turn, rows, after)]

    def _exchange(self, job: Job, experts: slice, send: Callable[[Array], Array]) -> None:
        self._in_flight[job.turn] = send(
            self._wire.encode(self._x[_token_side(self._sends, experts)])
        )

    def _multiply(self, job: Job, experts: slice) -> None:
        order = _regrouped(self._receives[:, experts])
        rows = self._wire.decode(Arrivals.of(self._in_flight.pop(job.turn)), order)
        band = _expert_side(self._receives, experts)
        self._y[band] = self._products(rows, self._receives, experts, self._y.dtype)
        if self._permuted is not None:
            self._permuted[band] = convert(rows, self._permuted.dtype)


class MultiplyThenExchange(_GroupedWork):
    """One rank's gmm_alltoallv."""

    sends_first = False
    x_axes: ClassVar[dict[str, int]] = {"n": 1}

    def _jobs(self, turn: int, rows: Rows, exchange: Collective) -> list[Job]:
        after = (("multiply", turn),)
        return [Job("multiply", turn, rows), Job("exchange", turn, (), after, exchange)]

    def _multiply(self, job: Job, experts: slice) -> None:
        rows = self._x[_expert_side(self._sends, experts)]
        data = self._wire.encode(self._products(rows, self._sends, experts, FLOAT32))
        self._in_flight[job.turn] = data[_regrouped(self._sends[:, experts].T)]

    def _exchange(self, job: Job, experts: slice, send: Callable[[Array], Array]) -> None:
        got = send(self._in_flight.pop(job.turn))
        values = self._wire.decode(Arrivals.of(got), np.arange(len(got)))
        self._y[_token_side(self._receives, experts)] = convert(values, self._y.dtype)


def _counts(given: Arguments, name: str, ranks: int, local: int) -> Array | None:
    if name not in given:
        return None
    counts = as_array(given[name])
    if (
        counts.dtype.kind not in "iu"
        or counts.shape not in ((ranks, local), (ranks * local,))
        or counts.min() < 0
    ):
        raise ValueError(
            f"{name} must have an integer >= 0 for each of {ranks} ranks and {local} local "
            f"experts, got {given[name]}"
        )
    return counts.reshape(ranks, local).astype(np.int64)


def _token_side(counts: Array, experts: slice) -> Array:
    """Index the rows of some local experts of every peer."""
    chosen = np.zeros(counts.shape, bool)
    chosen[:, experts] = True
    return np.flatnonzero(chosen.repeat(counts.ravel()))


def _expert_side(counts: Array, experts: slice) -> slice:
    return slice(counts[:, : experts.start].sum(), counts[:, : experts.stop].sum())


def _regrouped(counts: Array) -> Array:
    """Return the indices that reorder blocks of these sizes from row-major to column-major."""
    columns = np.tile(np.arange(counts.shape[1]), len(counts))
    return np.argsort(columns.repeat(counts.ravel()), kind="stable")
