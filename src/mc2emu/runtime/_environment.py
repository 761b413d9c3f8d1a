"""What a launcher tells its processes before they start MPI."""

from __future__ import annotations

import os
from typing import NamedTuple

OPEN_MPI_LAUNCHER = "Open MPI's mpiexec"
PMI_LAUNCHER = "a PMI launcher such as MPICH's mpiexec"

# Each launcher's variables, and the fewest processes that count: a Slurm step of one is a shell.
_LAUNCHERS = (
    (OPEN_MPI_LAUNCHER, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", 1),
    (PMI_LAUNCHER, "PMI_RANK", "PMI_SIZE", 1),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", 2),
)


class Launch(NamedTuple):
    """This process's place in a job."""

    launcher: str
    rank: int
    size: int


def launched() -> Launch | None:
    """Return this process's place, if a launcher started it."""
    for launcher, rank, size, fewest in _LAUNCHERS:
        if rank in os.environ and int(os.environ.get(size, 0)) >= fewest:
            return Launch(launcher, int(os.environ[rank]), int(os.environ[size]))
    return None
