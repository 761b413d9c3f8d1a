"""Beyond 16 ranks, small exchanges go through rank 0."""

import gc
import sys
import threading

import numpy as np
import pytest

import mc2emu
from mc2emu.runtime._agreement import Signature, agree
from mc2emu.runtime._communicator import links_of
from mc2emu.runtime._control import exchange_objects
from mc2emu.runtime._links import Links

RANKS = 19


def test_an_agreement_gives_every_table_in_two_messages_a_rank():
    sent, send = [], Links.send

    def job(comm):
        links = links_of(comm)
        links.send = lambda *message: sent.append(message) or send(links, *message)
        return agree(links, Signature({}), 10 * comm.rank)

    assert mc2emu.spawn(job, RANKS) == [list(range(0, 10 * RANKS, 10))] * RANKS
    assert len(sent) == 2 * (RANKS - 1)


def test_uneven_lengths_and_objects():
    def job(comm):
        rank, counts = comm.rank, [(comm.rank + peer) % 3 for peer in range(RANKS)]
        x = np.full(sum(counts), rank)
        return (
            comm.all_gather(np.full(rank % 4, rank)).tolist(),
            comm.all_to_all(x, send_counts=counts).tolist(),
            exchange_objects(links_of(comm), {rank // 2: "x" * rank}),
        )

    for rank, (gathered, dealt, objects) in enumerate(mc2emu.spawn(job, RANKS)):
        assert gathered == [r for r in range(RANKS) for _ in range(r % 4)]
        assert dealt == [r for r in range(RANKS) for _ in range((r + rank) % 3)]
        assert objects == {r: "x" * r for r in range(RANKS) if r // 2 == rank}


@pytest.mark.parametrize("odd", [0, 11])
def test_a_mismatch_and_a_refusal_reach_every_rank(odd):
    def job(comm):
        x = np.ones(4, np.float32)
        with pytest.raises(ValueError, match=rf"\(3,\) on rank {odd}"):
            comm.all_reduce(x[: 3 if comm.rank == odd else 4])
        with pytest.raises(ValueError, match="algorithm must be one of"):
            comm.all_reduce(x, algorithm="tree" if comm.rank == odd else None)
        return comm.all_reduce(x)[0]

    assert mc2emu.spawn(job, RANKS) == [RANKS] * RANKS


@pytest.mark.parametrize("odd", [0, 11])
@pytest.mark.parametrize("error", [mc2emu.RankExitError, mc2emu.RankTimeoutError])
def test_every_rank_learns_who_is_missing(odd, error):
    together, late = threading.Barrier(RANKS, timeout=60), error is mc2emu.RankTimeoutError
    message = f"after {1 if odd else 2} s waiting for rank {odd}$" if late else f"rank {odd} closed"

    def job(comm):
        # Only on those that wait for it directly, so that a busy host cannot change who is first.
        if late and 0 in (comm.rank, odd):
            links_of(comm)._timeout = 1
        together.wait()
        if comm.rank != odd:
            with pytest.raises(error, match=message):
                comm.all_reduce(np.ones(4, np.float32))
        elif not late:
            comm.close()
        together.wait()

    mc2emu.spawn(job, RANKS)


def test_pythons_settings_come_back_after_a_job_that_fails():
    def settings():
        return sys.getswitchinterval(), gc.get_threshold()

    def job(comm):
        seen.append(settings())
        raise KeyError

    before, seen = settings(), []
    with pytest.raises(KeyError):
        mc2emu.spawn(job, RANKS)
    assert settings() == before != seen[0]
