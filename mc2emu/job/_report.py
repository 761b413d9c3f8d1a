"""Adds up the communication calls of a job's ledger, as if each rank's followed one another."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mc2emu.job._ledger import CallCost, Energies, ProcessLog


@dataclass
class _Total:
    sizes: Counter[int] = field(default_factory=Counter)
    too_small: int = 0
    wire_bytes: int = 0
    us_by_rank: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    error_us: float = 0.0  # of all ranks
    refusals: dict[str, None] = field(default_factory=dict)
    uncalibrated: dict[str, None] = field(default_factory=dict)
    energies: Energies | None = None

    def add(self, cost: CallCost, error: Energies | None) -> None:
        if cost.counts:
            self.sizes[cost.size] += cost.counts
            self.too_small += cost.too_small * cost.counts
        self.wire_bytes += cost.bytes_sent
        self.us_by_rank[cost.rank] += cost.predicted_us
        typical = math.nan if cost.typical_error is None else cost.typical_error
        self.error_us += cost.predicted_us and cost.predicted_us * typical
        self.refusals |= dict.fromkeys(cost.refusals)
        self.uncalibrated |= dict.fromkeys(cost.uncalibrated)
        if error:
            signal, noise, largest = self.energies or (0.0, 0.0, 0.0)
            self.energies = signal + error[0], noise + error[1], max(largest, error[2])

    def fields(self) -> dict[str, Any]:
        signal, noise, largest = self.energies or (None, None, None)
        total_us = sum(self.us_by_rank.values())
        return {
            "count": self.sizes.total(),
            "left_plain": self.too_small,
            "min_bytes": min(self.sizes, default=0),
            "max_bytes": max(self.sizes, default=0),
            "tensor_bytes": sum(size * count for size, count in self.sizes.items()),
            "wire_bytes": self.wire_bytes,
            "predicted_us": max(self.us_by_rank.values(), default=0.0),
            "typical_error": self.error_us / total_us if total_us and self.error_us >= 0 else None,
            "sqnr_db": None if signal is None or noise is None else _decibels(signal, noise),
            "largest_error": largest,
            "refusals": list(self.refusals),
            "uncalibrated": list(self.uncalibrated),
        }


def summary(logs: Sequence[ProcessLog]) -> dict[str, Any]:
    """Return the figures of the whole job, and under "calls" of each kind, slowest first."""
    whole, kinds = _Total(), defaultdict[tuple[object, ...], _Total](_Total)
    for cost, error, _ in (call for log in logs for call in log.calls):
        row = cost.kind, cost.group, tuple(cost.group_ranks), cost.ranks
        for total in whole, kinds[*row, cost.format, cost.algorithm, cost.machine]:
            total.add(cost, error)
    names = "op", "group", "group_ranks", "ranks", "format", "algorithm", "machine"
    rows: list[dict[str, Any]] = [
        dict(zip(names, kind, strict=True)) | x.fields() for kind, x in kinds.items()
    ]
    rows.sort(key=lambda row: -row["predicted_us"])
    return {"ranks": len({log.rank for log in logs}), **whole.fields(), "calls": rows}


def _decibels(signal: float, noise: float) -> float:
    if not noise or not signal / noise > 0:
        return -math.inf if noise else math.inf
    return 10 * math.log10(signal / noise)
