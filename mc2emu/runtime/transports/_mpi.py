"""Loading, starting and aborting MPI. Importing this starts nothing."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

from mc2emu.runtime._environment import (
    OPEN_MPI_LAUNCHER,
    claimed_place,
    is_subprocess_of_rank,
    offers_job,
    parent_is_launcher,
    pmi_variables,
)

if TYPE_CHECKING:
    from mpi4py import MPI

MpiComm: TypeAlias = "MPI.Intracomm"

# Starting many ranks can take seconds, however short the user's timeout.
_SHORTEST_START = 10.0
_MAPS = Path("/proc/self/maps")
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


class MpiSetupError(RuntimeError):
    """MPI is missing or finalized, or its launcher does not belong to its library."""


class Library(NamedTuple):
    """The MPI library that mpi4py loads."""

    vendor: str
    version: str
    path: Path


def library() -> Library:
    """Describe the MPI library, without starting it."""
    _load(start=False)
    from mpi4py import MPI

    class DlInfo(ctypes.Structure):
        _fields_ = (("path", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))

    found = DlInfo()
    ctypes.CDLL(None).dladdr(ctypes.CDLL(MPI.__file__).MPI_Get_version, ctypes.byref(found))
    vendor, version = MPI.get_vendor()
    return Library(vendor, ".".join(map(str, version)), Path(os.fsdecode(found.path)).resolve())


def running_job() -> MpiComm | None:
    """Return COMM_WORLD if MPI is running in this process, and has other ranks."""
    if "mpi4py.MPI" not in sys.modules:
        return None
    from mpi4py import MPI

    running = MPI.Is_initialized() and not MPI.Is_finalized()
    return MPI.COMM_WORLD if running and MPI.COMM_WORLD.Get_size() > 1 else None


def is_rank_of_users_job(ranks: int | None, timeout: float) -> bool:
    """Tell whether this process is a rank of a job that the user launched.

    This starts MPI if the environment suggests so. `ranks` is the number that the user asked for.
    A script that only inherits a launcher's variables can pass it to get a job of its own.
    """
    claim = claimed_place()
    if not claim and not offers_job():
        return False
    expected = claim is not None and (ranks is None or (claim.size > 1 and parent_is_launcher()))
    # MPI can be started only once in a job's slot, so leave it alone if the script wants a job of
    # another size.
    may_join = offers_job() and (claim is None or claim.size == ranks)
    if not (expected or may_join) or is_subprocess_of_rank():
        return False
    try:
        return wait_for_every_rank_to_start_mpi(timeout).Get_size() > 1 or expected
    except MpiSetupError:
        if expected:
            raise
        return False


def abort(world: MpiComm, message: str, status: int = 1) -> NoReturn:
    """Print a message and end the whole job."""
    try:
        sys.stderr.write(message)
        sys.stderr.flush()
        sys.stdout.flush()
        unlink_shared_memory()
    finally:
        time.sleep(0.1)  # a launcher drops the output that it has not yet forwarded
        abort_all: Callable[[int], None] = world.Abort
        abort_all(status)
        os._exit(status)  # MPICH's call can return before the launcher has killed this process


def unlink_shared_memory() -> None:
    """Remove the name of MPICH's segment, once all ranks have mapped it.

    MPICH does so only when it finalizes, and what a few failed jobs leave would fill a container's
    /dev/shm.
    """
    with suppress(OSError):
        for name in re.findall(rb"/dev/shm/mpich_shm_\w+$", _MAPS.read_bytes(), re.MULTILINE):
            Path(name.decode()).unlink()


def allows_cross_memory_attach() -> bool:
    """Tell whether Linux lets MPI copy a message straight from one process into another."""
    with suppress(OSError):
        if _PTRACE_SCOPE.read_text().strip() != "0":
            return False
    # An empty read of this process itself, which only a sandbox refuses.
    nothing = [ctypes.c_ulong(0)] * 5
    return bool(ctypes.CDLL(None).process_vm_readv(os.getpid(), *nothing) == 0)


def _load(start: bool) -> None:
    import mpi4py

    if not start and "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=mpi4py.rc.finalize is not False)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MpiSetupError(
            "no MPI library was found; install one (pip install mpich), or use threads "
            "(mc2emu.spawn, or --transport threads)"
        ) from error
    if start and not MPI.Is_initialized():
        MPI.Init_thread(getattr(MPI, f"THREAD_{mpi4py.rc.thread_level.upper()}"))


def wait_for_every_rank_to_start_mpi(timeout: float) -> MpiComm:
    """Start MPI, or after the timeout exit with a traceback that shows this function's name."""
    claim = claimed_place()
    # MPICH would abort within MPI_Init, with a message about PMI versions.
    if claim and claim.launcher == OPEN_MPI_LAUNCHER and library().vendor == "MPICH":
        raise _wrong_launcher(f"{claim.launcher} started this process")
    may_wait = (claim or pmi_variables()) and running_job() is None
    with exiting_after(timeout) if may_wait else nullcontext():
        _load(start=True)
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise MpiSetupError("MPI has been finalized; make the Communicator before MPI.Finalize()")
    if claim and claim.size > 1 and MPI.COMM_WORLD.Get_size() == 1:
        raise _wrong_launcher(
            f"{claim.launcher} started {claim.size} processes, but each is rank 0 of 1"
        )
    return MPI.COMM_WORLD


@contextmanager
def exiting_after(timeout: float) -> Iterator[None]:
    """Exit if a blocking MPI call times out. faulthandler's timer works without the GIL."""
    faulthandler.dump_traceback_later(min(max(timeout, _SHORTEST_START), 1e6), exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wrong_launcher(symptom: str) -> MpiSetupError:
    return MpiSetupError(
        f"{symptom}: that launcher does not belong to the {library().vendor} library that mpi4py "
        "loaded; use the mpiexec that `mc2emu info` shows, or give srun that library's --mpi"
    )
