"""Runs a command on its ranks: threads, the user's own MPI job, or one that we start."""

from __future__ import annotations

import signal
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from mc2emu._limits import rank_count, read_small
from mc2emu._memory import require_memory
from mc2emu._plugins import Reader
from mc2emu.cli._process import handle_signals
from mc2emu.cli.launch._own_job import run_as_job
from mc2emu.runtime._communicator import Communicator, links_of
from mc2emu.runtime._control import share_object
from mc2emu.runtime._links import check_settings
from mc2emu.runtime._spawn import spawn
from mc2emu.runtime.transports._mpi import is_rank_of_users_job, unlink_shared_memory
from mc2emu.study._input_errors import InputError, as_input_error, on_all_ranks

# A command's flags by name; one that was not given is None.
Flags: TypeAlias = Mapping[str, Any]
# `launched` is set on the ranks that the command has started.
PLACEMENT = {"launched", "ranks", "transport", "timeout", "link_gb_per_s"}

# What Python, NumPy and MPI take in each process, besides the pages that they share.
_PROCESS_BYTES = 32 << 20


class RankWork(Protocol):
    """Work for all ranks."""

    def ranks(self) -> int:
        """Return the number of ranks to use if the user names none."""

    def check(self, ranks: int) -> None:
        """Raise if the flags or files are bad, without starting any rank."""

    def run(self, comm: Communicator) -> list[Any]:
        """Run on this rank. Return the outcomes on rank 0, and [] on the others."""


def run_on_ranks(
    prepare: Callable[[Reader], RankWork],
    conclude: Callable[[list[Any]], int],
    flags: Flags,
    module: str,
) -> int:
    """Run work on the ranks that the PLACEMENT flags select, and return the exit status.

    `conclude` runs in one process only. If this starts MPI ranks, each calls `module`.main(flags).
    """
    ranks, transport, timeout = flags["ranks"], flags["transport"], flags["timeout"]
    link_gb_per_s = flags.get("link_gb_per_s")
    with as_input_error():
        check_settings(timeout, link_gb_per_s)
    # A signal simply kills a rank, even within MPI_Init. Its launcher then reports that once.
    restore_signals = handle_signals(signal.SIG_DFL)
    if transport == "mpi" and (flags.get("launched") or is_rank_of_users_job(ranks, timeout)):
        with as_input_error():
            comm = Communicator(None, timeout, link_gb_per_s)
        with comm:
            unlink_shared_memory()
            if ranks not in (None, comm.size):
                raise InputError(f"--ranks is {ranks}, but the launcher started {comm.size}")
            work = on_all_ranks(comm, partial(prepare, partial(_read_on_rank_0, comm)))
            outcomes = work.run(comm)
        return conclude(outcomes) if outcomes else 0
    restore_signals()

    with as_input_error():
        work = prepare(read_small)
        ranks = rank_count(ranks or work.ranks(), "the number of ranks")
        if transport == "mpi":
            require_memory(ranks * _PROCESS_BYTES, f"{ranks} MPI processes", in_this_process=False)
        work.check(ranks)
    if transport == "threads":
        return conclude(spawn(work.run, ranks, timeout, link_gb_per_s)[0])
    return run_as_job(ranks, module, flags)


def _read_on_rank_0(comm: Communicator, path: Path) -> bytes:
    raw = on_all_ranks(comm, lambda: b"" if comm.rank else read_small(path))
    return b"".join(share_object(links_of(comm), raw))
