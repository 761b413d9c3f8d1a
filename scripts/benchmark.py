"""Measure mc2emu's host speed beside its peers in the same run, and print a Markdown table.

    .venv/bin/python scripts/benchmark.py [PART ...] [--other-mpi LIBRARY] [--write]

torch, torchao and transformers take part if they are installed.
"""

import argparse
import importlib
import json
import os
import re
from pathlib import Path

from threadpoolctl import threadpool_limits

import mc2emu
from benchmarks import (
    attention,
    collectives,
    cube,
    device,
    fused,
    goldens,
    kernels,
    moe,
    predictor,
    scale,
)
from benchmarks.harness import facts

PARTS = {
    m.__name__.split(".")[1]: m
    for m in (kernels, cube, collectives, scale, fused, moe, predictor, attention, goldens, device)
}
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def take_part(job: str) -> None:
    """Be one rank of a job, with one BLAS thread."""
    module, name = job.split(":")
    with mc2emu.Communicator() as comm, threadpool_limits(1):
        figures = getattr(importlib.import_module(module), name)(comm)
        if comm.rank == 0:
            print(json.dumps(figures))


def heading() -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["a CPU"]
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {cpu[0]}, with the "
        f"{facts()['kernel_path']} kernels and {facts()['mpi'].get('name', 'no MPI')}:\n\n"
        "| Work | Ours | Peer | Peer's | Ratio | Target |\n|---|--:|---|--:|--:|--:|"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure host speed beside peers.")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--other-mpi", action="append", default=[], help="a libmpi to race as well")
    parser.add_argument("--write", action="store_true", help=f"put the main rows into {PAGE.name}")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    if arguments.write and arguments.parts:
        parser.error("--write takes all parts")
    if arguments.as_rank:
        take_part(arguments.as_rank)
        return

    lines = [heading()]
    print(lines[0], flush=True)
    for name in arguments.parts or PARTS:
        for row in PARTS[name].rows(arguments.other_mpi):
            print(row, flush=True)
            if row.in_manual or row.missed:
                lines.append(str(row))
    if arguments.write:
        before, _, after = PAGE.read_text().split("<!-- benchmark -->")
        table = "\n".join(["<!-- benchmark -->", *lines, "\n<!-- benchmark -->"])
        PAGE.write_text(before + table + after)


if __name__ == "__main__":
    main()
