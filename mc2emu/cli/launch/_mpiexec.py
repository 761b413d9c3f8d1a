"""Starts a command on MPI ranks of this host."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from mc2emu.cli._columns import terminal_width
from mc2emu.runtime.transports._mpi import MpiSetupError, library

# Open MPI refuses root and more ranks than cores, and pins ranks to cores. Versions 4 and 5 name
# the settings differently.
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# Variables of an enclosing job. They would send our launcher to other hosts, or our ranks to
# another launcher.
_OUTER_JOB = re.compile(
    r"(SLURM|PBS|LSB|LSF|LOADL|COBALT|SGE|PE|FLUX|ALPS|PALS|HYDRA|HYDI|I_MPI_HYDRA)_|MPI_LOCAL"
    r"|PMIX?_(?!MCA_)|I_MPI_PMI|PRTE_LAUNCHED"
    r"|OMPI_(COMM_WORLD|UNIVERSE|FILE_LOCATION|MCA_(ess|pmix$|orte_(?!tmpdir)))"
)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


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
    """Return this process's environment, changed so that a launcher runs its ranks here."""
    own = {name: value for name, value in os.environ.items() if not _OUTER_JOB.match(name)}
    return _OPEN_MPI_SETTINGS | own


@contextmanager
def launching(ranks: int, command: Sequence[str]) -> Iterator[subprocess.Popen[str]]:
    """Start a command on ranks, with a pipe from all their output. All end with the block."""
    prctl, own = ctypes.CDLL(None).prctl, psutil.Process()
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that ranks whose launcher has died can still be found
    # MPICH's launcher only forwards SIGTERM, which stays pending in a stopped rank. If the launcher
    # is killed instead, its proxy kills all ranks.
    at_our_death = signal.SIGTERM if library().vendor == "Open MPI" else signal.SIGKILL
    unrelated = set(own.children(recursive=True))

    def signal_all(number: int) -> None:
        for process in set(own.children(recursive=True)) - unrelated:
            with suppress(psutil.Error):
                process.send_signal(number)

    with subprocess.Popen(
        [str(find_mpiexec()), "-n", str(ranks), *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="backslashreplace",
        env=launch_environment() | {"COLUMNS": str(terminal_width())},  # the ranks see only a pipe
        # The launcher removes its files as it ends the ranks, but not after a second signal.
        # So it runs in its own session, away from Ctrl-C, and gets exactly one signal: from us,
        # or from the kernel when we die.
        start_new_session=True,
        preexec_fn=partial(prctl, _PR_SET_PDEATHSIG, int(at_our_death)),
    ) as job:
        try:
            yield job
        finally:
            job.terminate()
            signal_all(signal.SIGCONT)  # SIGTERM stays pending in a stopped process
            with suppress(subprocess.TimeoutExpired):
                job.communicate(timeout=5)
            signal_all(signal.SIGKILL)
