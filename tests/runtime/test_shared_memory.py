"""Shared memory changes no bit and no count of bytes, and survives the ranks that fail."""

import gc
import mmap
import os
import random
import select
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
from routers import assert_same_fields, choices, results_for, rows

import mc2emu
from mc2emu import RankExitError, RankTimeoutError, quantize, reference
from mc2emu.algorithms import Algorithm, Receive, Send
from mc2emu.calls._row_exchange import Arrivals
from mc2emu.formats import _kernel
from mc2emu.formats._tensor import stored
from mc2emu.runtime import _executor, _transfers
from mc2emu.runtime.transports import _arena
from mc2emu.runtime.transports._mpi_transport import MpiTransport
from mc2emu.runtime.transports._threads import ThreadTransport

from support import ALGORITHMS, BF16, GATHERING, assert_same, example, mpiexec, payloads, run

MIB = 1 << 20
MPI_JOB = pytest.param("mpi", marks=pytest.mark.mpi)
WORLDS = [3, MPI_JOB, pytest.param("sockets", marks=pytest.mark.torch)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_executor, "_SHARED_ELEMENTS", 1)
    monkeypatch.setattr(_executor, "_WINDOW_ELEMENTS", 200)


@pytest.fixture(params=[False, True], ids=["one copy", "staged"])
def staging(request, monkeypatch):
    """Act as if a message took one copy, or two, in which case private tensors are staged."""
    for transport in ThreadTransport, MpiTransport:
        monkeypatch.setattr(transport, "copies_twice", lambda _: request.param)
    return request.param


@pytest.fixture
def hosts(monkeypatch):
    """Return a function that puts thread ranks on hosts, with an arena each, as processes have."""

    def place(*groups, part=4 * MIB):
        mappings = {
            group: np.frombuffer(mmap.mmap(-1, part * len(group)), np.uint8) for group in groups
        }

        def share_memory(transport, timeout):
            for group, mapping in mappings.items():
                if transport.rank in group:
                    return _arena.Arena(mapping, group, transport.rank)
            return None

        monkeypatch.setattr(ThreadTransport, "share_memory", share_memory)
        return list(mappings.values())

    return place


@pytest.fixture
def traffic(monkeypatch):
    """Count the payload bytes that go in messages, and those that a transfer copies."""
    counts = {"messages": [], "copies": []}
    post, copy = _transfers.MessageTransfer._post, _transfers._copy

    def counted_post(self, start, transfer):
        counts["messages"].append(len(self._buffers[transfer.slot].planes[0]))
        post(self, start, transfer)

    def counted_copy(source, target):
        counts["copies"].append(len(source.planes[0]))
        copy(source, target)

    monkeypatch.setattr(_transfers.MessageTransfer, "_post", counted_post)
    monkeypatch.setattr(_transfers, "_copy", counted_copy)
    return lambda kind: sum(counts[kind])


def buffer_like(comm, x):
    return comm.empty(x.shape, getattr(x, "format", None) or x.dtype)


def shared_copy(comm, x):
    buffer = buffer_like(comm, x)
    for there, plane in zip(stored(buffer).planes, stored(x).planes, strict=True):
        there[:] = plane
    return buffer


def mixed_calls(size):
    """Yield calls, their results, and for each rank whether x and out are in shared memory."""
    rng = random.Random(size)
    formats = ["float32", "bfloat16", "mxfp8", "int4", "mxfp4"]
    sums = [*ALGORITHMS, "halvingdoubling", example("ring")]
    calls = [("all_reduce", each) for each in sums for _ in range(3)]
    calls += [(op, each) for op in ("reduce_scatter", "all_gather") for each in GATHERING * 2]
    calls += [("all_to_all", each) for each in ("fullmesh", "switchwing") * 2]
    for seed, (op, algorithm) in enumerate(calls):
        options = {"algorithm": algorithm}
        if op == "all_reduce" and algorithm != "oneshot":
            options["gather_format"] = rng.choice([None, None, "int8"])
        inputs = payloads(size, rng.choice([(3, 33), (17, 161)]), rng.choice(formats), seed)
        share = rng.choice([0, 0.5, 1])
        places = [(rng.random() < share, rng.random() < share) for _ in range(size)]
        yield op, inputs, options, places


