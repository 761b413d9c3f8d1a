"""All-to-all: equal and uneven, plain and quantized, under any algorithm."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from mc2emu import predict_collective, quantize, record, reference, spawn
from mc2emu.algorithms import BUILTIN, Algorithm, Receive, ScheduleError, Send, Sum
from mc2emu.runtime import _executor

from support import BARE, FORMATS, PLAIN, assert_same, payloads


def through_rank_0(rank, size):
    """Every block goes by way of rank 0, which holds blocks that are neither from it nor for it."""
    pairs = [(s, d, s * size + d) for s in range(size) for d in range(size) if s != d]
    if rank == 0:
        yield [Receive(s, block) for s, _, block in pairs if s]
        yield [Send(d, block) for _, d, block in pairs if d]
    else:
        yield [Send(0, block) for s, _, block in reversed(pairs) if s == rank]
        yield [Receive(0, block) for _, d, block in reversed(pairs) if d == rank]


STAR = Algorithm("star", all_to_all=through_rank_0)
ALGORITHMS = pytest.mark.parametrize(
    "algorithm", ["fullmesh", "switchwing", STAR], ids=["fullmesh", "switchwing", "star"]
)


def test_each_rank_gets_its_rows_in_rank_order():
    counts = [[1, 0, 2], [0, 0, 0], [2, 1, 1]]
    inputs = [10 * rank + np.arange(sum(own)) for rank, own in enumerate(counts)]
    wanted = [([0, 20, 21], [1, 0, 2]), ([22], [0, 0, 1]), ([1, 2, 23], [2, 0, 1])]
    ours = spawn(
        lambda c: c.all_to_all(inputs[c.rank], send_counts=counts[c.rank], return_counts=True), 3
    )
    for got in ours, reference.all_to_all(inputs, send_counts=counts, return_counts=True):
        assert [(x.tolist(), received) for x, received in got] == wanted


def cases(size):
    rng = np.random.default_rng(size)
    for format in FORMATS + PLAIN:
        yield payloads(size, (2 * size + 1, 77), format), None
        counts = rng.integers(0, 3, (size, size))
        yield [payloads(1, (sum(c), 2, 161), format, r)[0] for r, c in enumerate(counts)], counts
    for dtype in bool, "i8", "U3", "float8_e5m2", [("a", "u1"), ("b", "f8")]:
        yield [np.arange(3 * r).astype(dtype) for r in range(size)], None
    yield payloads(size, (64 * size,), "mxint4"), None
    yield [np.empty((r, 0), np.float32) for r in range(size)], None
    last = size - 1  # only the very last part of 1-D tensors may end within a group
    counts = [[32] * last + [32 + 5 * (r == last)] for r in range(size)]
    yield [payloads(1, (sum(c),), "mxfp4", r)[0] for r, c in enumerate(counts)], counts


@pytest.mark.every_transport
@ALGORITHMS
def test_it_equals_the_reference_and_the_predicted_bytes(world, algorithm, monkeypatch):
    monkeypatch.setattr(_executor, "_WINDOW_ELEMENTS", 400)
    given = list(cases(world.size))

    def job(comm):
        with record(comm) as recording:
            results = [
                comm.all_to_all(
                    inputs[comm.rank],
                    send_counts=None if counts is None else counts[comm.rank],
                    algorithm=algorithm,
                )
                for inputs, counts in given
            ]
        assert recording.predict().bytes_sent[comm.rank] == comm.stats.bytes_sent
        return results

    for got, (inputs, counts) in zip(zip(*world.run(job), strict=True), given, strict=True):
        assert_same(got, reference.all_to_all(inputs, send_counts=counts, algorithm=algorithm))


def test_lanes_and_counts_that_only_some_ranks_give():
    def halves(rank, size):
        [step] = BUILTIN["fullmesh"].schedule("all_to_all", rank, size)
        for lane in 1, 0:
            yield [dataclasses.replace(action, lane=lane) for action in step]

    inputs, counts = payloads(3, (7, 96), "mxfp8"), [None, [7, 0, 0], None]
    mine = Algorithm("halves", all_to_all=halves, lanes=2)
    got = spawn(
        lambda c: c.all_to_all(inputs[c.rank], send_counts=counts[c.rank], algorithm=mine), 3
    )
    assert_same(got, reference.all_to_all(inputs, send_counts=counts))


@pytest.mark.soak
def test_200_ranks_have_more_blocks_than_mpi_has_tags():
    x = np.arange(200 * 200).reshape(200, 200)
    assert_same(spawn(lambda comm: comm.all_to_all(x[comm.rank]), 200), list(x.T.copy()))


@pytest.mark.parametrize(
    ("counts", "kind", "message"),
    [
        ([1, 1, 1], ValueError, "add up to 3, but x has 4 rows"),
        ([5, -1, 0], ValueError, "at least 0, got -1"),
        ([2, 2], ValueError, "one count for each of 3 ranks"),
        (4, ValueError, "one count for each"),
        ([1.5, 1.5, 1], TypeError, "whole number"),
    ],
)
def test_bad_counts_on_one_rank_raise_on_all(counts, kind, message):
    def job(comm):
        with pytest.raises(kind, match=message):
            comm.all_to_all(np.arange(4), send_counts=counts if comm.rank == 1 else None)
        return comm.all_to_all(np.arange(3)).tolist()

    assert spawn(job, 3, timeout=60) == [[0] * 3, [1] * 3, [2] * 3]


def test_a_quantized_vector_parts_only_between_groups():
    q = quantize(np.ones(64), "mxfp8")
    with pytest.raises(ValueError, match="only between groups of 32, but rank 0 sends 40"):
        spawn(lambda comm: comm.all_to_all(q, send_counts=[40, 24]), 2)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda r, p: [], "rank 0 never receives block 2"),
        (lambda r, p: [Send(p, 3 * r), Receive(p, 3 * p)], "rank 0 never receives block 2"),
        (lambda r, p: [Send(p, 2 * p + r)], "block 2 lane 0 is used before it has been received"),
        (lambda r, p: [Send(p, 2 * r + p), Receive(p, 2 * p + r), Sum((r, p), 3 * r)], "no unfin"),
    ],
)
def test_the_checker_refuses_a_wrong_schedule(step, message):
    with pytest.raises(ScheduleError, match=message):
        Algorithm("wrong", all_to_all=lambda r, _: [step(r, 1 - r)]).check("all_to_all", 2)


def test_the_predicted_time_has_one_quantizing_and_one_dequantizing():
    machine = dataclasses.replace(BARE, vector_gops=1)
    call = {"shape": (64, 1000), "format": "int8", "ranks": 8, "machine": machine}
    times = {
        piece.name: piece.stop_us - piece.start_us
        for piece in predict_collective("all_to_all", **call).timeline
    }
    # 5 and 3 instructions for each of 64,000 elements, and 8 rows with their scales on each link.
    assert times == pytest.approx({"quantize": 320, "transfer": 8.256, "dequantize": 192})
    assert predict_collective("all_to_all", **call, dtype=None).time_us == pytest.approx(8.256)


def test_every_command_takes_it(cli, report):
    got = report("all_to_all --ranks 3 --shape 8,64 --format mxfp4 --send-counts 5,0,3")
    assert (got["matches_reference"], got["wire_bytes"]) == (True, 16 * 34)
    assert got["predicted"]["wire_bytes"] == got["wire_bytes"]

    rows = json.loads(cli("compare all_to_all --shape 16,64 --formats bf16,mxfp8 --json")[1])
    assert {(row["algorithm"], row["wire_bytes"]) for row in rows} == {
        (name, 8 * 14 * row_bytes) for name in ("fullmesh", "switchwing") for row_bytes in (128, 66)
    }

    [row] = json.loads(cli("bench alltoall_perf -b 4K -e 4K -g 4 --transport threads --json")[1])[
        "rows"
    ]
    assert (row["size"], row["count"], row["wrong"]) == (4096, 256, 0)
    assert row["host"]["busbw_gb_per_s"] == pytest.approx(0.75 * row["host"]["algbw_gb_per_s"])

    Path("true.toml").write_text('base = "atlas-a2"\nlink_gb_per_s = 45')
    lines = ["op,ranks,dtype,bytes,time_us"]
    for count in 1 << 12, 1 << 20, 1 << 24, 1 << 28:
        call = {"shape": count, "format": "fp32", "ranks": 8, "machine": "true.toml"}
        lines.append(
            f"all_to_all,8,fp32,{4 * count},{predict_collective('all_to_all', **call).time_us}"
        )
    Path("t.csv").write_text("\n".join(lines))
    fitted = json.loads(cli("calibrate t.csv --json")[1])["constants"]
    assert fitted["link_gb_per_s"]["after"] == pytest.approx(45, rel=0.02)
