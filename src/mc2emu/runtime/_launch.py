"""Starts a command on MPI ranks of this host."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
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
_PR_SET_PDEATHSIG = 1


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


@contextmanager
def launching(ranks: int, command: Sequence[str]) -> Iterator[subprocess.Popen[str]]:
    """Start a command on ranks, with a pipe from their output. They do not outlive the block."""
    with subprocess.Popen(
        [str(find_mpiexec()), "-n", str(ranks), *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        errors="backslashreplace",
        env=launch_environment(),
        # Only the launcher can end the ranks, and a second signal makes Open MPI's abandon them.
        # So it is out of a terminal's reach, and gets its one signal from us or at our death.
        start_new_session=True,
        preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM)),
    ) as job:
        try:
            yield job
        finally:
            job.terminate()
            with suppress(subprocess.TimeoutExpired):
                job.communicate(timeout=10)
            job.kill()
