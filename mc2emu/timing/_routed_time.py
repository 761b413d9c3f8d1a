"""The time of an expert-parallel operator. Each job takes as long as on its busiest rank."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.fused._jobs import Job
from mc2emu.machines._auto import engine_of
from mc2emu.machines._machine import Machine, driven_by
from mc2emu.moe._call import Routed
from mc2emu.moe._grouped import GroupedCall
from mc2emu.timing._cube_time import multiply, product_of
from mc2emu.timing._fused_time import NORM_INSTRUCTIONS
from mc2emu.timing._job_times import JobTimes
from mc2emu.timing._link_time import issue_stage, turn_stages
from mc2emu.timing._stages import Stage
from mc2emu.timing._vector_time import DECODE, ENCODE, Pass, vector_stage


def ordered_jobs(call: Routed, overlaps: bool) -> Sequence[Job]:
    """List a call's jobs. Unless `overlaps`, each depends on the previous job."""
    chain = (job._replace(after=(last.key,)) for last, job in pairwise(call.jobs))
    return call.jobs if overlaps else [call.jobs[0], *chain]


class RoutedTimes(JobTimes):
    """Times the jobs of one expert-parallel call."""

    def __init__(self, call: Routed, machine: Machine, overlaps: bool) -> None:
        super().__init__(driven_by(machine, engine_of(call, machine)), overlaps)
        self._call = call

    def launch(self) -> list[Stage]:
        machine = self._machine
        if not self._call.overlaps:  # the vector cores do it all, and HCCL issues nothing
            return [Stage("launch", "launch", machine.collective_launch_us)]
        stages = [stage for job in self._call.jobs if job.call for stage in self._uncontended(job)]
        last = [job.call for job in self._call.jobs if job.call][-1]
        return [Stage("launch", "launch", machine.launch_us), issue_stage(last, machine, stages)]

    def _uncontended(self, job: Job) -> list[Stage]:
        call, machine, heights = self._call, self._machine, list(map(len, job.rows))
        if not isinstance(call, GroupedCall):
            if not job.call:
                return [self._row_pass(job.kind, sum(heights))]
            before = next(last for last, then in pairwise(call.jobs) if then.key == job.key)
            return self._exposed_exchange(job.call, before)
        if job.call:
            rows = np.reshape(job.call.lengths, (job.call.ranks, -1))
            links = turn_stages(job.call, machine, job.call.payload, 1 / machine.fused_link_share)
            sides = ("encode", rows.sum(1).max()), ("decode", rows.sum(0).max())
            passes = [self._row_pass(*side) for side in sides] if call.converts else []
            return [Stage("links", "handshake", machine.turn_us), *passes[:1], *links, *passes[1:]]
        dtype = plain_dtype(call.dtype, "dtype")
        k, n = call.mm[1:] if call.mm and job.turn is None else (call.k, call.n)
        product = product_of(k, n, dtype, dtype, dtype, call.transposed)
        us = sum(multiply(product, [height], machine).us for height in heights)
        return [Stage("cube", job.kind, us)]

    def _exposed_exchange(self, exchange: Collective, before: Job) -> list[Stage]:
        """Time an exchange, less what the previous job hides by writing rows straight to peers."""
        hidden = self._row_pass(before.kind, sum(map(len, before.rows))).us
        stages = []
        for stage in turn_stages(exchange, self._machine, exchange.payload, 1):
            saved = min(hidden, stage.us) if stage.name == "transfer" else 0
            stages.append(stage._replace(us=stage.us - saved))
            hidden -= saved
        return stages

    def _row_pass(self, kind: str, count: int) -> Stage:
        """Time a pass of the vector cores, which take the rows one by one."""
        call, machine = self._call, self._machine
        wire = call.row_bytes / max(call.hidden, 1)
        own = plain_dtype(call.dtype, "dtype").itemsize if call.converts else wire
        encode, decode = (ENCODE, DECODE) if call.converts else (0, 1)
        cost = {
            "route": Pass(own + wire, encode),
            "encode": Pass(own + wire, encode),
            "copy": Pass(2 * wire, 0),
            "relay": Pass(2 * wire, 0),
            "decode": Pass(wire + own, decode),
            "weigh": Pass(wire, decode + 2),
            "norm": Pass(4 * own, NORM_INSTRUCTIONS),
        }[kind]
        each = machine.row_us + (machine.route_us if kind in ("route", "relay") else 0)
        stage = vector_stage(kind, cost, count * call.hidden, machine)
        return stage._replace(us=float(stage.us + each * count))
