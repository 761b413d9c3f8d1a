"""Measure mc2emu's host speed beside a peer in the same run, and print a Markdown table.

    .venv/bin/python scripts/benchmark.py [kernel] [all_reduce] [overlap] [matmul] [predictor]

Each figure is the median of runs that alternate with the peer's, after both have warmed up.
"""

import argparse
import dataclasses
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from threadpoolctl import threadpool_limits

import mc2emu
from mc2emu.algorithms import BUILTIN, Algorithm

MI = 1 << 20
TIMEOUT = 600

Work = Callable[[], object]
# What was done, the peer, and the seconds of each.
Row = tuple[str, str, list[float]]


def race(*works: Work, comm: mc2emu.Communicator | None = None, rounds: int = 9) -> list[float]:
    """Return the median seconds of each work; on ranks, of the slowest, with a common start."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(1 + rounds):
        for work, seconds in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own = np.array([time.perf_counter() - start])
            seconds.append(float((comm.all_gather(own) if comm else own).max()))
    return [statistics.median(seconds[1:]) for seconds in times]


def kernel(comm: mc2emu.Communicator) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    terms = [mc2emu.quantize(rng.standard_normal(4 * MI, np.float32), "mxfp8") for _ in range(8)]
    ours = partial(mc2emu.dequant_sum, terms, "bfloat16")

    def peer() -> np.ndarray:
        total = np.zeros((4 * MI // 32, 32), np.float32)
        for q in terms:
            total += q.data.reshape(-1, 32).astype(np.float32) * q.scales.astype("f4")[:, None]
        return total.astype(ml_dtypes.bfloat16)

    if ours().tobytes() != peer().tobytes():
        raise RuntimeError("dequant_sum and the NumPy expression differ")
    yield "Dequant-sum, 8 x 4 Mi mxfp8 to bfloat16", "NumPy + ml_dtypes", race(ours, peer)


def all_reduce(comm: mc2emu.Communicator) -> Iterator[Row]:
    from mpi4py import MPI

    x = np.random.default_rng(comm.rank).standard_normal((4096, 4096), np.float32)
    ours = partial(comm.all_reduce, mc2emu.quantize(x, "mxfp8"), algorithm="fullmesh")
    peer = partial(MPI.COMM_WORLD.Allreduce, x, np.empty_like(x))
    work = f"fullmesh all-reduce, 16 Mi mxfp8, {comm.size} ranks"
    yield work, "`MPI_Allreduce`, float32", race(ours, peer, comm=comm)


def overlap(comm: mc2emu.Communicator) -> Iterator[Row]:
    """Pace the link so that the bytes take as long as the operator's matmul alone does."""
    rng = np.random.default_rng(comm.rank)
    m, k, n = 8192, 2048, 2048
    for op in "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul":
        own_rows = m // comm.size if op == "all_gather_matmul" else m
        rows = m if op == "matmul_all_reduce" else m // comm.size
        a, b = (rng.standard_normal(shape).astype("bfloat16") for shape in [(own_rows, k), (k, n)])
        before = comm.stats.bytes_sent
        getattr(comm, op)(a, b)
        sent = comm.stats.bytes_sent - before
        product = np.resize(a, (m, k)).astype("f4"), b.astype("f4")
        [matmul] = race(partial(np.matmul, *product), comm=comm, rounds=5)
        with mc2emu.Communicator(link_gb_per_s=sent / matmul / 1e9) as paced:
            cuts = (partial(getattr(paced, op), a, b, tile_m=rows // turns) for turns in (8, 1))
            yield f"`{op}`, paced, 8 turns", "1 turn", race(*cuts, comm=comm, rounds=5)


def matmul(comm: mc2emu.Communicator) -> Iterator[Row]:
    values = np.random.default_rng(comm.rank).integers(-127, 128, (2, 4096, 4096))
    peer = partial(np.matmul, *values.astype(np.float32))
    for dtype in "bfloat16", "int8":
        ours = partial(comm.matmul_all_reduce, *values.astype(dtype))
        work = f"`matmul_all_reduce`, 4096 cubed, {dtype}"
        yield work, "NumPy's float32 matmul", race(ours, peer, comm=comm, rounds=5)


def predictor(comm: mc2emu.Communicator) -> Iterator[Row]:
    """Every call is a first one: a renamed algorithm is in no cache."""
    names = map(str, itertools.count())

    def fresh(name: str) -> Algorithm:
        return dataclasses.replace(BUILTIN[name], name=next(names))

    def plan(tile_m: int | None) -> object:
        layer: dict[str, Any] = {"m": 8192, "k": 3584, "n": 8192, "ranks": 8, "dtype": "bfloat16"}
        given: dict[str, Any] = {"algorithm": fresh("fullmesh"), "tile_m": tile_m}
        return mc2emu.predict_fused(mc2emu.plan("matmul_all_reduce", **layer, **given))

    def predict(name: str) -> object:
        return mc2emu.predict_collective(
            "all_reduce", shape=(8192, 8192), format="mxfp8", ranks=256, algorithm=fresh(name)
        )

    def check(name: str) -> object:
        return fresh(name).check("all_reduce", 256)

    work = "Planning a 70B layer's `matmul_all_reduce`, 8 ranks"
    yield work, "Predicting one cut", race(partial(plan, None), partial(plan, 1024))
    for name in "fullmesh", "doublering":
        times = race(partial(predict, name), partial(check, name), rounds=1)
        yield f"Predicting a {name} all-reduce, 256 ranks", "Checking its schedules", times


# Each benchmark, with the numbers of ranks that it runs on.
BENCHMARKS = {
    "kernel": (kernel, [1]),
    "all_reduce": (all_reduce, [2, 8]),
    "overlap": (overlap, [2]),
    "matmul": (matmul, [2]),
    "predictor": (predictor, [1]),
}


def take_part(name: str) -> None:
    """Be one rank of a benchmark, with one BLAS thread."""
    with mc2emu.Communicator() as comm, threadpool_limits(1):
        for work, peer, (ours, theirs) in BENCHMARKS[name][0](comm):
            ratio = ours / theirs
            verdict = f"{1 / ratio:.1f} times faster" if ratio < 0.5 else f"{ratio:.2f} of its time"
            cells = work, f"{1000 * ours:.1f}", peer, f"{1000 * theirs:.1f}", verdict
            if comm.rank == 0:
                print("|", " | ".join(cells), "|", flush=True)


def launch(mpiexec: str, ranks: int, name: str) -> None:
    settings = {
        "MPIEXEC_TIMEOUT": str(TIMEOUT),
        # Open MPI otherwise refuses root, and more ranks than cores.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    command = mpiexec, "-n", str(ranks), sys.executable, __file__, "--as-rank", name
    subprocess.run(command, check=True, env=settings | dict(os.environ), timeout=TIMEOUT + 10)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure host speed beside a peer.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--as-rank", choices=BENCHMARKS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}")
    if arguments.as_rank:
        take_part(arguments.as_rank)
        return

    facts = json.loads(subprocess.check_output([sys.executable, "-m", "mc2emu", "info", "--json"]))
    mpi = facts["mpi"]
    if "problem" in mpi:
        sys.exit(mpi["problem"])
    print(f"Host time on {os.cpu_count()} cores, {facts['kernel_path']} kernels, {mpi['name']}.\n")
    print("| Work | ms | Peer | ms | Against the peer |\n|---|--:|---|--:|---|", flush=True)
    for name in arguments.names or BENCHMARKS:
        for ranks in BENCHMARKS[name][1]:
            launch(mpi["mpiexec"], ranks, name)


if __name__ == "__main__":
    main()
