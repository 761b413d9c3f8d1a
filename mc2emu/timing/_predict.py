"""Predicts how long a call would take on a machine. It needs no data and no ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mc2emu._arguments import whole_number
from mc2emu._limits import check_size, rank_count
from mc2emu._operators import AnyCall, bind_collective
from mc2emu.algorithms._builtin import is_auto
from mc2emu.collectives._collective import Collective
from mc2emu.files._trace import Slice
from mc2emu.formats._dtypes import DType, plain_dtype
from mc2emu.formats._format import EncodingLike, Format, parse_encoding, parse_scale_rule
from mc2emu.formats._layout import as_shape
from mc2emu.fused._call import Fused
from mc2emu.fused._jobs import Job
from mc2emu.machines._auto import collective_algorithm, engine_of, with_engine, with_places
from mc2emu.machines._backing import backing, prediction_facts
from mc2emu.machines._device import sampled_call
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._rules import refusals
from mc2emu.moe._call import Routed
from mc2emu.moe._workload import workload
from mc2emu.timing._bound import bound_of
from mc2emu.timing._fused_time import FusedTimes, unfused_jobs
from mc2emu.timing._job_times import JobTimes, Placed
from mc2emu.timing._link_time import launched_stages
from mc2emu.timing._plan import Plan, call_of
from mc2emu.timing._prediction import Prediction
from mc2emu.timing._routed_time import RoutedTimes, ordered_jobs
from mc2emu.timing._routes import LEVELS, routed
from mc2emu.timing._stages import Stage, duration, in_sequence
from mc2emu.timing._traffic import bytes_sent, load_of

_StagesOn = Callable[[Machine], list[Stage]]


def predict_collective(
    op: str,
    *,
    shape: Sequence[int] | int,
    format: EncodingLike,
    ranks: int,
    machine: MachineLike = "atlas-a2",
    dtype: DTypeLike | None = "bfloat16",
    scale_rule: str = "floor",
    engine: str | None = None,
    places: Iterable[int] | None = None,
    **options: Any,
) -> Prediction:
    """Predict a collective of one rank's `shape`, with its options.

    For a quantized `format` the time includes quantizing from `dtype`, and in an all-gather or
    all-to-all also dequantizing. Pass `dtype=None` for an already quantized tensor, to omit both.

    `algorithm="auto"` selects the algorithm that the machine would run at that size. `engine`
    defaults to the machine's choice too. `places` gives each rank's die; by default 0, 1, 2, ...

    >>> plain, quantized = (
    ...     predict_collective("reduce_scatter", shape=(8192, 8192), format=name, ranks=8)
    ...     for name in ("bfloat16", "mxfp8")
    ... )
    >>> quantized.time_us < plain.time_us, quantized.bound, quantized.refusals
    (True, 'links', ('atlas-a2 has no quant_reduce_scatter',))
    """
    own = with_places(with_engine(parse_machine(machine), engine), places)
    call = collective_of(op, shape, format, ranks, own, scale_rule=scale_rule, **options)
    source = None if dtype is None else plain_dtype(dtype, "dtype")
    return predict(call, own, source)


def predict_fused(plan: Plan) -> Prediction:
    """Predict a fused operator, with the turns of `plan.msg` on `plan.machine`.

    >>> from mc2emu import plan
    >>> p = plan("matmul_all_reduce", m=8192, k=3584, n=8192, ranks=8, dtype="bfloat16")
    >>> predict_fused(p).speedup > 1.5
    True
    """
    return predict(call_of(plan), plan.machine)


def predict_moe(
    op: str,
    *,
    ranks: int | None = None,
    tokens: int | None = None,
    hidden: int | None = None,
    experts: int | None = None,
    top_k: int | None = None,
    n: int | None = None,
    skew: float | None = None,
    expert_ids: Sequence[ArrayLike] | None = None,
    dtype: DTypeLike = "bfloat16",
    seed: int = 0,
    machine: MachineLike = "atlas-a2",
    places: Iterable[int] | None = None,
    **options: Any,
) -> Prediction:
    """Predict an expert-parallel operator, given its non-tensor options.

    By default each of 8 ranks has 128 tokens of 7,168 elements, each routed to 8 of 256 experts.
    `expert_ids` holds a (tokens, top_k) array for each rank. Without it the ids are random, with
    the i-th most popular expert drawn in proportion to 1 / i^skew. In a grouped matmul, `n` is the
    width on the experts' side (256 by default).

    >>> even, skewed = (predict_moe("moe_dispatch", skew=x, machine="atlas-a3") for x in (0, 1.5))
    >>> skewed.time_us > 1.5 * even.time_us
    True
    """
    sizes = {"tokens": tokens, "hidden": hidden, "experts": experts, "top_k": top_k, "n": n}
    load = workload(ranks, expert_ids=expert_ids, skew=skew, dtype=dtype, seed=seed, **sizes)
    return predict(
        sampled_call(None, op, load, options), with_places(parse_machine(machine), places)
    )


def collective_of(
    op: str,
    shape: Sequence[int] | int,
    format: EncodingLike,
    ranks: int,
    machine: Machine,
    /,
    **options: Any,
) -> Collective:
    """Check the arguments of a collective in which all ranks have one shape."""
    scale_rule = parse_scale_rule(options.pop("scale_rule", None))
    shape = tuple(whole_number(length, "a length of shape", 0) for length in as_shape(shape))
    payload, ranks = parse_encoding(format, "format"), rank_count(ranks)
    check_size(*shape)
    if isinstance(payload, Format) and not shape:
        raise ValueError(f"shape is (), but {payload} needs an axis to form groups along")
    if is_auto(options.get("algorithm")):
        options["algorithm"] = collective_algorithm(machine, op, ranks, shape, payload, options)
    return bind_collective(op, ranks, shape, payload, scale_rule, options)


def predict(call: AnyCall, machine: Machine, source: DType | None = None) -> Prediction:
    """Predict any call. `source` is the dtype that a collective's payload is quantized from."""
    if isinstance(call, Collective):
        times = _sequential_fields(_collective_model(call, machine, source), [call], machine)
    else:
        times = _overlapped_fields(call, machine)
    return Prediction(**times, **_machine_fields(call, machine, source))


