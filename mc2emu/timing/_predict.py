"""Predicts how long a call would take on its machine. It needs no data and no ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from mc2emu.calls._call import Call
from mc2emu.calls._jobs import COMM, CUBE
from mc2emu.collectives._collective import Collective
from mc2emu.files._trace import Slice
from mc2emu.machines._machine import Machine, about, constants_of, with_constants
from mc2emu.machines._measured import calibration_error
from mc2emu.machines._scope import Refusal
from mc2emu.timing._prediction import Prediction
from mc2emu.timing._routes import LEVELS, NETWORK, assign_links
from mc2emu.timing._stages import duration, in_sequence
from mc2emu.timing._timetable import Placed, Timetable
from mc2emu.timing._traffic import bytes_sent, load_of

_CAUSES = "latency", "links", "cube", "memory", "vector"
_FASTER = 1.05


def predict(call: Call, fused: bool = True) -> Prediction:
    """Predict a call, or unless `fused`, its matmul and its collective as two operators."""
    machine, (unfused, separate) = call.machine, call.unfused()
    graph, judged = (call.graph(), call) if fused else (unfused, separate)
    table = Timetable(graph, machine)
    placed, launch = table.place(graph.jobs), duration(table.launch)
    stages = [*table.preparation, *(stage for job in placed for stage in job.stages)]
    comm_us = duration(stage for stage in stages if stage.track in ("links", "vector"))
    hidden = _overlap(
        [(0.0, duration(table.preparation)), *(x[1:3] for x in placed if x.job.engine == CUBE)],
        [x[1:3] for x in placed if x.job.engine == COMM],
    )
    # The bottleneck is the part of the machine that saves the most time by being a little faster.
    times = [Timetable(graph, other).time() for other in _each_part_faster(machine)]
    return Prediction(
        time_us=table.time(),
        compute_us=duration(stage for stage in stages if stage.track == CUBE),
        comm_us=comm_us,
        exposed_comm_us=min(max(comm_us - hidden, 0.0), comm_us),
        unfused_us=Timetable(unfused, machine).time(),
        bound=_CAUSES[times.index(min(times))],
        timeline=(*in_sequence([*table.launch, *table.preparation], 0.0), *_slices(placed, launch)),
        **_byte_fields(graph.collectives, call),
        **_machine_fields(judged),
    )


def bfloat16_bytes(call: Call) -> int:
    """Count what all ranks would send if all of a call travelled in plain bfloat16."""
    plain = Counter(map(call.unquantized, call.graph().collectives))
    return sum(count * int(bytes_sent(each).sum()) for each, count in plain.items())


@lru_cache(maxsize=16)
def _each_part_faster(machine: Machine) -> list[Machine]:
    faster: dict[str, dict[str, float]] = {cause: {} for cause in _CAUSES}
    for name, value in constants_of(machine).items():
        if cause := about(name)["cause"]:
            faster[cause][name] = value / _FASTER if about(name)["cost"] else value * _FASTER
    tiers = {
        "links": [
            replace(x, gb_per_s=x.gb_per_s and x.gb_per_s * _FASTER) for x in machine.network
        ],
        "latency": [replace(x, step_us=x.step_us and x.step_us / _FASTER) for x in machine.network],
    }
    return [
        with_constants(machine, values)._with({"network": tuple(tiers.get(cause, machine.network))})
        for cause, values in faster.items()
    ]


def _machine_fields(call: Call) -> dict[str, Any]:
    """Return the fields of a Prediction on what would run, its refusals and its accuracy."""
    error, uncalibrated = calibration_error(call.measured_facts(), call.machine)
    for codec in dict.fromkeys(x for x in call.codecs if x.cost is None):
        rule = "has no cost, so it is timed as a built-in format"
        error, uncalibrated = None, [*uncalibrated, Refusal(f"codec {codec.name}", "cost", rule)]
    return {
        "machine": call.machine.name,
        "algorithm": call.describe()["algorithm"],
        "engine": call.engine,
        "refusals": call.refusals,
        "uncalibrated": tuple(uncalibrated),
        "typical_error": error and error.median_error,
        "p90_error": error and error.p90_error,
    }


def _byte_fields(collectives: Iterable[Collective], call: Call) -> dict[str, Any]:
    by_rank, by_level = np.zeros(call.ranks, np.int64), np.zeros(len(LEVELS), np.int64)
    every = (x for each in collectives for x in (each, each.scale_exchange) if x)
    for collective, count in Counter(every).items():
        load = load_of(collective)
        by_rank += count * bytes_sent(collective)
        graph, routes = assign_links(load, call.machine)
        copies = count * call.ranks // graph.period
        np.add.at(
            by_level, np.minimum(routes.level, NETWORK), copies * load.sizes(graph).astype(int)
        )
    return {
        "bytes_sent": tuple(by_rank.tolist()),
        "bytes_by_level": dict(zip(LEVELS, by_level.tolist(), strict=True)),
    }


def _slices(placed: Sequence[Placed], launch: float) -> Iterator[Slice]:
    for job, start, stop, stages in placed:
        if job.engine == COMM and len(placed) > 1:
            yield Slice(COMM, job.kind, job.turn, launch + start, launch + stop)
        yield from in_sequence(stages, launch + start, job.turn)


def _overlap(first: list[tuple[float, float]], second: list[tuple[float, float]]) -> float:
    """Measure the time that two engines' spans have in common, each list being in order."""
    total, i, j = 0.0, 0, 0
    while i < len(first) and j < len(second):
        total += max(0.0, min(first[i][1], second[j][1]) - max(first[i][0], second[j][0]))
        i, j = (i + 1, j) if first[i][1] < second[j][1] else (i, j + 1)
    return total
