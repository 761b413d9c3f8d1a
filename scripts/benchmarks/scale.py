"""Start-up, memory, and growth with the tensor and with the ranks."""

import compileall
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import mc2emu
from benchmarks.harness import MC2EMU, MI, Figures, Row, execute, mpiexec, on_ranks, race, usage

SIZES = 16, 160  # Mi elements
ALGORITHMS = "fullmesh", "doublering", "oneshot"
# Each with its ranks, and how many times the CPU time of 8 ranks those may take.
COMMANDS = (
    ("plan matmul_all_reduce --algorithm fullmesh", 1024, 10),
    ("plan matmul_all_reduce --algorithm doublering", 1024, 10),
    ("plan matmul_all_reduce --algorithm hierarchical", 1024, 10),
    ("plan all_reduce --shape 8192,8192 --machine atlas-a2", 1024, 10),
    ("plan all_reduce --shape 8192,8192 --machine atlas-a3", 1024, 10),
    ("plan matmul_all_reduce --machine atlas-a3", 1024, 10),
    ("compare all_reduce", 64, 10),
    ("run all_reduce --shape 8,64 --transport threads", 256, 12),
)


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    # As pip does for all but an editable install, where each rank might compile the sources.
    compileall.compile_dir(Path(mc2emu.__file__).parent, quiet=1)
    for ranks, target, rounds in (8, 2, 7), (64, None, 1):
        ours = [*MC2EMU, "run", "all_reduce", "--ranks", str(ranks), "--shape", "8,64"]
        peer = [*mpiexec(ranks), sys.executable, "-c", "import numpy; from mpi4py import MPI"]
        ms = race({"ours": partial(execute, ours), "peer": partial(execute, peer)}, rounds=rounds)
        work = f"`mc2emu run` of a tiny tensor, {ranks} MPI ranks"
        yield Row(
            work,
            ms["ours"],
            "Starting NumPy and MPI on them",
            ms["peer"],
            target,
            in_manual=ranks == 8,
        )
    yield from many_ranks()

    figures = on_ranks(growth, 2)
    work = "fullmesh all-reduce, 160 Mi mxfp8, 2 ranks"
    yield Row(work, figures["160"], "16 Mi", figures["16"], 11)
    peaks = on_ranks(memory, 8)
    for size in SIZES:
        worst = max(ALGORITHMS, key=lambda algorithm: peaks[f"{algorithm} {size}"])
        work = f"A rank's memory besides input and output, {size} Mi mxfp8, 8 ranks, worst: {worst}"
        yield Row(work, peaks[f"{worst} {size}"], "The allowance", 128, 1, "MiB", size == SIZES[-1])


def many_ranks() -> Iterator[Row]:
    for words, ranks, target in COMMANDS:
        command = [*MC2EMU, *words.split(), "--ranks"]
        few = statistics.median(usage([*command, "8"]).seconds for _ in range(3))
        many, work = usage([*command, str(ranks)]), f"`mc2emu {words}`, {ranks:,} ranks"
        in_manual = "hierarchical" in words or "--shape" in words
        yield Row(f"{work}: CPU time", many.seconds, "8 ranks", few, target, "s", in_manual)
        yield Row(f"{work}: peak memory", many.mib, "The allowance", 1024, 1, "MiB")


def payload(size: int) -> mc2emu.QuantizedTensor:
    one = mc2emu.quantize(
        np.random.default_rng(0).standard_normal((256, 4096), np.float32), "mxfp8"
    )
    data, scales = (np.tile(part, (size, 1)) for part in (one.data, one.scales))
    return mc2emu.QuantizedTensor(data, scales, "mxfp8")


def growth(comm: mc2emu.Communicator) -> Figures:
    return race({str(size): partial(comm.all_reduce, payload(size)) for size in SIZES}, comm)


def memory(_: mc2emu.Communicator) -> Figures:
    def resident_mib(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    figures, idle = {}, resident_mib("VmRSS")
    for size in SIZES:
        q = payload(size)
        for algorithm in ALGORITHMS:
            with mc2emu.Communicator() as comm:
                Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
                result_bytes = comm.all_reduce(q, algorithm=algorithm).nbytes
                extra = resident_mib("VmHWM") - idle - (q.nbytes + result_bytes) / MI
                figures[f"{algorithm} {size}"] = float(comm.all_gather(np.array([extra])).max())
    return figures
