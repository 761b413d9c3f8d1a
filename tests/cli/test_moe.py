"""`run`, `compare` and the layer script, for expert parallelism."""

import json
import runpy
import sys

import numpy as np
import pytest

from mc2emu import compare, predict_moe, save
from mc2emu.files import _rankfiles

from support import ROOT

SIZES = "--tokens 5 --hidden 96 --experts 12 --top-k 3"
OPS = "moe_dispatch", "moe_combine", "moe_combine_add_rms_norm", "alltoallv_gmm", "gmm_alltoallv"


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("flags", ["--ranks 3 --format mxfp8 --skew 2", "--ranks 2"])
def test_run(report, op, flags):
    got = report(f"{op} {SIZES} {flags} --machine ascend-950")
    assert got["matches_reference"]
    assert got["predicted"]["wire_bytes"] == got["wire_bytes"] > 0


@pytest.mark.parametrize("op", ["matmul_all_to_all", "all_to_all_matmul"])
def test_run_with_an_even_all_to_all(report, op):
    got = report(f"{op} --ranks 3 --m 24 --k 96 --n 96 --tile-m 3 --format int8")
    assert got["matches_reference"]
    assert got["predicted"]["wire_bytes"] == got["wire_bytes"] > 0


@pytest.mark.parametrize("shape", [(2, 3, 1), (6, 1)])
def test_a_file_of_expert_ids(report, cli, shape):
    save("ids.npy", np.reshape([0, 0, 3, 0, 1, 1], shape))
    flags = "--expert-ids ids.npy --ranks 2 --experts 4 --hidden 32"
    assert report(f"moe_dispatch {flags}")["wire_bytes"] == 4 * 64
    _, out, _ = cli(f"compare moe {flags} --formats bf16 --algorithms fullmesh --json")
    assert [row["wire_bytes"] for row in json.loads(out)] == [4 * 64] * 2
    status, _, err = cli("compare moe --expert-ids ids.npy --ranks 2 --experts 2")
    assert (status, "outside 0 to 1" in err) == (2, True)


def test_the_input_gives_the_sizes(report):
    save("x.npy", np.ones((2, 5, 64), np.float32))
    got = report("moe_dispatch --input x.npy --experts 2")
    assert got["wire_bytes"] == 2 * 5 * 64 * 4


def test_the_input_is_read_no_more_often_than_a_collectives(report, monkeypatch):
    save("x.npy", np.ones((2, 5, 64), np.float32))
    reads, read_all = [], _rankfiles.read_all
    monkeypatch.setattr(_rankfiles, "read_all", lambda *a: reads.append(a) or read_all(*a))
    report("all_gather --input x.npy")
    usual = len(reads)
    report("moe_dispatch --input x.npy --experts 2")
    assert len(reads) == 2 * usual > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run moe_dispatch --n 5", "--n does not apply"),
        ("run gmm_alltoallv --accumulate float32", "--accumulate does not apply"),
        ("compare moe --skew -1", "from 0 to 100"),
        ("compare moe --expert-ids ids.npz", "one top_k"),
        ("compare moe --expert-ids ids.npz --experts 2", "rank 1's expert_ids[0, 1] is 2"),
    ],
)
def test_bad_flags(cli, line, message):
    np.savez("ids.npz", rank0=[[0]], rank1=[[1, 2]])
    status, _, err = cli(line + " --transport threads" * line.startswith("run"))
    assert (status, message in err) == (2, True), err


def test_the_hierarchy_gains_nothing_within_one_server():
    call = {"ranks": 16, "hidden": 1024, "machine": "atlas-a3"}
    mesh, relayed = (predict_moe("moe_dispatch", server_ranks=x, **call) for x in (0, 16))
    assert relayed.time_us >= mesh.time_us


def test_compare_gives_each_half_its_own_int8_and_offers_the_hierarchy():
    sizes = {"ranks": 16, "tokens": 2, "hidden": 1024, "experts": 32}
    rows = compare("moe", formats=["bf16", "token_int8"], **sizes)
    found = {(row["op"], row["algorithm"], row["format"]): row for row in rows}
    assert {algorithm for _, algorithm, _ in found} == {"fullmesh", "switchwing", "hierarchy"}
    for op, format in ("moe_dispatch", "token_int8"), ("moe_combine", "combine_int8"):
        row = found[op, "fullmesh", format]
        assert row["predicted_time_us"] == predict_moe(op, comm_format=format, **sizes).time_us
        assert 35 < row["median_row_sqnr_db"] < 50
    assert not found["moe_combine", "hierarchy", "combine_int8"]["refusals"]
    assert found["moe_combine", "fullmesh", "combine_int8"]["refusals"]


@pytest.mark.parametrize("op", OPS)
def test_the_busiest_rank_sets_the_time(op):
    """Each rank sends the same rows: to its neighbour, or all to the same rank."""
    even, skewed = (
        predict_moe(
            op, expert_ids=[np.full((512, 1), x) for x in to], experts=8, machine="atlas-a3"
        )
        for to in ([1, 2, 3, 4, 5, 6, 7, 0], [1, 0, 0, 0, 0, 0, 0, 0])
    )
    assert skewed.wire_bytes == even.wire_bytes
    assert skewed.time_us > 2 * even.time_us


def test_the_layer_script(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["moe_layer.py", "--tokens", "8", "--hidden", "128"])
    runpy.run_path(str(ROOT / "scripts" / "moe_layer.py"), run_name="__main__")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    decibels = {row[1]: float(row[2]) for row in rows}
    assert decibels["float32"] > 110 > decibels["int8"] > 35 > decibels["mxfp8_e4m3"] > 20
    assert min(decibels.values()) > 10
