"""Gets a command onto its ranks: threads, the user's own MPI job, or one that we start."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import typer

from mc2emu.cli._output import complain
from mc2emu.runtime._communicator import Communicator
from mc2emu.runtime._environment import launched
from mc2emu.runtime._launch import launch
from mc2emu.runtime._links import check_settings
from mc2emu.runtime._spawn import spawn
from mc2emu.study._blame import InputError, blaming_input, together
from mc2emu.study._experiment import Experiment, Outcome


class Placement(NamedTuple):
    """Where and how a command's ranks run."""

    ranks: int | None
    transport: Literal["mpi", "threads"]
    timeout: float
    link_gb_per_s: float | None


def run_on_ranks(
    prepare: Callable[[], Experiment], placement: Placement, arguments: Sequence[str]
) -> tuple[Experiment, list[Outcome]]:
    """Run an experiment, and return it with all outcomes in the one process that is to report.

    Every other process exits here. To start MPI ranks, it runs `arguments` again under mpiexec.
    """
    ranks, transport, timeout, link_gb_per_s = placement
    job = launched()
    with blaming_input():
        check_settings(timeout, link_gb_per_s)
    if job and transport == "mpi":
        with Communicator(None, timeout, link_gb_per_s) as comm:
            if ranks not in (None, comm.size):
                raise InputError(f"--ranks is {ranks}, but {job.launcher} started {comm.size}")
            experiment = together(comm, prepare)
            outcomes = experiment.run(comm)
        if not outcomes:
            raise typer.Exit
        return experiment, outcomes
    if job and job.size > 1:
        raise InputError(
            f"--transport threads is one process, but {job.launcher} started {job.size}"
        )

    with blaming_input():
        experiment = prepare()
        ranks = ranks or experiment.ranks()
        experiment.check(ranks)
    if transport == "threads":
        return experiment, spawn(experiment.run, ranks, timeout, link_gb_per_s)[0]
    # -P: a file in the user's folder must not stand in for a module, as it does not for us.
    status = launch(ranks, [sys.executable, "-P", "-m", "mc2emu", *arguments])
    if status not in (0, 1, 2):
        complain(f"a rank died; mpiexec ended with status {status}")
        status = 1
    raise typer.Exit(status)
