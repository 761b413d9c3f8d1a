"""What really crosses the links, against closed forms."""

import time
from collections import Counter

import numpy as np
import pytest

from mc2emu import predict_collective, quantize, spawn
from mc2emu.runtime._links import CONTROL

from support import ALGORITHMS, BF16, payloads

# The bytes of 128 elements with their scales.
BYTES = {"float32": 512, "bfloat16": 256, "int8": 132, "mxfp8": 132, "int4": 68, "mxfp4_g64": 66}


def spy(comm):
    """Record (destination, bytes) of each payload message, below the communicator's own count."""
    transport, sent = comm._links._transport, []
    send = transport.send

    def recording(buffer, to, tag):
        if tag != CONTROL:
            sent.append((to, buffer.tobytes()))
        return send(buffer, to, tag)

    transport.send = recording
    return sent


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("payload", "partial", "gather"),
    [
        ("mxfp8", None, None),
        ("float32", None, None),
        ("int4", "float32", "mxfp4_g64"),
        ("bfloat16", "int8", "int8"),
    ],
)
@pytest.mark.every_transport
def test_bytes_on_each_link(world, algorithm, payload, partial, gather):
    n = world.size
    x = payloads(1, (2 * n, 128), payload)[0]  # a row for each lane of each block
    gather = None if algorithm == "oneshot" else gather
    options = {"algorithm": algorithm, "partial_format": partial, "gather_format": gather}

    def job(comm):
        sent, links = spy(comm), Counter()
        comm.all_reduce(x, **options)
        for to, data in sent:
            links[(to - comm.rank) % n] += len(data)
        return links, comm.stats.bytes_sent

    first, later = BYTES[payload], BYTES[partial or payload]
    back = BYTES[gather or ("float32" if payload == "float32" else "bfloat16")]
    wanted = Counter()
    if algorithm == "doublering" and n > 1:
        for distance in 1, n - 1:
            wanted[distance] += first + (n - 2) * later + (n - 1) * back
    elif algorithm == "oneshot":
        wanted.update(dict.fromkeys(range(1, n), 2 * n * first))
    else:
        wanted.update(dict.fromkeys(range(1, n), 2 * (first + back)))
    assert world.run(job) == [(wanted, wanted.total())] * n
    call = {"shape": x.shape, "format": payload, "ranks": n}
    assert predict_collective("all_reduce", **call, **options).wire_bytes == n * wanted.total()


@pytest.mark.every_transport
def test_the_packed_bytes_and_scales_themselves_travel(world):
    inputs = payloads(world.size, (world.size, 65), "mxfp4")

    def job(comm):
        sent = spy(comm)
        comm.reduce_scatter(inputs[comm.rank])
        return sorted(sent)

    for rank, sent in enumerate(world.run(job)):
        q, peers = inputs[rank], set(range(world.size)) - {rank}
        assert sent == sorted((p, part[p].tobytes()) for p in peers for part in (q.data, q.scales))


@pytest.mark.every_transport
def test_all_gather_counts_a_block_once_per_destination(world):
    def job(comm):
        q = quantize(np.ones((comm.rank, 128)), "int4")
        comm.all_gather(q)
        comm.all_gather(q, algorithm="switchwing")
        return comm.stats.bytes_sent

    assert world.run(job) == [2 * rank * 68 * (world.size - 1) for rank in range(world.size)]


@pytest.mark.every_transport
def test_a_paced_link_delivers_no_sooner_than_its_rate(world):
    def job(comm):
        start = time.monotonic()
        got = comm.all_gather(np.ones(1000, BF16), algorithm="switchwing")
        return time.monotonic() - start, got.size

    for seconds, size in world.run(job, link_gb_per_s=1e-4):
        assert size == 1000 * world.size
        assert seconds >= (world.size - 1) * 2000 / 1e5


@pytest.mark.parametrize(
    ("algorithm", "link_gb_per_s", "waits"),
    [("switchwing", None, 2), ("switchwing", 100, 8), ("doublering", None, 8)],
)
def test_only_forwarding_and_pacing_make_a_rank_wait(algorithm, link_gb_per_s, waits):
    def job(comm):
        links, calls = comm._links, []
        wait = links.wait
        links.wait = lambda **options: calls.append(wait(**options))
        comm.all_reduce(np.ones(10, BF16), algorithm=algorithm)
        return len(calls) - 1  # for the agreement

    assert spawn(job, 5, 60, link_gb_per_s) == [waits] * 5
