"""Runs a command as an MPI job of our own."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote

from mc2emu.cli import _rank
from mc2emu.cli._output import complain, emit
from mc2emu.runtime._launch import launching

# About what an MPI library keeps in /dev/shm for each rank.
_SHARED_MIB = 6


def run_as_job(ranks: int, module: str, flags: Mapping[str, object]) -> int:
    """Run a module's main(flags) on MPI ranks, pass on the output, and return the status."""
    word = ""
    # As one word, in which no launcher can find a separator or a flag of its own.
    arguments = module, quote(json.dumps(dict(flags)))
    # -P: a file in the user's folder must not stand in for a module, as it does not for us.
    with launching(ranks, [sys.executable, "-P", "-m", _rank.__name__, *arguments]) as job:
        for line in job.stdout or ():
            text, _, marked = line.partition(_rank.MARK)
            emit(text)
            word = marked.strip() or word
            if word.startswith("rank"):
                break
        else:
            if job.wait() or not word:
                word = f"mpiexec ended with status {job.returncode}"
    if word.isdecimal():
        return int(word)
    complain(f"a rank died: {word}{_likely_cause(word, ranks)}")
    return 1


def _likely_cause(death: str, ranks: int) -> str:
    if death.endswith("SIGKILL"):
        return ", as happens when memory runs out"
    with suppress(OSError):
        if (free := shutil.disk_usage("/dev/shm").free >> 20) < ranks * _SHARED_MIB:
            return (
                f"; /dev/shm has {free} MiB free, and MPI takes about {ranks * _SHARED_MIB} for "
                f"{ranks} ranks: enlarge it (docker run --shm-size), or use --transport threads"
            )
    return ""
