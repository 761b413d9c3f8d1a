"""All-reduce, against MPI's own and Gloo's."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import mc2emu
from benchmarks.harness import MI, Figures, Row, Work, facts, on_ranks, optional, race

TARGETS: dict[str, float] = {"fullmesh": 3, "switchwing": 3, "doublering": 2}
BUFFER_TARGETS = {"with `out=`": 3.5, "in `comm.empty` buffers": 7}
CALLS = 1000


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    for ranks in 2, 8:
        ms = on_ranks(large, ranks)
        peers = {f"{facts()['mpi']['name']}, float32": ms["MPI"]}
        for library in other_mpis:
            peers[f"{facts(library)['mpi']['name']}, float32"] = on_ranks(
                mpi_alone, ranks, library
            )["MPI"]
        if "Gloo float32" in ms:
            peers["Gloo, float32"] = ms["Gloo float32"]
        peer, theirs = min(peers.items(), key=lambda item: item[1])
        peer = f"Fastest of {len(peers)}: {peer}"
        for algorithm, times in TARGETS.items():
            work = f"{algorithm} all-reduce, 16 Mi mxfp8, {ranks} ranks"
            main = algorithm == "fullmesh"
            yield Row(work, ms[algorithm], peer, theirs, 1 / times, in_manual=main)
            if algorithm != "doublering":
                yield Row(f"{work}, with quantizing", ms[f"{algorithm}+"], peer, theirs, 1 / 1.5)
        work = f"fullmesh all-reduce, 16 Mi mxfp8, {ranks} ranks"
        for way, times in BUFFER_TARGETS.items():
            yield Row(f"{work}, {way}", ms[way], peer, theirs, 1 / times, in_manual=True)
        yield Row(work, ms["fullmesh"], "Moving its bytes and no more", ms["bare"])
        if "Gloo bfloat16" in ms:
            work = work.replace("mxfp8", "bfloat16")
            yield Row(work, ms["bfloat16"], "Gloo, bfloat16", ms["Gloo bfloat16"], 1)
    ms = on_ranks(small, 2)
    work = f"{CALLS:,} all-reduces of 4 Ki float32, 2 ranks"
    yield Row(work, ms["ours"], "`MPI_Allreduce`", ms["MPI"], 5, in_manual=True)


def values(comm: mc2emu.Communicator) -> np.ndarray:
    return np.random.default_rng(comm.rank).standard_normal((4096, 4096), np.float32)


def mpi_all_reduce(x: np.ndarray) -> Work:
    from mpi4py import MPI

    return partial(MPI.COMM_WORLD.Allreduce, x, np.empty_like(x))


def mpi_alone(comm: mc2emu.Communicator) -> Figures:
    return race({"MPI": mpi_all_reduce(values(comm))}, comm)


def large(comm: mc2emu.Communicator) -> Figures:
    from mpi4py import MPI

    x = values(comm)
    q = mc2emu.quantize(x, "mxfp8")
    sent, received, gathered = (np.ones(size, np.uint8) for size in (q.nbytes, q.nbytes, 32 * MI))

    def bare() -> None:
        MPI.COMM_WORLD.Alltoall(sent, received)
        MPI.COMM_WORLD.Allgather(MPI.IN_PLACE, gathered)

    def quantizing(algorithm: str) -> object:
        return comm.all_reduce(mc2emu.quantize(x, "mxfp8"), algorithm=algorithm)

    works: dict[str, Work] = {"MPI": mpi_all_reduce(x), "bare": bare}
    works["bfloat16"] = partial(comm.all_reduce, x.astype("bfloat16"))
    shared = mc2emu.quantize(x, "mxfp8", out=comm.empty(x.shape, "mxfp8"))
    buffers = (q, np.empty(x.shape, "bfloat16")), (shared, comm.empty(x.shape, "bfloat16"))
    for way, (source, out) in zip(BUFFER_TARGETS, buffers, strict=True):
        works[way] = partial(comm.all_reduce, source, out=out)
    for algorithm in TARGETS:
        works[algorithm] = partial(comm.all_reduce, q, algorithm=algorithm)
        if algorithm != "doublering":
            works[f"{algorithm}+"] = partial(quantizing, algorithm)
    if not (torch := optional("torch")):
        return race(works, comm)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{MPI.COMM_WORLD.bcast(folder)}/store"
        torch.distributed.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
        for name in "float32", "bfloat16":
            # Zeros, as it sums in place again and again.
            tensor = torch.zeros(x.shape, dtype=getattr(torch, name))
            works[f"Gloo {name}"] = partial(torch.distributed.all_reduce, tensor)
        figures = race(works, comm)
        torch.distributed.destroy_process_group()
        MPI.COMM_WORLD.Barrier()
    return figures


def small(comm: mc2emu.Communicator) -> Figures:
    def repeat(work: Work) -> None:
        for _ in range(CALLS):
            work()

    x = np.ones(4096, np.float32)
    works: dict[str, Work] = {"ours": partial(comm.all_reduce, x), "MPI": mpi_all_reduce(x)}
    return race({name: partial(repeat, work) for name, work in works.items()}, comm)
