"""The device's predicted timeline, from a job's ledger: its figures, and its trace.

If several processes had one rank, as the tests of a suite do, they follow one another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mc2emu.files._trace import Slice
from mc2emu.formats._dtypes import Array
from mc2emu.job._ledger import Logged, ProcessLog

_TIMES = "device_us", "compute_us", "exposed_comm_us"
_MOST_REASONS = 3  # that are listed for an operator


def device_figures(logs: Sequence[ProcessLog]) -> dict[str, Any]:
    """Return the slowest rank's figures and its operators, and under "by_rank" each rank's."""
    ranks, rows = _by_rank(logs), list[dict[str, Any]]()
    for rank, own in ranks.items():
        times = (np.sum(list(map(_nanoseconds, own)), axis=0) / 1000).tolist()
        peak = {"peak_memory_bytes": max(log.peak_bytes for log in own)}
        rows.append({"rank": rank, **dict(zip(_TIMES, times, strict=True)), **peak})
    idle: dict[str, Any] = {"rank": 0, **dict.fromkeys(_TIMES, 0.0), "peak_memory_bytes": 0}
    # A last collective ends all ranks together. Then the one that kept them waiting is the slowest.
    slowest = dict(max(rows, key=lambda x: (x["device_us"], x["compute_us"]), default=idle))
    operators = _operators(ranks.get(rank := slowest.pop("rank"), ()))
    return slowest | {"slowest_rank": rank, "by_rank": rows, "operators": operators}


def timelines(logs: Sequence[ProcessLog]) -> list[list[Slice]]:
    """Return each rank's slices."""
    ranks = _by_rank(logs)
    slices: list[list[Slice]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for rank, own in ranks.items():
        for log in own:
            start = max((piece.stop_us for piece in slices[rank]), default=0.0)
            slices[rank] += [piece.later(start) for piece in _slices(log)]
    return slices


def _by_rank(logs: Sequence[ProcessLog]) -> dict[int, list[ProcessLog]]:
    return {rank: [x for x in logs if x.rank == rank] for rank in sorted({x.rank for x in logs})}


def _placed(log: ProcessLog) -> list[Logged]:
    """Return the calls on the device. In a program for the CPU, they just follow one another."""
    if (calls := [x for x in log.calls if x.at.stream]) or len(log.kernels):
        return calls
    now = 0
    for cost, error, at in log.calls:
        start, now = now, now + round(1000 * cost.predicted_us)
        at = at._replace(stream="call", arrival=start, start=start, stop=now)
        calls.append(Logged(cost, error, at))
    return calls


def _nanoseconds(log: ProcessLog) -> tuple[int, int, int]:
    """Measure the device's time, and how much of it is computation and only communication."""
    calls = _placed(log)
    busy = np.array([(x.at.arrival, x.at.stop, x.at.span) for x in calls], np.int64).reshape(-1, 3)
    busy = np.vstack([busy, log.kernels[:, 2:]])
    computing = busy[:, :2].copy()
    computing[: len(calls), 0] = [x.at.stop - round(1000 * x.cost.compute_us) for x in calls]
    spans, owners = np.unique(busy[:, 2], return_inverse=True)
    starts, stops = np.full(len(spans), np.iinfo(np.int64).max), np.zeros(len(spans), np.int64)
    np.minimum.at(starts, owners, busy[:, 0])
    np.maximum.at(stops, owners, busy[:, 1])
    compute = _covered(computing)
    return _covered(np.column_stack([starts, stops])), compute, _covered(busy[:, :2]) - compute


def _covered(intervals: Array) -> int:
    """Measure the union of some (start, stop) rows."""
    starts, stops = intervals[intervals[:, 0].argsort()].T
    reached = np.maximum.accumulate(np.append(0, stops))[:-1]
    return int((stops - np.maximum(starts, reached)).clip(0).sum())


def _operators(logs: Sequence[ProcessLog]) -> list[dict[str, Any]]:
    """Add up the kernels by name, costliest first. The error is that of the calibrated ones."""
    sums = defaultdict[str, Array](lambda: np.zeros(4))
    reasons = defaultdict[str, dict[str, None]](dict)
    for log in logs:
        kinds, _, starts, stops, _ = log.kernels.T
        counts, times = np.bincount(kinds), np.bincount(kinds, (stops - starts) / 1000)
        for kind in np.flatnonzero(counts):
            (name, error, uncalibrated, _), us = log.kinds[kind], times[kind]
            sums[name] += counts[kind], us, us * (error is not None), us * (error or 0)
            reasons[name] |= dict.fromkeys(uncalibrated)
    rows: list[dict[str, Any]] = []
    for name, (count, us, calibrated, error) in ((x, y.tolist()) for x, y in sums.items()):
        trust = {
            "typical_error": error / calibrated if calibrated else None,
            "uncalibrated_us": us - calibrated,
            "uncalibrated": list(reasons[name])[:_MOST_REASONS],
        }
        rows.append({"op": name, "count": int(count), "predicted_us": us, **trust})
    return sorted(rows, key=lambda row: -row["predicted_us"])


def _slices(log: ProcessLog) -> Iterator[Slice]:
    for kind, stream, start, stop, _ in log.kernels.tolist():
        name = log.kinds[kind].name
        yield Slice(log.streams[stream], name, None, start / 1000, stop / 1000, category="kernel")
    for cost, _, at in _placed(log):
        arrival, start, stop = (ns / 1000 for ns in at[2:])
        if arrival < start:
            yield Slice(at.stream, f"wait for {cost.kind}", None, arrival, start, category="wait")
        yield Slice(at.stream, cost.kind, None, start, stop, cost.size, "call")
        suffix = "" if at.stream == "call" else f" of {at.stream}"
        yield from (x.later(start)._replace(track=x.track + suffix) for x in cost.timeline)
