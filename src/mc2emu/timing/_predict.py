"""Predicts how long a call would take on a machine. It needs no data and no ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mc2emu._arguments import whole_number
from mc2emu._limits import check_size, rank_count
from mc2emu._operators import bind_collective
from mc2emu.collectives._collective import Collective
from mc2emu.files._trace import Slice
from mc2emu.formats._dtypes import DType, plain_dtype
from mc2emu.formats._format import EncodingLike, Format, parse_encoding, parse_scale_rule
from mc2emu.formats._layout import as_shape
from mc2emu.fused._call import Fused
from mc2emu.fused._jobs import Job
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._rules import refusals, uncalibrated
from mc2emu.tiling._turns import Cut
from mc2emu.timing._fused_time import Placed, Pricer
from mc2emu.timing._link_time import collective_stages
from mc2emu.timing._plan import Plan, call_of
from mc2emu.timing._prediction import Prediction
from mc2emu.timing._stages import Stage, duration, in_sequence, main_cause
from mc2emu.timing._traffic import bytes_sent


def predict_collective(
    op: str,
    *,
    shape: Sequence[int] | int,
    format: EncodingLike,
    ranks: int,
    machine: MachineLike = "atlas-a2",
    dtype: DTypeLike | None = "bfloat16",
    scale_rule: str = "floor",
    **options: Any,
) -> Prediction:
    """Predict a collective of one rank's `shape`, with its options.

    For a quantized `format` the time includes quantizing from `dtype`, and where nothing is summed
    the way back. Pass `dtype=None` for a tensor that is quantized already, and stays so if it can.

    >>> plain, quantized = (
    ...     predict_collective("reduce_scatter", shape=(8192, 8192), format=name, ranks=8)
    ...     for name in ("bfloat16", "mxfp8")
    ... )
    >>> quantized.time_us < plain.time_us, quantized.bound, quantized.refusals
    (True, 'links', ('atlas-a2 has no quant_reduce_scatter',))
    """
    call = collective_of(op, shape, format, ranks, scale_rule=scale_rule, **options)
    source = None if dtype is None else plain_dtype(dtype, "dtype")
    return predict(call, parse_machine(machine), source)


def predict_fused(plan: Plan) -> Prediction:
    """Predict a fused operator, with the turns of `plan.msg` on `plan.machine`.

    >>> from mc2emu import plan
    >>> p = plan("matmul_all_reduce", m=8192, k=3584, n=8192, ranks=8, dtype="bfloat16")
    >>> predict_fused(p).speedup > 1.5
    True
    """
    return predict(call_of(plan), plan.machine)


def collective_of(
    op: str, shape: Sequence[int] | int, format: EncodingLike, ranks: int, /, **options: Any
) -> Collective:
    """Check the arguments of a collective in which all ranks have one shape."""
    scale_rule = parse_scale_rule(options.pop("scale_rule", None))
    shape = tuple(whole_number(length, "a length of shape", 0) for length in as_shape(shape))
    payload, ranks = parse_encoding(format, "format"), rank_count(ranks)
    check_size(*shape)
    if isinstance(payload, Format) and not shape:
        raise ValueError("a quantized tensor needs an axis to form groups along")
    return bind_collective(op, ranks, shape, payload, scale_rule, options)


def predict(call: Collective | Fused, machine: Machine, source: DType | None = None) -> Prediction:
    """Predict any call. `source` is what a collective's quantized payload is first made from."""
    if isinstance(call, Fused):
        times = _fused(call, machine)
    else:
        times = _in_turn(launched_stages(call, machine, source), [call], call.ranks)
    return Prediction(
        **times, refusals=refusals(call, machine), uncalibrated=uncalibrated(call, machine)
    )


def predict_unfused(call: Fused, machine: Machine) -> Prediction:
    """Predict the operators that a fused one stands for. The verdicts are on its collective."""
    jobs = _unfused_jobs(call)
    calls = [job.call for job in jobs if job.call]
    times = _in_turn(_unfused_stages(call, jobs, machine), calls, call.problem.ranks)
    return Prediction(
        **times,
        refusals=refusals(calls[-1], machine),
        uncalibrated=uncalibrated(calls[-1], machine),
    )