def predict_unfused(call: Fused, machine: Machine) -> Prediction:
    """Predict the matmul and the collective unfused. Refusals and accuracy are the collective's."""
    calls = [job.call for job in unfused_jobs(call) if job.call]
    times = _sequential_fields(partial(unfused_stages, call), calls, machine)
    return Prediction(
        **times, **_machine_fields(calls[-1], machine, call.out if call.converts else None)
    )


def timer(
    call: AnyCall, machine: Machine, source: DType | None = None
) -> Callable[[Machine], float]:
    """Return a function that gives only the call's time, for `machine` with other constants."""
    if not isinstance(call, Collective):
        model_on, jobs = _job_model(call)
        return lambda other: model_on(other).time(jobs)
    stages_on = _collective_model(call, machine, source)
    return lambda other: duration(stages_on(other))


def _job_model(call: Fused | Routed) -> tuple[Callable[[Machine], JobTimes], Sequence[Job]]:
    if isinstance(call, Fused):
        return partial(FusedTimes, call), call.jobs()
    return partial(RoutedTimes, call, overlaps=call.overlaps), ordered_jobs(call, call.overlaps)


def _unfused_us(call: Fused | Routed, machine: Machine) -> float:
    if isinstance(call, Fused):
        return duration(unfused_stages(call, machine))
    return RoutedTimes(call, machine, overlaps=False).time(ordered_jobs(call, overlaps=False))


def _collective_model(call: Collective, machine: Machine, source: DType | None) -> _StagesOn:
    local = source if source is not None and isinstance(call.payload, Format) else call.payload
    return partial(launched_stages, call, engine=engine_of(call, machine), local=local)


