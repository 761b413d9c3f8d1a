"""Starts a command on MPI ranks of this host."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from mc2emu.runtime._mpi import MpiSetupError, library

# Open MPI refuses root and more ranks than cores, and pins ranks to cores. Versions 4 and 5 spell
# the settings differently.
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def find_mpiexec() -> Path:
    """Find the launcher installed with the MPI library that mpi4py loads, else one on the PATH."""
    found = library()
    # Where several MPIs share a prefix, as on Debian, each launcher has a suffix.
    names = f"mpiexec.{found.vendor.lower().replace(' ', '')}", "mpiexec"
    beside = [str(prefix / "bin") for prefix in found.path.parents[1:4]]
    for path in *beside, None:
        for name in names:
            if mpiexec := shutil.which(name, path=path):
                return Path(mpiexec)
    raise MpiSetupError(
        f"found no mpiexec for {found.vendor} at {found.path}; put it on the PATH, "
        "or use --transport threads"
    )


def launch_environment() -> dict[str, str]:
    """Return this process's environment, with what a launcher needs to run anywhere."""
    return _OPEN_MPI_SETTINGS | dict(os.environ)


def launch(ranks: int, command: Sequence[str]) -> int:
    """Run a command on `ranks` ranks, and return the launcher's exit status."""
    arguments = [str(find_mpiexec()), "-n", str(ranks), *command]
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=launch_environment()) as job:
        # Only the launcher knows the ranks, so a signal to end must reach it.
        previous = signal.signal(signal.SIGTERM, lambda *_: job.terminate())
        try:
            return job.wait()
        finally:
            signal.signal(signal.SIGTERM, previous)
            job.terminate()
            job.wait()
