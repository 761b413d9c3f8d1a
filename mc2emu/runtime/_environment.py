"""Reads the environment variables that MPI launchers set.

The variables do not prove that a process is a rank, because every subprocess of a rank inherits
them. Only MPI knows, so these functions decide only whether to ask MPI, and how to explain its
answer.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OPEN_MPI_LAUNCHER = "Open MPI's mpiexec"
PMI_LAUNCHER = "a PMI launcher such as MPICH's mpiexec"

# Each launcher's rank and size variables, and the smallest size that means a job. A Slurm step of
# one task is usually a shell.
_LAUNCHERS = (
    (OPEN_MPI_LAUNCHER, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", 1),
    (PMI_LAUNCHER, "PMI_RANK", "PMI_SIZE", 1),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", 2),
)
_LAUNCHER_PROGRAMS = re.compile(r"hydra_|mpiexec|mpirun|[op]rte(run|d)|slurmstepd")
# An MPI library finds its job through the process management interface, PMI or PMIx.
_PMI_VARIABLES = re.compile(r"PMIX?_(?!MCA_)|I_MPI_PMI")


class Claim(NamedTuple):
    """The launcher, rank and job size according to the environment variables."""

    launcher: str
    rank: int
    size: int


def claimed_place() -> Claim | None:
    """Return what the variables claim, if anything. They may describe an ancestor process."""
    for launcher, rank, size, fewest in _LAUNCHERS:
        with suppress(KeyError, ValueError):
            if int(os.environ[size]) >= fewest:
                return Claim(launcher, int(os.environ[rank]), int(os.environ[size]))
    return None


def pmi_variables() -> dict[str, str]:
    """Return the variables through which MPI would look for a job."""
    return {name: value for name, value in os.environ.items() if _PMI_VARIABLES.match(name)}


def offers_job() -> bool:
    """Tell whether the PMI variables name a rank or a server, and are not just settings."""
    return any(re.match(r"PMI_(FD|ID|RANK)$|PMIX_SERVER_URI", name) for name in os.environ)


def parent_is_launcher() -> bool:
    """Tell whether this process's parent is a known launcher."""
    import psutil

    with suppress(psutil.Error):
        return bool(_LAUNCHER_PROGRAMS.match(psutil.Process(os.getppid()).name()))
    return False


def is_subprocess_of_rank() -> bool:
    """Tell whether the PMI connection is out of reach, so that starting MPI would crash the job.

    A wrapper script passes the connection on. A program that uses MPI itself, or that closes
    descriptors as Python's subprocess does, passes on only the variables.
    """
    import psutil

    variables = pmi_variables()
    if "PMI_FD" in variables and not Path("/proc/self/fd", variables["PMI_FD"]).is_socket():
        return True
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents() if variables else ():
            if not variables.items() <= ancestor.environ().items():
                break
            if any("libmpi" in mapping.path for mapping in ancestor.memory_maps()):
                return True
    return False
