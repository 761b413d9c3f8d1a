"""Runs a command as an MPI job of our own."""

from __future__ import annotations

import json
import shutil
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote, unquote

from mc2emu.cli._output import emit, print_error
from mc2emu.cli.launch import _rank

# About what an MPI library keeps in /dev/shm for each rank.
_SHARED_MIB = 6


def run_as_job(ranks: int, module: str, flags: Mapping[str, object]) -> int:
    """Run a module's main(flags) on MPI ranks, pass on the output, and return the status."""
    from mc2emu.cli.launch._mpiexec import launching  # which ranks need not load

    status = None
    # Quoted into one word, so that no launcher finds its own separators or flags in it.
    arguments = module, quote(json.dumps(dict(flags)))
    # -P: a file in the working folder must not shadow a module on the ranks.
    with launching(ranks, [sys.executable, "-P", "-m", _rank.__name__, *arguments]) as job:
        for line in job.stdout or ():
            unmarked, _, marked = line.partition(_rank.MARK)
            sys.stderr.write(unmarked)
            kind, _, quoted = marked.strip().partition(" ")
            text = unquote(quoted, errors="surrogatepass")
            if kind == "out":
                emit(text)
            elif kind == "status":
                status = int(text)
            elif kind == "abort":
                number, _, message = text.partition(" ")
                print_error(message)
                return int(number)
        if not job.wait() and status is not None:
            return status
    cause = _likely_cause(job.returncode, ranks)
    print_error(f"a rank died: mpiexec ended with status {job.returncode}{cause}")
    return 1


def _likely_cause(status: int, ranks: int) -> str:
    # MPICH's launcher returns a signal's number, and Open MPI's adds 128.
    if status in (signal.SIGKILL, 128 + signal.SIGKILL):
        return " (SIGKILL), as happens when memory runs out"
    with suppress(OSError):
        if (free := shutil.disk_usage("/dev/shm").free >> 20) < ranks * _SHARED_MIB:
            return (
                f"; /dev/shm has {free} MiB free, and MPI takes about {ranks * _SHARED_MIB} for "
                f"{ranks} ranks: enlarge it (docker run --shm-size), or use --transport threads"
            )
    return ""
