"""The result of a prediction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mc2emu.files._trace import Slice
from mc2emu.machines._scope import Refusal
from mc2emu.timing._routes import LEVELS


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The predicted time of a call on an NPU, in microseconds. None of it is host time.

    Attributes:
        time_us: From the launch to the end, on the rank that ends last.
        compute_us: How long the Cube is busy.
        comm_us: How long communication takes, including its sums and conversions.
        exposed_comm_us: The part of `comm_us` during which the Cube is idle.
        unfused_us: The time of the whole matmul and then the whole collective, or the reverse.
        bound: What would save the most time by being faster: "cube", "memory", "vector", "links"
            or "latency".
        bytes_sent: For each rank, what `comm.stats.bytes_sent` would grow by.
        timeline: Slices with a `track`, a `name`, a `turn`, a `start_us` and a `stop_us`.
        refusals: Why the machine's own operator would refuse the call, if it would.
        uncalibrated: Why no measurement backs this prediction, if none does.
        typical_error: The median relative error on the measurements that back it, if any.
        p90_error: The 90th percentile of the same errors.
        machine: The name of the machine.
        algorithm: The name of the algorithm that was given, or that the machine chose.
        engine: What drives the transfers, if the machine names it.
        bytes_by_level: What all ranks send within a "package", a "server" and over the "network".
    """

    time_us: float
    compute_us: float
    comm_us: float
    exposed_comm_us: float
    unfused_us: float
    bound: str
    bytes_sent: tuple[int, ...]
    timeline: tuple[Slice, ...]
    refusals: tuple[Refusal, ...]
    uncalibrated: tuple[Refusal, ...]
    typical_error: float | None = None
    p90_error: float | None = None
    machine: str | None = None
    algorithm: str | None = None
    engine: str | None = None
    bytes_by_level: Mapping[str, int] = field(default_factory=dict, hash=False)

    def __repr__(self) -> str:
        how = ", ".join(filter(None, [self.algorithm, self.engine and f"engine {self.engine}"]))
        lines = [
            f"Prediction: {self.time_us:,.1f} us on {len(self.bytes_sent)} ranks of "
            f"{self.machine}, bound by {self.bound}" + f" ({how})" * bool(how),
            f"cube {self.compute_us:,.1f} us; communication {self.comm_us:,.1f} us, of which "
            f"{self.exposed_comm_us:,.1f} exposed; unfused {self.unfused_us:,.1f} us",
            f"{self.wire_bytes:,} wire bytes"
            + (f"; typical error {self.typical_error:.0%}" if self.typical_error else ""),
        ]
        for label, reasons in ("uncalibrated", self.uncalibrated), ("refused", self.refusals):
            more = f", and {len(reasons) - 1} more" * (len(reasons) > 1)
            lines += (f"{label}: {first}{more}" for first in reasons[:1])
        return "\n  ".join(lines)

    @property
    def wire_bytes(self) -> int:
        """The bytes that all ranks together send."""
        return sum(self.bytes_sent)

    @property
    def overlap_efficiency(self) -> float:
        """The share of communication that is hidden behind the Cube, from 0 to 1."""
        return 1 - self.exposed_comm_us / self.comm_us if self.comm_us else 0.0

    @property
    def speedup(self) -> float:
        """`unfused_us` divided by `time_us`. Below 1, the fused operator is slower."""
        return self.unfused_us / self.time_us if self.time_us else 1.0


def one_after_another(parts: Sequence[Prediction], ranks: int) -> Prediction:
    """Combine the predictions of calls that run in sequence, with no overlap."""
    timeline, start, bounds = list[Slice](), 0.0, {"latency": 0.0}
    for part in parts:
        timeline += (piece.later(start) for piece in part.timeline)
        bounds[part.bound] = bounds.get(part.bound, 0.0) + part.time_us
        start += part.time_us

    def mean(errors: Sequence[float | None]) -> float | None:
        known = [part.time_us * x for part, x in zip(parts, errors, strict=True) if x is not None]
        return sum(known) / start if start and len(known) == len(parts) else None

    return Prediction(
        time_us=start,
        compute_us=sum(part.compute_us for part in parts),
        comm_us=sum(part.comm_us for part in parts),
        exposed_comm_us=sum(part.exposed_comm_us for part in parts),
        unfused_us=sum(part.unfused_us for part in parts),
        bound=max(bounds, key=bounds.__getitem__),
        bytes_sent=tuple(sum(part.bytes_sent[rank] for part in parts) for rank in range(ranks)),
        timeline=tuple(timeline),
        refusals=tuple(dict.fromkeys(why for part in parts for why in part.refusals)),
        uncalibrated=tuple(dict.fromkeys(why for part in parts for why in part.uncalibrated)),
        typical_error=mean([part.typical_error for part in parts]),
        p90_error=mean([part.p90_error for part in parts]),
        machine=_joined(part.machine for part in parts),
        algorithm=_joined(part.algorithm for part in parts),
        engine=_joined(part.engine for part in parts),
        bytes_by_level={name: sum(part.bytes_by_level[name] for part in parts) for name in LEVELS},
    )


def _joined(names: Iterable[str | None]) -> str | None:
    return ", ".join(filter(None, dict.fromkeys(names))) or None
