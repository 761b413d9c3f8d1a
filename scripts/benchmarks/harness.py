"""Races, rows, and jobs on MPI ranks."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import mc2emu

MI = 1 << 20
TIMEOUT = 900
MC2EMU = sys.executable, "-m", "mc2emu"

Figures = dict[str, float]
Work = Callable[[], object]


class Row(NamedTuple):
    """Our figure beside a peer's. The target is for ours over theirs."""

    work: str
    ours: float
    peer: str
    theirs: float
    at_most: float | None = None
    unit: str = "ms"
    in_manual: bool = False

    @property
    def missed(self) -> bool:
        """Whether it has a target and does not meet it."""
        return self.at_most is not None and self.ours / self.theirs > self.at_most

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        faster = self.unit == "ms" and (ratio if self.at_most is None else self.at_most) < 0.68

        def as_text(x: float) -> str:
            return f"{1 / x:.1f} x faster" if faster else f"{x:.2f}"

        target = "" if self.at_most is None else as_text(self.at_most)
        if self.missed:
            target += " **missed**"
        ours, theirs = (f"{_figure(x)} {self.unit}" for x in (self.ours, self.theirs))
        return f"| {' | '.join([self.work, ours, self.peer, theirs, as_text(ratio), target])} |"


def _figure(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def race(
    works: Mapping[str, Work],
    comm: mc2emu.Communicator | None = None,
    rounds: int = 9,
) -> Figures:
    """Return each work's median ms over alternating rounds; on ranks, those of the slowest."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + rounds):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            own = np.array([1000 * (time.perf_counter() - start)])
            times[name].append(float((comm.all_gather(own) if comm else own).max()))
    return {name: statistics.median(ms[1:]) for name, ms in times.items()}


def optional(name: str) -> ModuleType | None:
    """Import a peer, if it is installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


@cache
def facts(library: str | None = None) -> Any:
    """Return what `mc2emu info` says, with the default MPI library or another."""
    return json.loads(execute([*MC2EMU, "info", "--json"], library))


def mpiexec(ranks: int, library: str | None = None) -> list[str]:
    """Return the words that put a command on ranks."""
    if problem := facts(library)["mpi"].get("problem"):
        sys.exit(problem)
    return [facts(library)["mpi"]["mpiexec"], "-n", str(ranks)]


def on_ranks(
    job: Callable[[mc2emu.Communicator], Figures], ranks: int, library: str | None = None
) -> Figures:
    """Run a function of a benchmark module on MPI ranks, and return rank 0's figures."""
    script = Path(__file__).parent.with_name("benchmark.py")
    command = sys.executable, str(script), "--as-rank", f"{job.__module__}:{job.__name__}"
    figures: Figures = json.loads(execute([*mpiexec(ranks, library), *command], library))
    return figures


class Usage(NamedTuple):
    """What a process took."""

    seconds: float  # of CPU time
    mib: float  # resident at most


def usage(command: Sequence[str]) -> Usage:
    """Run a command of one process to its end.

    Linux counts a parent's memory in its child's peak, so a small process starts the command.
    """
    script = (
        "import resource, subprocess, sys;"
        f"subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True, timeout={TIMEOUT});"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    return Usage(*map(float, execute([sys.executable, "-c", script, *command]).split()))


def execute(command: Sequence[str], library: str | None = None) -> bytes:
    """Run a command to its end, and return its output."""
    settings = {
        "MPIEXEC_TIMEOUT": str(TIMEOUT),
        # Open MPI otherwise refuses root, and more ranks than cores.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    environment = settings | dict(os.environ) | ({"MPI4PY_LIBMPI": library} if library else {})
    return subprocess.check_output(command, env=environment, timeout=TIMEOUT + 10)
