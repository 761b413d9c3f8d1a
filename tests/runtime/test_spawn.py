"""Thread ranks, and how they fail."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from mc2emu import RankExitError, RankTimeoutError, _cores, spawn
from mc2emu.formats import _kernel
from mc2emu.runtime._executor import Executor

from support import python

X = np.ones(64, np.float32)


def test_eight_ranks_by_default_and_no_thread_left():
    before = threading.active_count()
    assert spawn(lambda comm: comm.rank) == list(range(8))
    assert threading.active_count() == before


def test_many_ranks():
    assert spawn(lambda comm: comm.all_reduce(X)[0], ranks=65) == [65] * 65


def test_an_exception_wakes_the_others_and_comes_back_with_its_rank():
    woken = []

    def job(comm):
        if comm.rank == 2:
            raise KeyError("oops")
        try:
            comm.all_reduce(X)
        except RankExitError as error:
            woken.append(str(error))
            raise

    with pytest.raises(KeyError, match="raised on rank 2 of 4"):
        spawn(job, 4)
    assert len(woken) == 3
    assert all("rank 2 raised KeyError('oops')" in text for text in woken)


def test_an_exception_within_a_ring_reaches_ranks_that_are_no_neighbours(monkeypatch):
    add = _kernel.add

    def failing(*arguments, **options):
        if threading.current_thread().name.endswith(" 3"):
            raise MemoryError("no room")
        add(*arguments, **options)

    def job(comm):
        for _ in range(2):
            with pytest.raises((MemoryError, RuntimeError)) as caught:
                comm.all_reduce(X, algorithm="doublering")
        return str(caught.value)

    monkeypatch.setattr(_kernel, "add", failing)
    assert all("MemoryError('no room')" in text for text in spawn(job, 8))


@pytest.mark.parametrize("leave", [lambda comm: None, lambda comm: sys.exit(), lambda c: c.close()])
def test_a_rank_that_leaves_early_is_noticed(leave):
    with pytest.raises(RankExitError, match="rank 1 left while rank 0 was waiting for it"):
        spawn(lambda comm: leave(comm) if comm.rank == 1 else comm.all_reduce(X), 2)


def test_a_failing_exit_status_is_passed_on():
    with pytest.raises(SystemExit, match="3"):
        spawn(lambda comm: sys.exit(3) if comm.rank == 1 else comm.all_reduce(X), 3)


def test_a_missing_rank_times_out_by_name_for_good():
    over = threading.Barrier(4, timeout=60)

    def job(comm):
        if comm.rank == 2:
            over.wait()
        for _ in range(2):
            with pytest.raises(RankTimeoutError, match=r"after 1 s waiting for rank 2$"):
                comm.all_reduce(X)
        if comm.rank != 2:
            over.wait()

    assert issubclass(RankTimeoutError, TimeoutError)
    spawn(job, 4, timeout=1)


def test_a_stuck_rank_does_not_hold_up_the_error():
    release = threading.Event()
    try:
        with pytest.raises(TimeoutError, match="waiting for rank 0"):
            spawn(lambda comm: comm.all_reduce(X) if comm.rank else release.wait(), 2, timeout=0.5)
    finally:
        release.set()


def test_python_exits_cleanly_while_abandoned_ranks_are_in_a_kernel():
    script = (
        "import mc2emu, numpy\n"
        "def job(comm):\n"
        "    while comm.rank: mc2emu.quantize(numpy.ones(1 << 18, 'f4'), 'hif8')\n"
        "    1 / 0\n"
        "mc2emu.spawn(job, 4)"
    )
    done = python("-c", script)
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1)
    assert done.stderr.endswith("ZeroDivisionError: division by zero\nraised on rank 0 of 4\n")


def test_two_threads_on_one_communicator_both_fail():
    waiting, answered = threading.Event(), threading.Event()

    def job(comm):
        if comm.rank:
            answered.wait(60)
            with pytest.raises(RankExitError, match="two threads"):
                comm.all_reduce(X)
            return
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(comm.all_reduce, Announcing())
            waiting.wait(60)
            with pytest.raises(RuntimeError, match="two threads used one communicator at once"):
                comm.all_reduce(2 * X)
            with pytest.raises(RuntimeError, match="two threads"):
                first.result(60)
        answered.set()

    class Announcing:
        def __array__(self, dtype=None, copy=None):
            waiting.set()
            return X

    spawn(job, 2, timeout=60)


def test_blas_gets_its_threads_back_after_spawns_that_overlap(monkeypatch):
    monkeypatch.setattr(_cores, "cores", lambda: [0, 1])
    second_began, first_ended = threading.Event(), threading.Event()

    def threads():
        return {x["num_threads"] for x in threadpool_info() if x["filepath"] in paths}

    def second(comm):
        second_began.set()
        first_ended.wait(60)
        return threads()

    def first(comm):
        later = None if comm.rank else pool.submit(spawn, second, 2)
        second_began.wait(60)
        return later

    paths = {library.filepath for library in _cores._libraries()}
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        later = spawn(first, 2)[0]
        first_ended.set()
        assert (later.result(60), threads()) == ([{1}, {1}], {2})


def test_a_closed_communicator_says_so():
    [comm] = spawn(lambda comm: comm, 1)
    comm.close()
    with pytest.raises(ValueError, match="closed"):
        comm.all_reduce(X)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"ranks": 0}, ValueError, "at least 1"),
        ({"ranks": 2.0}, TypeError, "ranks must be a whole number"),
        ({"timeout": 0}, ValueError, "timeout must be above"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": None}, TypeError, "timeout must be a number"),
        ({"link_gb_per_s": -1}, ValueError, "link_gb_per_s"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        spawn(print, **options)


def test_a_late_rank_never_receives_what_a_failed_rank_has_overwritten(monkeypatch):
    """Rank 0 times out with its send still posted, and then reuses the buffer."""
    run, overwritten = Executor.run, threading.Event()

    def late(executor, *arguments):
        if executor.links.rank == 1:
            assert overwritten.wait(30)
        return run(executor, *arguments)

    monkeypatch.setattr(Executor, "run", late)

    def job(comm):
        x = np.ones(100, np.float32)
        with pytest.raises(RankTimeoutError, match="rank 0 timed out"):
            comm.all_gather(x)
        x.fill(7)
        overwritten.set()

    spawn(job, 2, timeout=1)
