"""Reads the command of a benchmark run: how many ranks it started, and on how many servers."""

from __future__ import annotations

import re
from dataclasses import dataclass

from mc2emu.formats._layout import ceil_div

LAUNCHER = re.compile(r"(?<![\w-])(mpirun|mpiexec|srun|orterun|prterun|jsrun|aprun)(?![\w-])")


@dataclass
class Launch:
    """What a run's command and banner say. None is unknown, as for `-n $NP`."""

    processes: int | None = None
    nodes: int | None = None
    per_process: int | None = 1  # nccl-tests' threads times its GPUs for each
    per_server: int | None = None  # hccl_test's NPUs
    is_alone: bool = False  # whether the program was started with no launcher

    @staticmethod
    def read(before: str, flags: str, is_hccl: bool) -> Launch:
        """Read the words before the program's name, and those after it."""
        launcher = LAUNCHER.search(before)
        before = before[launcher.start() :] if launcher else before  # `nice` has a -n too
        each = _number(before, "--ntasks-per-node|--?npernode|-ppn|--map-by[ =]ppr", suffix=":node")
        nodes = _number(before, "-N|--nodes") if launcher and launcher[1] == "srun" else None
        processes = _number(before, "--?np?|--ntasks") or (nodes and each and nodes * each)
        # Only the first of several programs is read here, and jsrun's -n counts resource sets.
        if " : " in flags or (launcher and launcher[1] == "jsrun"):
            processes = None
        # A variable may stand for the launcher, but "$ " is a prompt.
        is_alone = bool(flags.strip()) and not (launcher or re.search(r"\$[\w{(]|\s-", before))
        if is_hccl:
            return Launch(processes, nodes, 1, _number(flags, "-p|--npus"), is_alone)
        gpus, threads = _number(flags, "-g|--ngpus", 1), _number(flags, "-t|--nthreads", 1)
        return Launch(processes, nodes, gpus and threads and gpus * threads, None, is_alone)

    def ranks(self) -> int | None:
        """Count the ranks, if the command leaves no doubt."""
        return self.processes and self.per_process and self.processes * self.per_process

    def cells(self, users_ranks: int | None) -> dict[str, str]:
        """Return the ranks and servers that are known, from the command or from the user."""
        alone = (self.per_server or self.per_process) if self.is_alone else None
        # Only -p or -g above 1 shows that a command with no launcher is complete.
        ranks = self.ranks() or users_ranks or (alone if alone != 1 else None)
        servers = ceil_div(ranks, self.per_server) if ranks and self.per_server else self.nodes
        return {name: str(x) for name, x in (("ranks", ranks), ("servers", servers)) if x}


def _number(text: str, flags: str, default: int | None = None, suffix: str = "") -> int | None:
    """Return a flag's value: `default` if the flag is absent, and None if that is no number."""
    found = re.search(rf"(?<!\S)(?:{flags})(?:[\s=:]+|(?=\d))(\S+)", text)
    value = found[1].removesuffix(suffix) if found else ""
    return (int(value) if re.fullmatch(r"[1-9]\d{0,8}", value) else None) if found else default