def launched_stages(call: Collective, machine: Machine, source: DType | None) -> list[Stage]:
    """Time a collective that is an operator by itself."""
    local = source if source is not None and isinstance(call.payload, Format) else call.payload
    stages = collective_stages(call, machine, local)
    return [Stage("launch", "launch", machine.collective_launch_us, "latency"), *stages]


def _in_turn(stages: Sequence[Stage], calls: Iterable[Collective], ranks: int) -> dict[str, Any]:
    """Return the times of work of which nothing overlaps."""
    time = duration(stages)
    comm = duration(stage for stage in stages if stage.track in ("links", "vector"))
    return {
        "time_us": time,
        "compute_us": duration(stage for stage in stages if stage.track == "cube"),
        "comm_us": comm,
        "exposed_comm_us": comm,
        "unfused_us": time,
        "bound": main_cause(stages),
        "bytes_sent": _sent(calls, ranks),
        "timeline": tuple(in_sequence(stages, 0.0)),
    }


def _sent(calls: Iterable[Collective], ranks: int) -> tuple[int, ...]:
    sent = np.zeros(ranks, np.int64)
    for call, count in Counter(calls).items():
        sent += count * bytes_sent(call)
    return tuple(sent.tolist())


def _fused(call: Fused, machine: Machine) -> dict[str, Any]:
    pricer, launch = Pricer(call, machine), machine.launch_us
    placed = pricer.place(call.jobs())
    cube, comm = ([p for p in placed if p.job.engine == engine] for engine in ("cube", "comm"))
    stages = [
        [*pricer.preparation, *(stage for job in cube for stage in job.stages)],
        [stage for job in comm for stage in job.stages],
    ]
    cube_us, comm_us = map(duration, stages)
    cube_spans = [(0.0, duration(pricer.preparation)), *((p.start, p.stop) for p in cube)]
    hidden = _overlap(cube_spans, [(p.start, p.stop) for p in comm])

    start = Stage("launch", "launch", launch, "latency")
    return {
        "time_us": launch + max((p.stop for p in placed), default=0.0),
        "compute_us": cube_us,
        "comm_us": comm_us,
        "exposed_comm_us": min(max(comm_us - hidden, 0.0), comm_us),
        "unfused_us": duration(_unfused_stages(call, _unfused_jobs(call), machine)),
        "bound": main_cause([start, *max(stages, key=duration)]),
        "bytes_sent": _sent((p.job.call for p in comm if p.job.call), call.problem.ranks),
        "timeline": (*in_sequence([start, *pricer.preparation], 0.0), *_slices(placed, launch)),
    }


def _unfused_jobs(call: Fused) -> list[Job]:
    """List the jobs of a single turn, with one multiply for all rows."""
    jobs = replace(call, cut=Cut(1, call.problem.rows)).jobs()
    cube = [job for job in jobs if job.engine == "cube"]
    rows = (range(sum(len(rows) for job in cube for rows in job.rows)),)
    return [job._replace(rows=rows) if job in cube else job for job in jobs if job not in cube[:-1]]


def _unfused_stages(call: Fused, jobs: Sequence[Job], machine: Machine) -> list[Stage]:
    stages = []
    for job, own in zip(jobs, Pricer(call, machine, fused=False).stages(jobs), strict=True):
        launch = machine.collective_launch_us if job.call else machine.launch_us
        stages += [Stage("launch", "launch", launch, "latency"), *own]
    return stages


def _slices(placed: Iterable[Placed], launch: float) -> Iterable[Slice]:
    for job, start, stop, stages in placed:
        if job.engine == "comm":
            yield Slice("comm", job.kind, job.turn, launch + start, launch + stop)
        yield from in_sequence(stages, launch + start, job.turn)


def _overlap(first: list[tuple[float, float]], second: list[tuple[float, float]]) -> float:
    """Measure the time that two engines' spans have in common, each list being in order."""
    total, i, j = 0.0, 0, 0
    while i < len(first) and j < len(second):
        total += max(0.0, min(first[i][1], second[j][1]) - max(first[i][0], second[j][0]))
        i, j = (i + 1, j) if first[i][1] < second[j][1] else (i, j + 1)
    return total
