"""`mc2emu run` with the fused operators, messages and traces."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from mc2emu import load, plan, reference, save
from mc2emu.npu._cube import Cube

from support import assert_same, with_turns

SHAPE = "--m 24 --k 40 --n 36 --ranks 3"
OPS = [
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "all_gather_matmul",
    "matmul_all_reduce_add_rms_norm",
]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("flags", "near", "least_db"),
    [
        ("--dtype fp32", None, 120),
        ("--dtype fp32 --accumulate float32", True, 120),
        ("--algorithm doublering --format mxfp8 --tile-m 3", None, 20),
        ("--dtype int8 --algorithm switchwing", None, 40),
        ("--dtype mxfp4 --accumulate float64", None, 40),
    ],
)
def test_generated_operands(report, op, flags, near, least_db):
    got = report(f"{op} {SHAPE} {flags}")
    assert got["matches_reference"]
    assert got["matmul"]["products_within_float32_error"] is near
    assert got["error"]["median_row_sqnr_db"] > least_db


@pytest.mark.parametrize("accumulate", ["cube", "float32", "float64"])
def test_a_wrong_product_is_caught(cli, monkeypatch, accumulate):
    multiply = Cube.multiply
    monkeypatch.setattr(Cube, "multiply", lambda *a: multiply(*a) * np.float32(1.0001))
    line = (
        f"run matmul_all_reduce {SHAPE} --dtype fp32 --transport threads --accumulate {accumulate}"
    )
    status, out, _ = cli(line)
    assert (status, "MISMATCH" in out) == (1, True)


def test_files_and_messages(report):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(np.float16) for shape in [(3, 24, 40), (3, 40, 36)])
    unit = plan(
        OPS[0], m=24, k=40, n=36, ranks=3, dtype="fp16", tile_m=1, algorithm="doublering"
    ).msg
    msg = with_turns(unit, (1, 4), (2, 10))
    Path("msg.bin").write_bytes(msg.to_bytes())
    Path("msg.json").write_text(msg.to_json().replace("turn_num", "turnNum"))
    for name, x in ("a", a), ("b", b):
        save(f"{name}.npy", x)
        save(f"{name}.bin", x)
    for flags in (
        "--a a.npy --b b.npy --msg msg.bin",
        f"--a a.bin --b b.bin --dtype fp16 {SHAPE} --msg msg.json",
    ):
        got = report(f"matmul_all_reduce --format int4 --output y.npy {flags}")
        assert got["algorithm"] == "doublering"
        assert got["matmul"]["turns"] == {"tiles": 1, "tile_m": 4, "tails": 2, "tail_m": 10}
        assert_same(
            list(load("y.npy")), reference.matmul_all_reduce(a, b, msg=msg, comm_format="int4")
        )
    for mode in 1, 4:
        Path("msg.bin").write_bytes(replace(msg, debug_mode=mode).to_bytes())
        got = report("matmul_all_reduce --a a.npy --b b.npy --msg msg.bin")
        assert (got["wire_bytes"] == 0) == (mode == 1)


@pytest.mark.parametrize(
    ("line", "engines"),
    [
        (f"matmul_all_reduce_add_rms_norm {SHAPE} --tile-m 6", {"cube": 4, "comm": 4, "vector": 4}),
        (f"all_gather_matmul {SHAPE} --tile-m 6", {"cube": 5, "comm": 4}),
        ("all_reduce --ranks 3", {"comm": 1}),
    ],
)
def test_the_trace(report, line, engines):
    got = report(f"{line} --trace trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["pid"], None]][names[event["pid"], event["tid"]]].append(event)
    for rank in range(3):
        own = tracks[f"rank {rank}"]
        links = {f"link to rank {to}": engines["comm"] for to in range(3) if to != rank}
        assert {track: len(slices) for track, slices in own.items()} == engines | links
        for slices in own.values():
            assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in pairwise(slices))
    assert sum(event["args"].get("bytes", 0) for event in events) == got["wire_bytes"]
