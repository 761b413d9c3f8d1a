"""Adds up a job's ledger. A rank's calls follow one another, and the slowest rank sets the time."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mc2emu.files._trace import Slice
from mc2emu.job._ledger import CallCost, Energies

Calls = Iterable[tuple[CallCost, Energies | None]]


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
            self.sizes[cost.size] += 1
            self.too_small += cost.too_small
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


def summary(calls: Calls) -> dict[str, Any]:
    """Return the figures of the whole job, and under "calls" of each kind, slowest first."""
    whole, kinds = _Total(), defaultdict[tuple[object, ...], _Total](_Total)
    for cost, error in calls:
        row = cost.kind, cost.group, tuple(cost.group_ranks), cost.ranks
        for total in whole, kinds[*row, cost.format, cost.algorithm, cost.machine]:
            total.add(cost, error)
    names = "op", "group", "group_ranks", "ranks", "format", "algorithm", "machine"
    rows: list[dict[str, Any]] = [
        dict(zip(names, kind, strict=True)) | x.fields() for kind, x in kinds.items()
    ]
    rows.sort(key=lambda row: -row["predicted_us"])
    return {"ranks": len(whole.us_by_rank), **whole.fields(), "calls": rows}


def timelines(calls: Calls) -> list[list[Slice]]:
    """Return each rank's predicted slices, with one for each whole call."""
    slices, clocks = defaultdict[int, list[Slice]](list), defaultdict[int, float](float)
    for cost, _ in calls:
        start = clocks[cost.rank]
        clocks[cost.rank] = stop = start + cost.predicted_us
        slices[cost.rank].append(Slice("call", cost.kind, None, start, stop, cost.size))
        slices[cost.rank] += (piece.later(start) for piece in cost.timeline)
    return [slices[rank] for rank in range(max(slices, default=-1) + 1)]


def _decibels(signal: float, noise: float) -> float:
    if not noise or not signal / noise > 0:
        return -math.inf if noise else math.inf
    return 10 * math.log10(signal / noise)