def run_mixed_calls(run, size, monkeypatch):
    calls = list(mixed_calls(size))

    def job(comm, like=None):
        results = []
        for index, (op, inputs, options, places) in enumerate(calls):
            x, out = inputs[comm.rank], None
            if like:
                buffers = shared_copy(comm, x), buffer_like(comm, like[comm.rank][index][0])
                choices = zip(places[comm.rank], buffers, (x, out), strict=True)
                x, out = (buffer if shared else private for shared, buffer, private in choices)
            results.append((getattr(comm, op)(x, out=out, **options), comm.stats.bytes_sent))
        return results

    with monkeypatch.context() as patch:
        patch.setenv("MC2EMU_SHARED_MEMORY", "0")
        wanted = run(job)
    got = run(partial(job, like=wanted))
    for index, (op, inputs, options, _) in enumerate(calls):
        results, counts = zip(*(rank[index] for rank in got), strict=True)
        assert counts == tuple(rank[index][1] for rank in wanted)
        if isinstance(options["algorithm"], str):
            assert_same(results, getattr(reference, op)(inputs, **options))
        assert_same(results, [rank[index][0] for rank in wanted])


@pytest.mark.parametrize("world", WORLDS, indirect=True)
def test_no_bit_and_no_count_changes(world, staging, monkeypatch):
    run_mixed_calls(world.run, world.size, monkeypatch)


@pytest.mark.parametrize(
    ("groups", "part"),
    [
        ([(0, 1, 2, 3, 4)], 4 * MIB),
        ([(0, 3), (1, 4)], 4 * MIB),
        ([(0, 1, 2, 3, 4)], 8 * mmap.PAGESIZE),
    ],
    ids=["one host", "three hosts", "little room"],
)
def test_nor_between_processes(groups, part, hosts, staging, monkeypatch):
    hosts(*groups, part=part)
    run_mixed_calls(partial(mc2emu.spawn, ranks=5, timeout=60), 5, monkeypatch)


def run_experts(run, size, monkeypatch, **layout):
    tokens, experts = [(5, 0, 30, 7)[rank % 4] for rank in range(size)], 2 * size
    x, (ids, weights) = rows(tokens, 141), choices(tokens, range(experts - 1), 2)
    formats = [(None, None), ("int8", "mxfp4"), ("token_int8", "combine_int8")]
    made = results_for(reference.moe_dispatch(x, ids, experts), 141)

    def job(comm):
        r, results = comm.rank, []
        for there, back in formats:
            got = comm.moe_dispatch(x[r], ids[r], experts, comm_format=there, **layout)
            total = comm.moe_combine(
                made[r], ids[r], weights[r], experts, comm_format=back, **layout
            )
            results.append((got, total))
        return comm.stats.bytes_sent, results

    counts, results = zip(*run(job), strict=True)
    for index, (there, back) in enumerate(formats):
        got, totals = zip(*(own[index] for own in results), strict=True)
        wanted = reference.moe_dispatch(x, ids, experts, comm_format=there, **layout)
        assert_same_fields(list(got), wanted)
        wanted = reference.moe_combine(made, ids, weights, experts, comm_format=back, **layout)
        assert_same(totals, wanted)
    with monkeypatch.context() as patch:
        patch.setenv("MC2EMU_SHARED_MEMORY", "0")
        assert counts == tuple(count for count, _ in run(job))


@pytest.mark.parametrize("world", WORLDS, indirect=True)
def test_experts_read_their_rows_in_place(world, monkeypatch):
    run_experts(world.run, world.size, monkeypatch)


