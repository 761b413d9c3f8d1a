"""A fused operator as one rank's list of jobs and their dependencies."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective, gathering
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._layout import ceil_div
from mc2emu.fused._call import Fused
from mc2emu.tiling._turns import COMMUNICATION_ONLY, CUBE_ONLY, turn_rows

# How many turns may be between the cube and the links. Gathers must run further ahead, as the cube
# is first busy with this rank's own rows.
PRODUCTS_IN_FLIGHT = 3
GATHERS_IN_FLIGHT = 8

Rows = tuple[range, ...]
Key = tuple[str, int | None]


class Job(NamedTuple):
    """Work for one engine. An engine takes its jobs in list order."""

    kind: str  # multiply, reduce, gather, scales or norm
    turn: int | None  # None before the first turn
    rows: Rows  # of the product; of the result, for the work that writes that
    after: tuple[Key, ...] = ()
    call: Collective | None = None

    @property
    def key(self) -> Key:
        """What `after` knows this job by."""
        return self.kind, self.turn

    @property
    def engine(self) -> str:
        """cube, vector or comm."""
        return {"multiply": "cube", "norm": "vector"}.get(self.kind, "comm")


def jobs_of(call: Fused, rank: int) -> list[Job]:
    """List a rank's jobs, each after those that it depends on."""
    turns = turn_rows(call.problem, call.cut)
    gathers = call.problem.collective == "all_gather"
    jobs = _gather_jobs(call, turns, rank) if gathers else _reduce_jobs(call, turns)
    idle = {CUBE_ONLY: "comm", COMMUNICATION_ONLY: "cube"}.get(call.debug_mode)
    jobs = [job for job in jobs if job.engine != idle]
    # This also drops the dependencies on turns before the first.
    keys = {job.key for job in jobs}
    return [job._replace(after=tuple(key for key in job.after if key in keys)) for job in jobs]


def in_slices(rows: Rows, slices: list[int] | range, slice_rows: int) -> Rows:
    """Repeat a turn's rows in several ranks' slices."""
    starts = [index * slice_rows for index in slices]
    return tuple(range(start + r.start, start + r.stop) for start in starts for r in rows)


def _reduce_jobs(call: Fused, turns: list[Rows]) -> list[Job]:
    problem, jobs, norms = call.problem, [], []
    slices = range(problem.slices)
    last = "gather" if call.static_int8 else "reduce"
    for turn, rows in enumerate(turns):
        height = sum(map(len, rows)) * len(slices)
        product = in_slices(rows, slices, problem.slice_rows)
        jobs.append(Job("multiply", turn, product, ((last, turn - PRODUCTS_IN_FLIGHT),)))
        share = ceil_div(height, problem.ranks)
        shape = share * problem.ranks if call.static_int8 else height, problem.n
        jobs.append(
            Job("reduce", turn, rows, (("multiply", turn),), replace(call.turn, shape=shape))
        )
        if call.static_int8:
            gather = _gathering(call, (share, problem.n), np.dtype(np.int8))
            jobs.append(Job("gather", turn, rows, (("reduce", turn),), gather))
        if call.op.endswith("rms_norm"):
            norms.append(Job("norm", turn, rows, (("multiply", turn), (last, turn))))
    return jobs + norms


def _gather_jobs(call: Fused, turns: list[Rows], rank: int) -> list[Job]:
    problem = call.problem
    others = [other for other in range(problem.ranks) if other != rank]
    own = (range(problem.m),)
    jobs = [Job("multiply", None, in_slices(own, [rank], problem.m))]
    if call.per_token:
        jobs.append(Job("scales", None, own, (), _gathering(call, (problem.m,), FLOAT32)))
    for turn, rows in enumerate(turns):
        gather = replace(call.turn, lengths=(sum(map(len, rows)),) * problem.ranks)
        jobs.append(Job("gather", turn, rows, (("multiply", turn - GATHERS_IN_FLIGHT),), gather))
        if others:
            jobs.append(
                Job("multiply", turn, in_slices(rows, others, problem.m), (("gather", turn),))
            )
    return jobs


def _gathering(call: Fused, shape: tuple[int, ...], dtype: np.dtype) -> Collective:
    ranks = call.problem.ranks
    gather = gathering(ranks, shape, dtype, algorithm=call.turn.algorithm)
    return replace(gather, lengths=shape[:1] * ranks)
