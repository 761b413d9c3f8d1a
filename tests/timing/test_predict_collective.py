"""Collectives against their closed forms, and against a plain simulation of their schedules."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

import mc2emu
from mc2emu import predict_collective
from mc2emu.algorithms import Algorithm, Receive, Send

from support import ALGORITHMS, BARE, example, payloads

SIZE = 8 * 4096 * 2  # bytes, of the shape below
SWITCH = dataclasses.replace(BARE, topology="switch")


def time_us(op, machine, ranks=8, **options):
    shape = (8 // ranks if op == "all_gather" else 8, 4096)
    settings = {"shape": shape, "format": "bfloat16", "ranks": ranks, "machine": machine}
    return predict_collective(op, **settings | options).time_us


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.parametrize(
    ("op", "phases"), [("all_gather", 1), ("reduce_scatter", 1), ("all_reduce", 2)]
)
def test_links_alone(op, phases, ranks):
    block = phases * SIZE / ranks / 1e3
    on_mesh = {"fullmesh": 1, "doublering": (ranks - 1) / 2, "switchwing": ranks - 1}
    for algorithm, blocks in on_mesh.items():
        assert time_us(op, BARE, ranks, algorithm=algorithm) == pytest.approx(blocks * block)
        assert time_us(op, SWITCH, ranks, algorithm=algorithm) == pytest.approx((ranks - 1) * block)


@pytest.mark.parametrize(
    ("algorithm", "steps", "messages", "sums"),
    [
        ("fullmesh", 2, 14, 1),
        ("doublering", 14, 28, 7),
        ("switchwing", 14, 14, 1),
        ("oneshot", 1, 7, 1),
    ],
)
@pytest.mark.parametrize("loops", [1, 3])
def test_latencies_alone(algorithm, steps, messages, sums, loops):
    costs = {"collective_launch_us": 1000, "step_us": 100, "message_us": 10, "task_us": 1}
    window = SIZE / 2**20 / (loops - 0.5)
    machine = dataclasses.replace(BARE, link_gb_per_s=1e12, window_mib=window, **costs)
    wanted = 1000 + loops * (100 * steps + 10 * messages + sums)
    assert time_us("all_reduce", machine, algorithm=algorithm) == pytest.approx(wanted)


def test_a_slower_network_between_servers():
    two = dataclasses.replace(BARE, ranks_per_server=4, network_gb_per_s=0.1)
    slow_block = SIZE / 8 / 100
    # A port carries a block for each of four remote peers, or half of one in each step of a ring.
    assert time_us("all_gather", two, algorithm="fullmesh") == pytest.approx(4 * slow_block)
    assert time_us("all_gather", two, algorithm="doublering") <= 3.5 * slow_block * (1 + 1e-9)
    # A user's algorithm: two blocks on each link of a server, then one through the port, and back.
    layered = time_us("all_reduce", two, algorithm=example("two_level")(4))
    assert layered == pytest.approx(2 * (2 * SIZE / 8 / 1e3 + slow_block))


def test_sums_and_conversions():
    fast, elements = dataclasses.replace(BARE, link_gb_per_s=1e12), SIZE / 2
    assert time_us("reduce_scatter", dataclasses.replace(fast, reduce_gb_per_s=1)) == pytest.approx(
        7 * SIZE / 8 / 1e3
    )
    by_memory, quantized = dataclasses.replace(fast, memory_gb_per_s=1), 1 + 1 / 32
    summing = elements / 8 * (8 * quantized + 2) / 1e3
    assert time_us("reduce_scatter", by_memory, format="mxfp8", dtype=None) == pytest.approx(
        summing
    )
    quantizing = elements * (4 + quantized) / 1e3
    got = time_us("reduce_scatter", by_memory, format="mxfp8", dtype="float32")
    assert got == pytest.approx(quantizing + summing)
    # Two instructions to decode each of 8 terms, 7 additions, and a cast.
    by_vector = dataclasses.replace(fast, vector_gops=1)
    got = time_us("reduce_scatter", by_vector, format="mxfp8", dtype=None)
    assert got == pytest.approx(elements / 8 * (16 + 7 + 1) / 1e3)


@given(st.permutations([(a, b) for a in range(4) for b in range(4) if a != b]))
def test_ranks_that_are_out_of_step(order):
    """Each rank takes part in one transfer at a time, so the time is the longest chain of them."""

    def all_gather(rank, size):
        return [[Send(b, a) if rank == a else Receive(a, a)] for a, b in order if rank in (a, b)]

    done = [0] * 4
    for a, b in order:
        done[a] = done[b] = max(done[a], done[b]) + 1
    got = time_us("all_gather", SWITCH, 4, algorithm=Algorithm("errands", all_gather=all_gather))
    assert got == pytest.approx(max(done) * SIZE / 4 / 1e3)


@given(
    op=st.sampled_from(["all_reduce", "reduce_scatter", "all_gather"]),
    algorithm=st.sampled_from([*ALGORITHMS, example("ring")]),
    format=st.sampled_from(["float32", "bfloat16", "int8", "mxfp4", "int4_g64"]),
    other=st.sampled_from([None, "float32", "mxfp8"]),
    shape=st.tuples(st.integers(0, 9), st.integers(0, 300)),
    ranks=st.integers(1, 5),
)
def test_bytes_are_those_that_are_sent(op, algorithm, format, other, shape, ranks):
    op = "all_reduce" if algorithm == "oneshot" else op
    options = {"algorithm": algorithm} | ({"partial_format": other} if op != "all_gather" else {})
    if op == "all_reduce" and algorithm != "oneshot":
        options["gather_format"] = other
    xs = payloads(ranks, shape, format)

    def rank_main(comm):
        getattr(comm, op)(xs[comm.rank], **options)
        return comm.stats.bytes_sent

    got = predict_collective(op, shape=shape, format=format, ranks=ranks, **options)
    assert list(got.bytes_sent) == mc2emu.spawn(rank_main, ranks, timeout=60)
    assert got.wire_bytes == sum(got.bytes_sent)
    ends = [0.0, *(piece.stop_us for piece in got.timeline)]
    assert [piece.start_us for piece in got.timeline] == ends[:-1]
    assert math.isclose(ends[-1], got.time_us)


def test_quantizing_loses_on_a_small_tensor_and_pays_on_a_large_one():
    def ratio(rows):
        plain, quantized = (
            predict_collective("reduce_scatter", shape=(rows, 1024), format=format, ranks=8)
            for format in ("bfloat16", "int8")
        )
        return quantized.time_us / plain.time_us, plain.bound

    assert (ratio(8)[0] > 1, ratio(8)[1]) == (True, "latency")
    assert (0.5 < ratio(8192)[0] < 1, ratio(8192)[1]) == (True, "links")


QUANT = {"machine": "ascend-950", "algorithm": "oneshot", "format": "mxfp8", "shape": (1024, 5120)}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"format": "hif8_max224", "shape": (8, 128, 4096)}, None),
        ({"machine": "atlas-a2"}, "atlas-a2 has no quant_all_reduce"),
        ({"format": "mxfp4"}, "not mxfp4_e2m1"),
        ({"ranks": 16}, "takes ranks 2, 4 or 8, not 16"),
        ({"shape": (1024, 5000)}, "takes h 1,024 to 8,192 in steps of 128, not 5,000"),
        ({"shape": (32768, 8192)}, "takes at most 99 MiB"),
        ({"shape": (1, 5120)}, "a multiple of 8 rows"),
        ({"algorithm": "doublering"}, "takes algorithm oneshot, not doublering"),
        ({"partial_format": "bfloat16"}, "has no partial_format"),
        (
            {"format": "float16", "algorithm": "fullmesh", "gather_format": "int8"},
            "no gather_format",
        ),
    ],
)
def test_what_the_real_operator_refuses(options, reason):
    got = predict_collective("all_reduce", **{"ranks": 8} | QUANT | options).refusals
    assert [reason in text for text in got] == [True] * bool(reason)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"algorithm": "switchwing"}, "algorithm doublering, not switchwing"),
        ({"format": "mxfp8"}, "format plain, not mxfp8_e4m3"),
        ({"ranks": 32, "algorithm": "auto"}, None),
        ({"shape": (1, 4096), "algorithm": "auto", "machine": "atlas-a3-aiv"}, None),
        ({"shape": (1, 4096), "algorithm": "doublering"}, "not 131,072"),
        ({"shape": (1 << 18, 4096), "ranks": 2}, "not 2,147,483,648"),
        ({"places": [*range(0, 16, 2), *range(1, 16, 2)]}, "placement adjacent, not scattered"),
        ({"machine": "ascend-950"}, "no all_gather was measured on ascend-950"),
    ],
)
def test_what_no_measurement_backs(options, reason):
    call = {"shape": (1024, 4096), "format": "bf16", "ranks": 16, "algorithm": "doublering"}
    got = predict_collective("all_gather", **call | {"machine": "atlas-a3"} | options).uncalibrated
    assert [reason in text for text in got] == [True] * bool(reason)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("matmul", {}, "op must be one of"),
        ("all_reduce", {"shape": (-1, 4)}, "at least 0"),
        ("all_reduce", {"shape": (1 << 30, 1 << 30)}, "limit of 2\\^40"),
        ("all_reduce", {"ranks": 2000}, "at most 1024"),
        ("all_reduce", {"shape": (), "format": "int8"}, "needs an axis"),
        ("all_reduce", {"machine": np.pi}, "machine must be one of"),
        ("all_gather", {"out_dtype": "float32"}, "all_gather has no option 'out_dtype'"),
    ],
)
def test_bad_arguments(op, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        predict_collective(op, **{"shape": 8, "format": "bf16", "ranks": 2} | options)
