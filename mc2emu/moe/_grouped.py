"""An all-to-all-v before or after the experts' matmul, in turns of a few experts each.

Rows have two orders. On the token side, a rank's rows are sorted by (peer, local expert). On the
expert side, they are sorted by (local expert, peer).
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from mc2emu._arguments import check_bool, whole_number
from mc2emu.calls._call import Arguments, Call, Device, Request, Rule, Work
from mc2emu.calls._costs import HANDSHAKE, LAUNCH, Cost, InKernel, Issue, Multiply, product_of
from mc2emu.calls._jobs import COMM, CUBE, Job, JobGraph
from mc2emu.calls._row_exchange import Arrivals
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, DType, as_array
from mc2emu.formats._format import Format, parse_scale_rule
from mc2emu.formats._tensor import Spec
from mc2emu.fused._call import parse_comm_mode
from mc2emu.moe._call import Routed, all_to_all_of
from mc2emu.moe._wire import wire_for
from mc2emu.npu._cube import Cube
from mc2emu.npu._matmul import Matmul, MatmulSpec, matmul_spec
from mc2emu.npu._operands import Accumulation, accumulation_of
from mc2emu.npu._weights import Weights

_MOST_MM_COLUMNS = 12288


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


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupedCall(Routed):
    """A grouped matmul, in which each expert's weights are (k, n)."""

    operands = "x", "weights"
    tensors = frozenset({"mm_a", "mm_b"})
    data = frozenset({"send_counts", "recv_counts"})
    sends_first: ClassVar[bool]

    k: int
    n: int
    out: DType
    transposed: bool
    accumulation: Accumulation
    experts_per_turn: int | None
    keeps_permuted: bool
    mm: MatmulSpec | None  # of mm_a @ mm_b
    turn_experts: int = 1  # experts_per_turn or its default, once the call is settled

    @classmethod
    def bind(cls, request: Request) -> Self:
        arguments = request.arguments
        (shape, dtype, _), weights = arguments["x"], arguments["weights"]
        if (len(shape), len(weights.shape)) != (2, 3) or not weights.shape[0]:
            raise ValueError(
                f"x must be (rows, k) and weights (experts, k, n), got {shape}, {weights.shape}"
            )
        if isinstance(dtype, Format) or dtype not in PLAIN_DTYPES or weights.encoding != dtype:
            raise TypeError(
                f"x and weights must both be float32, float16 or bfloat16, got {dtype} and "
                f"{weights.encoding}"
            )
        transposed = check_bool(arguments.get("transpose_b", False), "transpose_b")
        k, n = weights.shape[:0:-1] if transposed else weights.shape[1:]
        if k != shape[1]:
            raise ValueError(
                f"x has k = {shape[1]}, but weights of shape {weights.shape} have k = {k}"
            )
        if ("mm_a" in arguments) != ("mm_b" in arguments):
            raise ValueError("mm_a and mm_b must be given together")
        side, options = arguments.get("mm_a"), {"accumulate": arguments.get("accumulate")}
        rule, hidden = parse_scale_rule(arguments.get("scale_rule")), k if cls.sends_first else n
        per_turn = arguments.get("experts_per_turn")
        return cls(
            request=request,
            turn=all_to_all_of(request),
            dtype=str(dtype),
            hidden=hidden,
            wire=wire_for(arguments.get("comm_format"), rule, dtype, hidden),
            scale_rule=rule,
            experts=request.ranks * weights.shape[0],
            comm_mode=parse_comm_mode(arguments.get("comm_mode")),
            tokens=shape[0] if cls.sends_first else arguments.get("tokens", 0),
            k=k,
            n=n,
            out=dtype,
            transposed=transposed,
            accumulation=accumulation_of(dtype, dtype, options),
            experts_per_turn=None
            if per_turn is None
            else whole_number(per_turn, "experts_per_turn", 1),
            keeps_permuted=check_bool(arguments.get("return_permuted", False), "return_permuted"),
            mm=side and matmul_spec(side, arguments["mm_b"], options),
        )

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        rows, mm = self.result_rows[rank], [(self.mm.m, self.mm.n)] if self.mm else []
        shapes = (rows, self.n), *mm, *[(rows, self.k)] * self.keeps_permuted
        return tuple(Spec(shape, self.out) for shape in shapes)

    def row_origins(self, rank: int, result: Any) -> tuple[Array | None, Array | None]:
        order = np.transpose if self.sends_first else np.asarray
        peer, expert = (
            order(x).repeat(order(result.counts).ravel()) for x in np.indices(result.counts.shape)
        )
        return expert // self.turn_experts, peer

    def agreed(self) -> dict[str, Any]:
        sizes = {"k": self.k, "n": self.n, "experts_per_turn": self.experts_per_turn}
        return super().agreed() | sizes

    def foreseen(self, arguments: Arguments, rank: int, skew: float) -> Call:
        """The ranks that hold the tokens all route them as this one does."""
        sends, receives = (work := self.start(arguments, Device.idle(rank))).table
        if self.sends_first or receives is None:
            return work.settle(self, [(sends, None)] * self.ranks)
        return work.settle(self, [(np.tile(own, (self.ranks, 1)), None) for own in receives])

    def turn_jobs(self, turn: int, heights: Sequence[int], counts: Array) -> list[Job]:
        """Return the jobs of a turn, in which the busiest rank's experts have these many rows."""
        moved, sides = self.exchange(counts), {"encode": counts.sum(1), "decode": counts.sum(0)}
        costs: list[Cost] = [HANDSHAKE, InKernel(moved, moved.payload, by_rows=False)]
        if self.wire.converts:
            encode, decode = (self.row_pass(kind, int(rows.max())) for kind, rows in sides.items())
            costs = [HANDSHAKE, encode, costs[1], decode]
        jobs = [
            Job(COMM, "exchange", turn, tuple(costs), collective=moved),
            self.multiply_job("multiply", turn, heights, self.k, self.n),
        ]
        first, second = jobs if self.sends_first else jobs[::-1]
        return [first, second._replace(after=(first.key,))]

    def multiply_job(
        self, kind: str, turn: int | None, heights: Sequence[int], k: int, n: int
    ) -> Job:
        """Return the job of one matmul for each height."""
        product = product_of(k, n, self.out, self.out, self.out, self.transposed)
        return Job(CUBE, kind, turn, (Multiply(product, tuple((x,) for x in heights), kind),))

    def _graph(self, rank: int) -> JobGraph:
        exchanges = [job for job in self.jobs if job.collective]
        costs = tuple(cost for job in exchanges for cost in job.costs)
        issue = [Issue(job.collective, costs) for job in exchanges[-1:] if job.collective]
        return JobGraph(self.jobs, True, (LAUNCH, *issue), engine=self.engine)

    def _facts(self) -> dict[str, str | int]:
        sizes = {"k": self.k, "n": self.n, "local_experts": self.experts // self.ranks}
        return super()._facts() | sizes | {"bytes": self.tokens * self.wire.row_bytes}

    def _rules(self) -> Iterator[Rule]:
        if self.mm and self.mm.k > _MOST_MM_COLUMNS:
            yield "mm_a", f"takes an mm_x of at most {_MOST_MM_COLUMNS:,} columns", self.mm.k
        if self.mm and not self.mm.m * self.mm.k * self.mm.n:
            yield "mm_a", "takes no empty mm_x or mm_weight"


class ExchangeThenMultiply(GroupedCall):
    """alltoallv_gmm."""

    sends_first = True

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _ExchangeFirst(self, arguments, device)


class MultiplyThenExchange(GroupedCall):
    """gmm_alltoallv. The vendor's function gives it the `tokens` that return to the rank."""

    sends_first = False

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _MultiplyFirst(self, arguments, device)


class _GroupedWork(Work):
    def __init__(self, call: GroupedCall, arguments: Arguments, device: Device) -> None:
        self._call, self._device, self._wire = call, device, call.wire
        self._x, weights = as_array(arguments["x"]), as_array(arguments["weights"])
        self._weights = weights.swapaxes(1, 2) if call.transposed else weights
        self._side_matmul = call.mm and Matmul(arguments["mm_a"], arguments["mm_b"], {}, call.mm)
        self.table = sends, _ = [
            _counts(arguments.get(name), name, call.ranks, len(weights))
            for name in ("send_counts", "recv_counts")
        ]
        if sends is None or sends.sum() != len(self._x):
            raise ValueError(
                f"send_counts must add up to the {len(self._x)} rows of x, got "
                f"{arguments.get('send_counts')}"
            )
        self._in_flight: dict[int | None, Array] = {}
        self._mm: Array | None = None

    def settle(self, call: Call, tables: Sequence[Any]) -> Call:
        sent = np.array([sends for sends, _ in tables])  # by source, destination and local expert
        for rank, (_, claimed) in enumerate(tables):
            if claimed is not None and len(wrong := np.argwhere(claimed != sent[:, rank])):
                peer, expert = wrong[0]
                raise ValueError(
                    f"rank {peer} sends {sent[peer, rank, expert]} rows of local expert {expert} "
                    f"to rank {rank}, whose recv_counts has {claimed[peer, expert]}"
                )
        call, rank = self._call, self._device.rank
        self._sends, self._receives = sent[rank], sent[:, rank]
        held = sent.sum(0 if call.sends_first else 1)  # rows by rank and local expert
        tokens, local = int(sent.sum((1, 2) if call.sends_first else (0, 2)).max()), held.shape[1]
        step = call.experts_per_turn or self._default_experts_per_turn(tokens)
        self._turns = [slice(first, first + step) for first in range(0, local, step)]
        jobs = []
        for turn, experts in enumerate(self._turns):
            busiest = held[held[:, experts].sum(1).argmax(), experts]
            jobs += call.turn_jobs(turn, busiest.tolist(), sent[..., experts].sum(2))
        # mm_a @ mm_b overlaps the first transfer, or the last.
        side = [call.multiply_job("mm", None, call.mm[:1], call.mm.k, call.mm.n)] if call.mm else []
        jobs = side + jobs if call.sends_first else jobs + side
        call = replace(call, turn_experts=step)
        return call.settled(jobs, tokens, held.sum(1), sent.sum((0, 2)))

    def prepare(self) -> None:
        call, rows = self._call, self._receives.sum()
        self._y = np.empty((rows, call.n), call.out)
        self._permuted = np.empty((rows, call.k), call.out) if call.keeps_permuted else None

    def do(self, job: Job) -> None:
        if job.turn is None and self._side_matmul:
            self._mm = self._side_matmul.whole(self._x.dtype)
        elif job.collective:
            send = partial(self._device.communicate, job.collective)
            self._exchange(job, self._turns[job.turn or 0], send)
        else:
            self._multiply(job, self._turns[job.turn or 0])

    def result(self) -> GroupedResult:
        return GroupedResult(self._y, self._receives, self._mm, self._permuted)

    @abstractmethod
    def _exchange(self, job: Job, experts: slice, send: Callable[[Array], Any]) -> None: ...

    @abstractmethod
    def _multiply(self, job: Job, experts: slice) -> None: ...

    def _default_experts_per_turn(self, tokens: int) -> int:
        return 1

    def _products(self, rows: Array, counts: Array, experts: slice, dtype: DType) -> Array:
        """Multiply the rows of some experts, which are in expert-side order."""
        parts = np.split(rows, np.cumsum(counts[:, experts].sum(0))[:-1])
        made = [
            convert(Cube(Weights(weights), None, self._call.accumulation).multiply(part), dtype)
            for part, weights in zip(parts, self._weights[experts], strict=True)
            if len(part)
        ]
        return np.concatenate([np.empty((0, self._call.n), dtype), *made])


class _ExchangeFirst(_GroupedWork):
    def _default_experts_per_turn(self, tokens: int) -> int:
        """The vendor's rule."""
        ranks, local = self._sends.shape
        if local > 16 and tokens // ranks * self._call.n < 20 << 20:
            return max(1, min(128 // ranks, local // 2))
        return 1 if local <= 4 else 4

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


class _MultiplyFirst(_GroupedWork):
    def _multiply(self, job: Job, experts: slice) -> None:
        rows = self._x[_expert_side(self._sends, experts)]
        data = self._wire.encode(self._products(rows, self._sends, experts, FLOAT32))
        self._in_flight[job.turn] = data[_regrouped(self._sends[:, experts].T)]

    def _exchange(self, job: Job, experts: slice, send: Callable[[Array], Array]) -> None:
        got = send(self._in_flight.pop(job.turn))
        values = self._wire.decode(Arrivals.of(got), np.arange(len(got)))
        self._y[_token_side(self._receives, experts)] = convert(values, self._y.dtype)


def _counts(table: Any, name: str, ranks: int, local: int) -> Array | None:
    if table is None:
        return None
    counts = as_array(table)
    fits = counts.shape in ((ranks, local), (ranks * local,))
    if counts.dtype.kind not in "iu" or not fits or counts.min() < 0:
        raise ValueError(
            f"{name} must have an integer >= 0 for each of {ranks} ranks and {local} local "
            f"experts, got {table}"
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