def _machine_fields(call: AnyCall, machine: Machine, source: DType | None) -> dict[str, Any]:
    """Return the fields of a Prediction on what would run, its refusals and its accuracy."""
    own = prediction_facts(call, machine, source)
    error, uncalibrated = backing(own, machine)
    codecs = [call.codec] if isinstance(call, Routed) else call.turn.codecs
    for codec in dict.fromkeys(x for x in codecs if x and x.cost is None):
        reason = f"codec {codec.name} has no cost, so it is timed as a built-in format"
        error, uncalibrated = None, (*uncalibrated, reason)
    return {
        "algorithm": call.describe()["algorithm"],
        "engine": own.facts.get("engine"),
        "refusals": refusals(call, machine),
        "uncalibrated": uncalibrated,
        "typical_error": error and error.median_error,
        "p90_error": error and error.p90_error,
    }


def _sequential_fields(
    stages_on: _StagesOn, calls: Sequence[Collective], machine: Machine
) -> dict[str, Any]:
    """Return the time and byte fields of a Prediction for stages that run in sequence."""
    time = duration(stages := stages_on(machine))
    comm = duration(stage for stage in stages if stage.track in ("links", "vector"))
    return {
        "time_us": time,
        "compute_us": duration(stage for stage in stages if stage.track == "cube"),
        "comm_us": comm,
        "exposed_comm_us": comm,
        "unfused_us": time,
        "bound": bound_of(lambda other: duration(stages_on(other)), machine),
        "timeline": tuple(in_sequence(stages, 0.0)),
        **_byte_fields(calls, calls[0].ranks, machine),
    }


def _byte_fields(calls: Iterable[Collective], ranks: int, machine: Machine) -> dict[str, Any]:
    by_rank, by_level = np.zeros(ranks, np.int64), np.zeros(len(LEVELS), np.int64)
    for call, count in Counter(x for own in calls for x in (own, own.scale_exchange) if x).items():
        load = load_of(call)
        by_rank += count * bytes_sent(call)
        graph, routes = routed(load, machine)
        copies = count * ranks // graph.period
        np.add.at(by_level, routes.level, copies * load.sizes(graph).astype(int))
    return {
        "bytes_sent": tuple(by_rank.tolist()),
        "bytes_by_level": dict(zip(LEVELS, by_level.tolist(), strict=True)),
    }


def _overlapped_fields(call: Fused | Routed, machine: Machine) -> dict[str, Any]:
    """Return the time and byte fields of a Prediction for jobs that may overlap."""
    model_on, jobs = _job_model(call)
    model = model_on(machine)
    start, placed = model.launch(), model.place(jobs)
    launch, preparing = duration(start), duration(model.preparation)
    cube = [p for p in placed if p.job.engine == "cube"]
    comm = [p for p in placed if p.job.engine != "cube" and p.job.kind != "norm"]
    cube_us, comm_us = (duration(x for job in own for x in job.stages) for own in (cube, comm))
    cube_spans = [(0.0, preparing), *((p.start, p.stop) for p in cube)]
    hidden = _overlap(cube_spans, [(p.start, p.stop) for p in comm])
    return {
        "time_us": launch + max((p.stop for p in placed), default=0.0),
        "compute_us": preparing + cube_us,
        "comm_us": comm_us,
        "exposed_comm_us": min(max(comm_us - hidden, 0.0), comm_us),
        "unfused_us": _unfused_us(call, machine),
        "bound": bound_of(timer(call, machine), machine),
        "timeline": (*in_sequence([*start, *model.preparation], 0.0), *_slices(placed, launch)),
        **_byte_fields((p.job.call for p in comm if p.job.call), call.turn.ranks, machine),
    }


def unfused_stages(call: Fused, machine: Machine) -> list[Stage]:
    """Time a fused call's matmul and collective as separate operators, one after the other."""
    jobs, stages = unfused_jobs(call), []
    for job, own in zip(jobs, FusedTimes(call, machine, fused=False).stages(jobs), strict=True):
        stages += own if job.call else [Stage("launch", "launch", machine.launch_us), *own]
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
