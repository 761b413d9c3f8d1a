"""The base class of the expert-parallel calls."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from mc2emu.calls import _hccl
from mc2emu.calls._call import Call, Request
from mc2emu.calls._costs import DECODE, ENCODE, NORM, VectorPass
from mc2emu.calls._jobs import Job
from mc2emu.collectives._collective import Collective, collective
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import UINT8, Array, plain_dtype
from mc2emu.formats._tensor import Tensor
from mc2emu.machines._scope import PLAIN
from mc2emu.machines._target import Target
from mc2emu.moe._wire import RowWire

# A router is unbalanced if its busiest rank gets this many times the mean.
_UNBALANCED = 1.5


@dataclass(frozen=True, kw_only=True, eq=False)
class Routed(Call):
    """Its jobs depend on the data, so it has them only once the ranks have shared their tables."""

    result_names: ClassVar[tuple[str, ...]] = "y", "norm", "r"  # unless its result names them

    dtype: str
    hidden: int  # the elements in a row that travels
    wire: RowWire
    scale_rule: str
    experts: int
    comm_mode: str | None
    tokens: int  # the largest number on any rank
    balanced: bool = True
    jobs: tuple[Job, ...] = ()  # each has the row count of its busiest rank
    result_rows: tuple[int, ...] = ()  # of each rank

    @property
    def uneven(self) -> bool:
        return True

    @property
    def codecs(self) -> list[Codec]:
        return [self.wire.codec] if self.wire.codec else []

    @property
    def payload_bits(self) -> float:
        return 8 * self.wire.row_bytes / self.hidden

    def footprint(self) -> int:
        return 2 * sum(job.collective.result_bytes for job in self.jobs if job.collective)

    def agreed(self) -> dict[str, Any]:
        names = "dtype", "hidden", "experts", "comm_mode"
        own = {"collective": self.op, **{name: getattr(self, name) for name in names}}
        wire = {"format": self.wire.name, "scale_rule": self.scale_rule}
        return self.turn.agreed() | own | wire | {"bytes in a row": self.wire.row_bytes}

    def describe(self) -> dict[str, Any]:
        return self.turn.describe() | {"format": self.wire.name, "scale_rule": self.scale_rule}

    def main_result(self, result: Any) -> Tensor:
        return super().main_result(result[0] if isinstance(result, tuple) else result)

    def row_origins(self, rank: int, result: Any) -> tuple[Array | None, Array | None]:
        """Return the turn of each row of a rank's result, and the rank that it comes from."""
        return None, None

    def unquantized(self, collective: Collective) -> Collective:
        return replace(super().unquantized(collective), shape=(self.hidden,))

    def on(self, target: Target) -> Call:
        return replace(self, request=self.request._replace(target=target))

    def settled(self, jobs: list[Job], tokens: int, loads: Array, result_rows: Any) -> Routed:
        """Return the call with its jobs. `loads` has the rows of each rank with routed experts."""
        balanced = bool(loads.max() <= _UNBALANCED * loads.mean())
        rows = tuple(map(int, result_rows))
        return replace(self, jobs=tuple(jobs), tokens=tokens, balanced=balanced, result_rows=rows)

    def exchange(self, counts: Array, wire: RowWire | None = None) -> Collective:
        """Return the all-to-all in which rank s sends counts[s, d] rows to rank d."""
        width = (wire or self.wire).row_bytes
        return replace(self.turn, shape=(width,), lengths=tuple(counts.ravel().tolist()))

    def row_pass(self, kind: str, rows: int) -> VectorPass:
        """Return the cost of a pass of the vector cores, which take the rows one by one."""
        wire, converts = self.wire.row_bytes / max(self.hidden, 1), self.wire.converts
        own = plain_dtype(self.dtype, "dtype").itemsize if converts else wire
        encode, decode = (ENCODE, DECODE) if converts else (0, 1)
        size, instructions = {
            "route": (own + wire, encode),
            "encode": (own + wire, encode),
            "copy": (2 * wire, 0),
            "relay": (2 * wire, 0),
            "decode": (wire + own, decode),
            "weigh": (wire, decode + 2),
            "norm": (4 * own, NORM),
        }[kind]
        routes, track = kind in ("route", "relay"), "norm" if kind == "norm" else "vector"
        return VectorPass(kind, size, instructions, rows * self.hidden, rows, routes, track)

    def _facts(self) -> dict[str, str | int]:
        return {
            "algorithm": self.describe()["algorithm"],
            "dtype": self.dtype,
            "h": self.hidden,
            "experts": self.experts,
            "tokens": self.tokens,
            "format": self.wire.name if self.wire.converts else PLAIN,
            "comm_mode": self.comm_mode or "default",
            "router": "balanced" if self.balanced else "unbalanced",
        }


def all_to_all_of(request: Request) -> Collective:
    """Return the all-to-all of bytes that a request's rows travel in, without its shape."""
    options = {"algorithm": _hccl.given_algorithm(request)}
    contract = request.operator.contract
    return collective(contract, request.ranks, (0, 0), UINT8, "floor", options)
