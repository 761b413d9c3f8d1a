"""A step to time, and the row that its dry run adds up to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from mc2emu._plugins import load_format
from mc2emu.formats._format import Encoding, parse_encoding
from mc2emu.job._ledger import CallCost, ProcessLog
from mc2emu.job._settings import JobSettings
from mc2emu.job._timeline import device_figures
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import WINDOW
from mc2emu.step._layout import Layout
from mc2emu.step._model import Model
from mc2emu.study._inputs import gpt2_sample
from mc2emu.study.compare._compare import compare

MATMULS, EXPERTS, ATTENTION, VECTOR, TRANSFERS, WAITS, IDLE = PARTS = (
    *("matmuls", "experts", "attention", "vector", "communication", "waits", "idle"),
)
_SUMS = "all_reduce", "reduce_scatter"
# The first of these words in a kernel's name decides its part.
_KERNELS = {"grouped": EXPERTS, "gmm": EXPERTS, "attention": ATTENTION, "matmul": MATMULS}
_KERNELS |= {"::mm": MATMULS, "::addmm": MATMULS}


class StepTask(NamedTuple):
    """A step on a machine, which is a name or an absolute path."""

    model: Model
    layout: Layout
    machine: str
    mode: str  # HCCL_OP_EXPANSION_MODE, or "" for the machine's own
    job: JobSettings
    drafts: int


def row_of(
    task: StepTask, parts: Sequence[tuple[int, ProcessLog]], tensor_bytes: int, machine: Machine
) -> dict[str, Any]:
    """Add up what each part of a step has logged, as often as that part runs."""
    layout, us = task.layout, dict.fromkeys(PARTS, 0.0)
    errors = defaultdict[float | None, float](float)  # the time that has each typical error
    for count, log in parts:
        figures = device_figures([log])
        busy = figures["compute_us"] + figures["exposed_comm_us"]
        us[IDLE] += count * abs(round(figures["device_us"] - busy, 3))
        for x in figures["operators"]:
            us[_part_of(x["op"])] += count * x["predicted_us"]
            errors[x["typical_error"]] += count * (x["predicted_us"] - x["uncalibrated_us"])
            errors[None] += count * x["uncalibrated_us"]
        for cost, _, at in log.calls:
            us[_part_of(cost.kind)] += count * cost.compute_us
            us[TRANSFERS] += count * (cost.predicted_us - cost.compute_us)
            us[WAITS] += count * (at.start - at.arrival) / 1000
            errors[cost.typical_error] += count * cost.predicted_us
    calls = [x.cost for _, log in parts for x in log.calls]
    # Dispatch and combine have a communicator of their own.
    groups = {(tuple(x.group_ranks), bool(x.window_mib)) for x in calls}
    needed = max((x.window_mib for x in calls), default=0)
    windows = sum(max(machine.window_mib, needed * routes) for _, routes in groups)
    # HCCL gives each communicator a buffer for its inputs, and one for its results.
    memory = tensor_bytes + int(2 * windows * 2**20)
    time_us, known = sum(us.values()), sum(errors.values()) - errors[None]
    error = (
        sum(x * time for x, time in errors.items() if x) / known if known > errors[None] else None
    )
    return {
        "machine": machine.name,
        **layout._asdict(),
        "experts_by": layout.experts_by if task.model.mixture else None,
        "format": task.job.format and task.job.format.rpartition("/")[2],
        "ranks": layout.ranks,
        "drafts": task.drafts,
        "skew": task.job.skew if task.model.mixture else None,
        "host_launch_us": task.job.host_launch_us,
        "window_mib": machine.window_mib,
        "time_us": time_us,
        "tokens_per_s_per_die": 1e6 * layout.batch * layout.tokens / layout.tp / time_us,
        "compute_us": us[MATMULS] + us[EXPERTS] + us[ATTENTION] + us[VECTOR],
        "exposed_comm_us": us[TRANSFERS] + us[WAITS],
        "parts_us": us,
        "memory_bytes": memory,
        "fits": memory <= machine.memory_gib * 2**30,
        "median_row_sqnr_db": task.job.format and _format_error(task.job.format, calls),
        "hccl_buffsize_mib": needed or None,
        "refusals": [*dict.fromkeys(r for x in calls for r in x.refusals if r.argument != WINDOW)],
        "typical_error": error,
        "uncalibrated_share": errors[None] / sum(errors.values()),
        "uncalibrated": [*dict.fromkeys(reason for x in calls for reason in x.uncalibrated)],
    }


def _format_error(spec: str, calls: Sequence[CallCost]) -> float | None:
    """Measure the sum that stands for the longest call in a format, if any call took it."""
    format = parse_encoding(load_format(spec), "format")
    if not (own := [x for x in calls if x.format == str(format)]):
        return None
    longest = max(own, key=lambda x: x.predicted_us)
    # Any other call rounds each of its terms once, as a full mesh's reduce-scatter does.
    op = next((x for x in _SUMS if x in longest.kind), None)
    return _sqnr_db(op or _SUMS[1], min(longest.ranks, 64), op and longest.algorithm, format)


@cache
def _sqnr_db(op: str, ranks: int, algorithm: str | None, format: Encoding) -> float:
    scheme = {"format": format, "algorithm": algorithm or "fullmesh"}
    scheme |= {"gather_format": "same"} if op == _SUMS[0] else {}
    sample = gpt2_sample(ranks)
    rows = compare(op, schemes={"own": scheme}, baseline="own", input=sample, ranks=ranks)
    return float(rows[0]["median_row_sqnr_db"])


def _part_of(name: str) -> str:
    return next((part for word, part in _KERNELS.items() if word in name), VECTOR)
