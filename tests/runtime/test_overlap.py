"""Communication runs beside the matmul. These tests go by the order of events, not by the clock."""

import threading
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from mc2emu import RankTimeoutError, _cores, spawn
from mc2emu.fused._gather_matmul import GATHERS_IN_FLIGHT
from mc2emu.fused._matmul_reduce import PRODUCTS_IN_FLIGHT
from mc2emu.npu._cube import Cube
from mc2emu.runtime._timeline import HostTimeline

OPS = ["matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"]
ALL_TO_ALL_OPS = ["all_to_all_matmul", "alltoallv_gmm", "matmul_all_to_all", "gmm_alltoallv"]
TURNS = 12
B = np.ones((8, 64), np.float32)


class Director(HostTimeline):
    """Logs when each job begins and ends, and holds a job back until some event has come."""

    def __init__(self, holds):
        super().__init__()
        self.log, self._holds = [], holds
        self._events, self._lock = defaultdict(threading.Event), threading.Lock()

    def _event(self, name):
        with self._lock:
            return self._events[name]

    @contextmanager
    def engine(self, track, name, turn=None):
        self._mark("begin", track, turn)
        if awaited := self._holds.get((track, turn)):
            assert self._event(awaited).wait(30), f"{track} {turn} never saw {awaited}"
        with super().engine(track, name, turn):
            yield
        self._mark("end", track, turn)

    def _mark(self, *event):
        self.log.append(event)
        self._event(event).set()


def directed(world, op, holds):
    """Return each rank's log, and the turns in which it sent bytes."""

    def job(comm):
        comm._links.timeline = director = Director(holds)
        a, size = np.ones((TURNS * comm.size, 8), np.float32), comm.size
        if "gmm" in op:
            getattr(comm, op)(a, np.tile(B, (TURNS, 1, 1)), [1] * len(a), experts_per_turn=1)
        else:
            a = a if op in ("matmul_reduce_scatter", "all_to_all_matmul") else a[:TURNS]
            b = np.tile(B, (size if op == "all_to_all_matmul" else 1, size))
            getattr(comm, op)(a, b, tile_m=1)
        comm._links.timeline = None
        return director.log, {piece.turn for piece in director.slices if piece.bytes}

    return world.run(job)


@pytest.mark.parametrize("world", [2, 3, pytest.param("mpi", marks=pytest.mark.mpi)], indirect=True)
class TestOrderOfEvents:
    @pytest.mark.parametrize("op", OPS + ALL_TO_ALL_OPS)
    def test_one_turns_bytes_move_while_its_neighbour_multiplies(self, world, op):
        # Each transfer waits for that multiply to begin, and the multiply for the transfer to end.
        # Before the first turn, all_gather_matmul multiplies its own rows.
        turns = range(TURNS)
        gathers = op == "all_gather_matmul"
        pairs = list(zip(turns, [None, *turns] if gathers else turns[1:], strict=False))
        pairs = [pair[::-1] for pair in pairs] if op in ALL_TO_ALL_OPS[:2] else pairs
        holds = {("comm", moved): ("begin", "cube", made) for moved, made in pairs}
        holds |= {("cube", made): ("end", "comm", moved) for moved, made in pairs}
        for log, sent in directed(world, op, holds):
            assert sent == set(turns)
            for moved, made in pairs:
                inside = log[log.index(("begin", "cube", made)) : log.index(("end", "cube", made))]
                assert ("end", "comm", moved) in inside

    @pytest.mark.parametrize("op", OPS)
    def test_the_faster_engine_runs_only_so_far_ahead(self, world, op):
        if op == "all_gather_matmul":
            fast, slow, first, bound = "comm", "cube", None, GATHERS_IN_FLIGHT
        else:
            fast, slow, first, bound = "cube", "comm", 0, PRODUCTS_IN_FLIGHT
        for log, _ in directed(world, op, {(slow, first): ("end", fast, bound - 1)}):
            assert next(turn for _, track, turn in log if track == slow) == first
            for turn in range(bound, TURNS):
                assert log.index(("end", slow, turn - bound)) < log.index(("begin", fast, turn))


@pytest.mark.parametrize("op", OPS)
def test_a_failing_multiply_ends_every_rank_and_its_worker(op, monkeypatch):
    multiply, before = Cube.multiply, threading.active_count()

    def failing(self, a):
        if a.any():
            raise MemoryError("no room")
        return multiply(self, a)

    def job(comm):
        a = np.zeros((48, 8), np.float32)
        a[5] = comm.rank == 1
        with pytest.raises((MemoryError, RuntimeError), match="no room"):
            getattr(comm, op)(a, B, tile_m=1)

    monkeypatch.setattr(Cube, "multiply", failing)
    spawn(job, 3, timeout=60)
    assert threading.active_count() == before


def test_a_rank_that_stalls_in_a_turn_is_named():
    release = threading.Event()

    class Stalling(HostTimeline):
        def multiplied(self, rows, accumulator):
            release.wait(60)

    def job(comm):
        comm._links.timeline = Stalling() if comm.rank else None
        comm.matmul_all_reduce(B.T, B, accumulate="float32")

    try:
        with pytest.raises(RankTimeoutError, match="waiting for rank 1"):
            spawn(job, 2, timeout=1)
    finally:
        release.set()
        for thread in threading.enumerate():  # which holds BLAS to its share until it ends
            if thread.name.startswith("mc2emu rank"):
                thread.join(10)


@pytest.mark.parametrize("own_limit", [6, 2])
@pytest.mark.every_transport
def test_ranks_share_the_hosts_blas_threads(world, monkeypatch, own_limit):
    def threads():
        pools = (pool for pool in threadpool_info() if "scipy.libs" not in pool["filepath"])
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    multiply, seen = Cube.multiply, set()
    monkeypatch.setattr(_cores, "cores", lambda: list(range(6)))
    monkeypatch.setattr(Cube, "multiply", lambda *a: seen.update(threads()) or multiply(*a))
    with threadpool_limits(own_limit):
        world.run(lambda comm: comm.matmul_all_reduce(B.T, B))
        wanted = min(own_limit, {1: 6, 2: 3, 3: 2}.get(world.size, 1))
        assert (seen, threads()) == ({wanted}, {own_limit})
