"""Measure mc2emu's host speed beside a peer in the same run, and print a Markdown table.

    .venv/bin/python scripts/benchmark.py

Each figure is the median of runs that alternate with the peer's, after both have warmed up.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import ml_dtypes
import numpy as np

import mc2emu

MI = 1 << 20
ROUNDS = 9
TIMEOUT = 600


def race(
    ours: Callable[[], object],
    peer: Callable[[], object],
    slowest: Callable[[float], float] = float,
) -> list[float]:
    """Return the median seconds of each. `slowest` combines the ranks' times and lines them up."""
    times: list[list[float]] = [[], []]
    for _ in range(1 + ROUNDS):
        for work, seconds in zip((ours, peer), times, strict=True):
            start = time.perf_counter()
            work()
            seconds.append(slowest(time.perf_counter() - start))
    return [statistics.median(seconds[1:]) for seconds in times]


def dequant_sum() -> list[float]:
    rng = np.random.default_rng(0)
    terms = [mc2emu.quantize(rng.standard_normal(4 * MI, np.float32), "mxfp8") for _ in range(8)]

    def ours() -> np.ndarray:
        return mc2emu.dequant_sum(terms, "bfloat16")

    def peer() -> np.ndarray:
        total = np.zeros((4 * MI // 32, 32), np.float32)
        for q in terms:
            total += (
                q.data.reshape(-1, 32).astype(np.float32) * q.scales.astype(np.float32)[:, None]
            )
        return total.astype(ml_dtypes.bfloat16)

    if ours().tobytes() != peer().tobytes():
        sys.exit("dequant_sum and the NumPy expression differ")
    return race(ours, peer)


def all_reduce() -> None:
    """Take one rank's part, under mpiexec."""
    from mpi4py import MPI

    with mc2emu.Communicator() as comm:
        x = np.random.default_rng(comm.rank).standard_normal((4096, 4096), np.float32)
        q, total = mc2emu.quantize(x, "mxfp8"), np.empty_like(x)
        seconds = race(
            lambda: comm.all_reduce(q, algorithm="fullmesh"),
            lambda: MPI.COMM_WORLD.Allreduce(x, total),
            lambda own: float(comm.all_gather(np.array([own])).max()),
        )
        if comm.rank == 0:
            print(json.dumps(seconds))


def output_of(*command: str, **environment: str) -> str:
    variables = environment | dict(os.environ)
    return subprocess.check_output(command, text=True, env=variables, timeout=TIMEOUT + 10)


def on_ranks(mpiexec: str, ranks: int, work: str) -> list[float]:
    command = mpiexec, "-n", str(ranks), sys.executable, __file__, "--as-rank", work
    printed = output_of(
        *command,
        MPIEXEC_TIMEOUT=str(TIMEOUT),
        # Open MPI otherwise refuses root, and more ranks than cores.
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
        OMPI_MCA_rmaps_base_oversubscribe="1",
        PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe",
    )
    return [float(seconds) for seconds in json.loads(printed)]


def print_row(work: str, peer: str, seconds: list[float]) -> None:
    ours, theirs = (1000 * s for s in seconds)
    print(
        f"| {work} | {ours:.1f} ms | {peer} | {theirs:.1f} ms | {theirs / ours:.1f} |", flush=True
    )


def main() -> None:
    rank_work = {"all_reduce": all_reduce}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--as-rank", choices=rank_work, help=argparse.SUPPRESS)
    if work := parser.parse_args().as_rank:
        return rank_work[work]()

    facts = json.loads(output_of(sys.executable, "-m", "mc2emu", "info", "--json"))
    mpi = facts["mpi"]
    if "problem" in mpi:
        sys.exit(mpi["problem"])
    print(f"Host time on {os.cpu_count()} cores, {facts['kernel_path']} kernels, {mpi['name']}.\n")
    print("| Work | mc2emu | Peer | Peer's time | Times faster |\n|---|--:|---|--:|--:|")
    print_row("Dequant-sum, 8 x 4 Mi mxfp8 to bfloat16", "NumPy + ml_dtypes", dequant_sum())
    for ranks in 2, 8:
        print_row(
            f"fullmesh all-reduce, 16 Mi mxfp8, {ranks} ranks",
            "`MPI_Allreduce`, float32",
            on_ranks(mpi["mpiexec"], ranks, "all_reduce"),
        )
    return None


if __name__ == "__main__":
    main()
