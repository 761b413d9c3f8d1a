"""Diagnosing a large dump, beside making its golden."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import MC2EMU, TIMEOUT, Row

WIDTH = 4096


def as_nz(y: Any) -> Any:
    return y.reshape(len(y), -1, 16).swapaxes(0, 1)


def last_bits(y: Any) -> Any:
    """The slowest to judge: every element is near enough for some order of arrival to give it."""
    return y ^ 1


# The dumps of 4 ranks have 256 MiB together.
CASES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "in NZ order": (f"all_gather_matmul --m 2048 --k 256 --n {WIDTH}", as_nz),
    "with every last bit flipped": (f"all_reduce --shape 8192,{WIDTH} --dtype bf16", last_bits),
}


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    for bug, (line, plant) in CASES.items():
        op, *sizes = line.split()
        with tempfile.TemporaryDirectory() as folder:
            flags = "--ranks", "4", "--machine", "atlas-a2", "--save-case", folder
            golden_ms = run(0, op, *sizes, *flags)
            for rank in range(4):
                y = np.fromfile(Path(folder, f"golden_rank{rank}.bin"), np.uint16)
                plant(y.reshape(-1, WIDTH)).tofile(Path(folder, f"dump{rank}.bin"))
            ms = run(1, op, "--case", folder, "--expect", f"{folder}/dump{{rank}}.bin")
        yield Row(f"`run {op} --expect` of 256 MiB {bug}", ms, "`--save-case`", golden_ms, 10)


def run(status: int, *words: str) -> float:
    """Return the ms that a command takes, which must end with that status."""
    start, command = time.perf_counter(), [*MC2EMU, "run", *words, "--transport", "threads"]
    if subprocess.run(command, stdout=subprocess.DEVNULL, timeout=TIMEOUT).returncode != status:
        raise RuntimeError(f"{' '.join(command)} did not end with status {status}")
    return 1000 * (time.perf_counter() - start)
