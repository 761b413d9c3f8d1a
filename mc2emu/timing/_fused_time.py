"""Times a fused operator's jobs on one rank, assuming that all ranks run in lockstep."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._layout import Span, byte_ranges
from mc2emu.fused._call import Fused
from mc2emu.fused._jobs import Job
from mc2emu.machines._auto import engine_of
from mc2emu.machines._machine import Machine, driven_by
from mc2emu.tiling._turns import COMMUNICATION_ONLY, Cut
from mc2emu.timing._cube_time import multiply, product_of, relayout
from mc2emu.timing._job_times import JobTimes
from mc2emu.timing._link_time import issue_stage, launched_stages, turn_stages
from mc2emu.timing._stages import Stage
from mc2emu.timing._vector_time import Pass, vector_stage

# Rows this far apart fall on the same memory channels.
_ALIASING_BYTES = 2048
# A row that is not a multiple of 32 bytes is copied in parts, at four times the overhead.
_DMA_BYTES, _UNALIGNED_ROW = 32, 4
# Add, square, sum, scale, and gamma, with the casts between them.
NORM_INSTRUCTIONS = 9


def unfused_jobs(call: Fused) -> list[Job]:
    """List the jobs of a single turn, with one multiply for all rows."""
    jobs = replace(call, cut=Cut(1, call.problem.rows)).jobs()
    cube = [job for job in jobs if job.engine == "cube"]
    rows = (range(sum(len(rows) for job in cube for rows in job.rows)),)
    return [job._replace(rows=rows) if job in cube else job for job in jobs if job not in cube[:-1]]


class FusedTimes(JobTimes):
    """Times the jobs of one fused call, under any cut."""

    def __init__(self, call: Fused, machine: Machine, fused: bool = True) -> None:
        machine = driven_by(machine, engine_of(call, machine)) if fused else machine
        super().__init__(machine, fused)
        self._call, problem = call, call.problem
        # The encoding of the communicated tensor on the Cube's side, before any wire conversion.
        self._local = call.a if problem.sends_a else FLOAT32 if call.converts else call.out
        made = call.out if problem.sends_a else self._local
        self._product = product_of(problem.k, problem.n, call.a, call.b, made, call.transposed)
        self._known: dict[object, list[Stage]] = {}
        if fused and not problem.contract.regathers and call.debug_mode != COMMUNICATION_ONLY:
            self.preparation.append(relayout(self._product, machine))

    def launch(self) -> list[Stage]:
        """Time the launch. Issuing tasks costs as much as for the unfused collective."""
        machine, jobs = self._machine, unfused_jobs(self._call)
        turns = [(job.call, self._uncontended(job)) for job in jobs if job.call]
        issue = [issue_stage(turn, machine, stages) for turn, stages in turns[-1:]]
        return [Stage("launch", "launch", machine.launch_us), *issue]

    def _uncontended(self, job: Job) -> list[Stage]:
        heights = tuple(map(len, job.rows))
        if (key := (job.kind, heights)) not in self._known:
            self._known[key] = list(self._time_job(job, heights))
        return self._known[key]

    def _time_job(self, job: Job, heights: tuple[int, ...]) -> Iterable[Stage]:
        call, machine = self._call, self._machine
        if job.call is not None:
            return self._communicate(job.kind, job.call)
        if job.kind == "multiply":
            return [multiply(self._product, heights, machine)]
        norm = Pass(4 * call.out.itemsize, NORM_INSTRUCTIONS)
        stage = vector_stage("norm", norm, sum(heights) * call.problem.n, machine)
        return [stage._replace(track="norm")]

    def _communicate(self, kind: str, turn: Collective) -> Iterable[Stage]:
        machine, local = self._machine, turn.payload if kind == "scales" else self._local
        if not self._fused:
            return launched_stages(turn, machine, engine_of(turn, machine), local)
        handshake = Stage("links", "handshake", machine.turn_us)
        return [handshake, *turn_stages(turn, machine, local, self._slowdown(turn))]

    def _slowdown(self, turn: Collective) -> float:
        """Return how many times slower a turn's bytes move than a standalone collective's.

        A fused operator copies its tiles row by row, and a collective moves one contiguous range.
        """
        machine = self._machine
        width = turn.shape[-1] if turn.shape else 0
        row = byte_ranges(turn.payload, Span(0, width, width))[0][1] if width else 0
        if not row:
            return 1 / machine.fused_link_share
        overhead = machine.row_overhead_bytes * (_UNALIGNED_ROW if row % _DMA_BYTES else 1)
        aliasing = machine.stride_penalty * (row % _ALIASING_BYTES == 0)
        return (1 + aliasing + overhead / row) / machine.fused_link_share
