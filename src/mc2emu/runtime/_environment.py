"""What the environment suggests about a launcher.

Variables prove nothing, as every subprocess of a rank inherits them. Only MPI knows whether a
process is a rank, so these functions decide only whether to ask it, and how to explain its answer.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OPEN_MPI_LAUNCHER = "Open MPI's mpiexec"
PMI_LAUNCHER = "a PMI launcher such as MPICH's mpiexec"

# Each launcher's variables, and the fewest processes that count: a Slurm step of one is a shell.
_LAUNCHERS = (
    (OPEN_MPI_LAUNCHER, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", 1),
    (PMI_LAUNCHER, "PMI_RANK", "PMI_SIZE", 1),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", 2),
)
_LAUNCHER_PROGRAMS = re.compile(r"hydra_|mpiexec|mpirun|[op]rte(run|d)|slurmstepd")
# An MPI library finds its job through the process management interface, PMI or PMIx.
_PMI_VARIABLES = re.compile(r"PMIX?_(?!MCA_)|I_MPI_PMI")


class Claim(NamedTuple):
    """The place in a job that a known launcher's variables describe."""

    launcher: str
    rank: int
    size: int


def claimed_place() -> Claim | None:
    """Return what the variables say, which may be true of an ancestor alone."""
    for launcher, rank, size, fewest in _LAUNCHERS:
        with suppress(KeyError, ValueError):
            if int(os.environ[size]) >= fewest:
                return Claim(launcher, int(os.environ[rank]), int(os.environ[size]))
    return None


def pmi_variables() -> dict[str, str]:
    """Return the variables through which MPI would look for a job."""
    return {name: value for name, value in os.environ.items() if _PMI_VARIABLES.match(name)}


def offers_job() -> bool:
    """Tell whether those name a rank or a server, and are not merely settings or leftovers."""
    return any(re.match(r"PMI_(FD|ID|RANK)$|PMIX_SERVER_URI", name) for name in os.environ)


def parent_is_launcher() -> bool:
    """Tell whether a known launcher started this very process."""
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