@pytest.mark.parametrize("server_ranks", [0, 2])
@pytest.mark.parametrize(
    ("groups", "part"),
    [([(0, 1, 2, 3)], MIB), ([(0, 1), (2, 3)], MIB), ([(0, 1, 2, 3)], 4 * mmap.PAGESIZE)],
    ids=["one host", "two hosts", "little room"],
)
def test_experts_between_processes(groups, part, server_ranks, hosts, monkeypatch):
    hosts(*groups, part=part)
    run_experts(
        partial(mc2emu.spawn, ranks=4, timeout=60), 4, monkeypatch, server_ranks=server_ranks
    )


def test_rows_that_a_schedule_relays_are_not_read_in_place(monkeypatch):
    def through_the_ring(rank, size):
        after, before = (rank + 1) % size, (rank - 1) % size
        for hops in range(size - 1):
            onward = range(hops + 1, size)
            own, other = (rank - hops) % size, (before - hops) % size
            yield [
                *(Send(after, own * size + (own + far) % size) for far in onward),
                *(Receive(before, other * size + (other + far) % size) for far in onward),
            ]

    ring = Algorithm("relay", all_to_all=through_the_ring)
    x, (ids, _) = rows([6] * 3, 64), choices([6] * 3, range(6), 2)

    def job(comm):
        got = comm.moe_dispatch(x[comm.rank], ids[comm.rank], 6, algorithm=ring)
        return got.x.tobytes(), comm.stats.bytes_sent

    shared = mc2emu.spawn(job, 3)
    monkeypatch.setenv("MC2EMU_SHARED_MEMORY", "0")
    assert shared == mc2emu.spawn(job, 3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("world", WORLDS, indirect=True)
def test_in_place_with_delays(world, algorithm, staging, monkeypatch):
    add = _kernel.add

    def late(*arguments, **options):
        time.sleep(random.choice([0, 0, 0.002]))
        add(*arguments, **options)

    monkeypatch.setattr(_kernel, "add", late)
    inputs = payloads(world.size, (9, 400), "float32")

    def job(comm):
        x = shared_copy(comm, inputs[comm.rank])
        return comm.all_reduce(x, algorithm=algorithm, out=x)

    assert_same(world.run(job), reference.all_reduce(inputs, algorithm=algorithm))


@pytest.mark.parametrize("world", [3, MPI_JOB], indirect=True)
def test_buffers_need_no_message_and_no_copy(world, traffic):
    inputs = payloads(world.size, (9, 256), "float32")

    def job(comm):
        x = quantize(inputs[comm.rank], "mxfp8", out=comm.empty((9, 256), "mxfp8"))
        out = comm.all_reduce(x, out=comm.empty((9, 256), "bfloat16"))
        assert (traffic("messages"), traffic("copies")) == (0, 0)
        return out

    assert_same(world.run(job), reference.all_reduce([quantize(x, "mxfp8") for x in inputs]))


@pytest.mark.parametrize("world", [3, MPI_JOB], indirect=True)
@pytest.mark.parametrize("cause", [None, "switch", "pace"])
def test_messages_carry_the_bytes_only_when_asked(world, cause, traffic, monkeypatch):
    monkeypatch.setenv("MC2EMU_SHARED_MEMORY", "0" if cause == "switch" else "1")
    monkeypatch.setattr(MpiTransport, "copies_twice", lambda _: True)
    x = np.ones(4000, np.float32)
    pace = 10 if cause == "pace" else None
    got = world.run(lambda comm: comm.all_reduce(x), link_gb_per_s=pace)
    assert_same(got, [x * world.size] * world.size)
    assert bool(traffic("messages")) == bool(cause)


@pytest.mark.mpi
@pytest.mark.parametrize("fault", ["switch", "no room", "old Linux"])
def test_one_rank_that_cannot_share_makes_all_use_messages(fault, traffic, monkeypatch):
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 1 and fault == "switch":
        monkeypatch.setenv("MC2EMU_SHARED_MEMORY", "0")
    elif MPI.COMM_WORLD.rank == 1 and fault == "no room":
        monkeypatch.setattr(_arena, "_free_bytes", lambda: 50 * MIB)
    elif MPI.COMM_WORLD.rank == 1:
        monkeypatch.setattr(_arena, "_MADV_POPULATE_WRITE", 9999)
    with mc2emu.Communicator(timeout=60) as comm:
        x = shared_copy(comm, np.ones(4000, np.float32))
        assert (comm.all_reduce(x) == comm.size).all()
    assert traffic("messages")


def test_a_bad_switch_is_refused(monkeypatch):
    monkeypatch.setenv("MC2EMU_SHARED_MEMORY", "off")
    with pytest.raises(ValueError, match=r"MC2EMU_SHARED_MEMORY must be 0 .* got 'off'"):
        mc2emu.spawn(lambda _: None, 2)


@pytest.mark.every_transport
def test_empty_gives_each_rank_what_it_asks_for(world):
    def job(comm):
        q = comm.empty((comm.rank, 100), "mxfp4", scale_rule="ceil")
        assert quantize(np.ones(q.shape), "mxfp4", "ceil", out=q) is q
        plain = [comm.empty(shape, BF16) for shape in (5, (), [2, np.int8(0)])]
        return comm.all_gather(q).shape, [(type(x), x.dtype, x.shape) for x in plain]

    plain = [(np.ndarray, BF16, shape) for shape in ((5,), (), (2, 0))]
    assert world.run(job) == [((sum(range(world.size)), 100), plain)] * world.size


@pytest.mark.parametrize(
    ("shape", "format", "words"),
    [
        ((2, -1), "float32", "each length of shape"),
        (2.5, "float32", "each length of shape"),
        ((), "mxfp8", "shape must have an axis"),
        (8, "float64", "format 'float64' is not a format"),
        (1 << 60, "float32", "of memory"),
    ],
)
def test_bad_arguments_on_one_rank_raise_on_all(shape, format, words):
    def job(comm):
        with pytest.raises((TypeError, ValueError), match=words):
            comm.empty(*((shape, format) if comm.rank else (8, "float32")))
        return comm.empty(8, "float32").shape

    assert mc2emu.spawn(job, 2) == [(8,)] * 2


def test_dropped_buffers_are_freed_but_not_while_a_view_is_left(hosts):
    [mapping] = hosts((0, 1))

    def job(comm):
        (first := comm.empty(MIB // 4, "float32")).fill(1)
        view = first[5:]
        del first
        for _ in range(10):  # more than there is room for at once
            (other := comm.empty(MIB // 4, "float32")).fill(2)
            assert np.shares_memory(other, mapping)
        assert not np.shares_memory(comm.empty(MIB, "float32"), mapping)
        return view.max()

    assert mc2emu.spawn(job, 2) == [1, 1]
    gc.collect()
    assert not mapping.any()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_frees_nothing_of_its_parents(hosts):
    hosts((0, 1))
    buffers = mc2emu.spawn(lambda comm: shared_copy(comm, np.ones(9000, np.float32)), 2)
    if not (child := os.fork()):
        buffers.clear()
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    assert all(x.all() for x in buffers)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_what_its_parent_drops_until_it_exits():
    arena = _arena.Arena(np.frombuffer(mmap.mmap(-1, 2 * MIB), np.uint8), (0, 1), 0)
    block, (dropped, tell) = arena.allocate(600_000), os.pipe()
    block[:] = 7
    if not (child := os.fork()):
        select.select([dropped], [], [], 30)
        os._exit(int(block.min()))
    del block
    assert arena.allocate(600_000) is None
    os.write(tell, b"x")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert arena.allocate(600_000) is not None
    os.close(dropped), os.close(tell)


def test_live_buffers_leave_no_list_to_search_and_freed_ones_merge():
    arena = _arena.Arena(np.frombuffer(mmap.mmap(-1, 32 * MIB), np.uint8), (0, 1), 0)
    blocks = [arena.allocate(100) for _ in range(3000)]
    assert len({block.ctypes.data for block in blocks}) == 3000
    assert len(arena._gaps) <= 2
    random.Random(0).shuffle(blocks)
    blocks.clear()
    assert arena.allocate(15 * MIB) is not None


@pytest.mark.launches
def test_opening_shared_memory_prints_nothing():
    code = "from mpi4py import MPI; import mc2emu; mc2emu.Communicator().empty(1 << 20, 'float32')"
    done = run(*mpiexec(2), sys.executable, "-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("processes", [False, True])
def test_a_reader_never_returns_what_a_failed_rank_has_overwritten(processes, hosts, monkeypatch):
    """Rank 1 is late to read. By then rank 0 has timed out, and has used its buffer again."""
    if processes:
        hosts((0, 1))
    add, overwritten = _kernel.add, threading.Event()

    def late(*arguments, **options):
        if threading.current_thread().name.endswith("1"):
            assert overwritten.wait(30)
        add(*arguments, **options)

    monkeypatch.setattr(_kernel, "add", late)

    def job(comm):
        x = shared_copy(comm, np.ones(100, np.float32))
        with pytest.raises(RankTimeoutError, match="rank 0 timed out"):
            comm.reduce_scatter(x)
        x.fill(7)
        overwritten.set()

    mc2emu.spawn(job, 2, timeout=1)


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_rank_that_raises_and_drops_its_buffers(processes, algorithm, hosts, monkeypatch):
    if processes:
        hosts((0, 1, 2))
    add = _kernel.add

    def failing(*arguments, **options):
        if threading.current_thread().name.endswith("1"):
            raise ZeroDivisionError("boom")
        time.sleep(0.02)
        add(*arguments, **options)

    monkeypatch.setattr(_kernel, "add", failing)

    def job(comm):
        x = np.ones(3000, np.float32)
        with pytest.raises(ZeroDivisionError if comm.rank == 1 else RankExitError, match="boom"):
            comm.all_reduce(shared_copy(comm, x), algorithm=algorithm, out=buffer_like(comm, x))
        gc.collect()

    mc2emu.spawn(job, 3, timeout=30)


def test_an_expert_never_returns_tokens_that_a_failed_rank_has_overwritten(monkeypatch):
    take, overwritten = Arrivals.take, threading.Event()

    def late(*arguments):
        if threading.current_thread().name.endswith("1"):
            assert overwritten.wait(30)
        return take(*arguments)

    monkeypatch.setattr(Arrivals, "take", late)

    def job(comm):
        x = np.ones((4, 64), BF16)
        with pytest.raises(RankTimeoutError, match="rank 0 timed out"):
            comm.moe_dispatch(x, [[0, 1]] * 4, 2)
        x.fill(7)
        overwritten.set()

    mc2emu.spawn(job, 2, timeout=1)


def test_a_fused_call_opens_the_memory_on_its_own_thread(monkeypatch):
    """If a multiply failed meanwhile, the worker would tell the peers of its interruption alone."""
    opened_on = []
    share = ThreadTransport.share_memory

    def noted(*arguments):
        opened_on.append(threading.current_thread().name)
        return share(*arguments)

    monkeypatch.setattr(ThreadTransport, "share_memory", noted)
    a = payloads(2, (64, 32), "float32")
    options = {"tile_m": 16}
    got = mc2emu.spawn(lambda comm: comm.all_gather_matmul(a[comm.rank], a[0].T, **options), 2)
    assert_same(got, reference.all_gather_matmul(a, [a[0].T] * 2, **options))
    assert sorted(opened_on) == ["mc2emu rank 0", "mc2emu rank 1"]
