"""Communicators made of some ranks of another."""

import contextlib

import numpy as np
import pytest

from mc2emu import RankExitError, reference, spawn

from support import assert_same, payloads

X = np.ones(4, np.float32)


@pytest.mark.every_transport
def test_groups_by_color_in_the_order_of_keys(world):
    inputs = payloads(world.size, (5, 100), "mxfp8")

    def job(comm):
        with comm.split(comm.rank % 2, -comm.rank) as part, part.split(0) as again:
            assert len({comm.name, part.name, again.name}) == 3
            members = again.all_gather(np.array([comm.rank])).tolist()
            total = part.all_reduce(inputs[comm.rank], algorithm="doublering")
            assert (part.rank, comm.stats.bytes_sent) == (members.index(comm.rank), 0)
        assert comm.all_reduce(X)[0] == comm.size
        return members, total

    for rank, (members, total) in enumerate(world.run(job)):
        assert members == list(range(rank % 2, world.size, 2))[::-1]
        wanted = reference.all_reduce([inputs[r] for r in members], algorithm="doublering")
        assert_same(total, wanted[0])


@pytest.mark.every_transport
def test_none_joins_no_group_and_equal_keys_keep_the_order(world):
    def job(comm):
        if (part := comm.split(7 if comm.rank else None, key=0)) is None:
            return None
        with part:
            return part.rank, part.all_reduce(X)[0]

    assert world.run(job) == [None, *((r, world.size - 1) for r in range(world.size - 1))]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [((-1,), ValueError, "color"), (("red",), TypeError, "color"), ((0, 0.5), TypeError, "key")],
)
def test_a_bad_argument_on_one_rank_raises_on_all(arguments, kind, message):
    def job(comm):
        with pytest.raises(kind, match=f"{message} must be"):
            comm.split(*(arguments if comm.rank else (0,)))
        return comm.split(0).size

    assert spawn(job, 2, timeout=60) == [2, 2]


def test_it_outlives_its_parent_and_keeps_its_pace():
    def job(comm):
        part = comm.split(0)
        comm.close()
        return part.all_reduce(X)[0], part._links.paced

    assert spawn(job, 2, link_gb_per_s=100) == [(2, True)] * 2


@pytest.mark.parametrize("fails", [True, False])
def test_a_thread_that_ends_wakes_those_in_its_groups(fails):
    kept = []

    def job(comm):
        kept.append(part := comm.split(0))
        if comm.rank:
            return 1 / (not fails)
        with pytest.raises(RankExitError, match="rank 1 of the job") as caught:
            part.all_reduce(X)
        kept.append(str(caught.value))
        return None

    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        spawn(job, 2, timeout=60)
    assert ("ZeroDivisionError" in kept[-1]) == fails
