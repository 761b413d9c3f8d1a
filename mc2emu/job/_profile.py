"""Writes a process's predicted kernels and calls as the tables of the vendor's profiler."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any

from mc2emu.calls import _profiled as names
from mc2emu.files._atomic import write_atomically
from mc2emu.job._ledger import Logged, ProcessLog

_TYPES = {op: kind for kind, op in names.COLLECTIVE_TYPES.items()}


def write_profile(folder: Path, log: ProcessLog, clock: str) -> None:
    """Write both tables. `clock` marks their times as predicted."""
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(["Name", names.TYPE, "Start Time(us)", names.DURATION, *names.TENSORS, "Clock"])
    for kind, _, start, stop, _ in log.kernels.tolist():
        own, times = log.kinds[kind], (start / 1000, (stop - start) / 1000)
        table.writerow([own.name, own.profiled[0], *times, *own.profiled[1:], clock])
    calls = {
        f"hcom_{_TYPES[x.cost.kind]}__{at}@{hash(tuple(x.cost.group_ranks))}": _described(x, clock)
        for at, x in enumerate(log.calls)
        if x.cost.kind in _TYPES and x.cost.ranks > 1
    }
    steps = json.dumps({"step": {"p2p": {}, "collective": calls}})
    write_atomically(folder / names.KERNEL_TABLE, lambda file: file.write(text.getvalue().encode()))
    write_atomically(folder / names.CALL_TABLE, lambda file: file.write(steps.encode()))


def _described(call: Logged, clock: str) -> dict[str, Any]:
    """Describe a call's bytes as one transfer for each peer and phase."""
    cost, _, at = call
    peers, ms = (
        cost.ranks - 1,
        sum(x.stop_us - x.start_us for x in cost.timeline if x.track == "links") / 1000,
    )
    count = peers * (1 + (_TYPES[cost.kind] == "allReduce"))
    mb = cost.own_bytes / 1e6
    link = {"Transit Size(MB)": mb, "Transit Time(ms)": peers * ms}
    times = {"Elapse Time(ms)": at.stop - at.arrival, "Wait Time(ms)": at.start - at.arrival}
    return {
        "Clock": clock,
        names.TIMES: {name: ns / 1e6 for name, ns in times.items()},
        names.LINKS: {"HCCS": link | {"Size Distribution": {mb / count: [count, peers * ms]}}},
    }
