"""The figures of `compare` and `run` hide nothing that would change a choice."""

import json
from pathlib import Path

import numpy as np
import pytest

from mc2emu import compare
from mc2emu.study.compare._rows import ranked

SUMS = {"algorithms": "fullmesh", "error_rows": 64}


def test_a_format_that_overflows_gets_no_star_and_its_rows_are_counted(cli):
    xs = np.random.default_rng(0).standard_normal((2, 64, 128), np.float32)
    xs[:, :28, 0] = 1e5
    rows = {
        x["format"]: x for x in compare("all_reduce", input=xs, formats=["bf16", "fp16"], **SUMS)
    }
    assert [rows[name]["pareto"] for name in ("bfloat16", "float16")] == [True, False]
    assert [rows[name]["non_finite_rows"] for name in ("bfloat16", "float16")] == [0, 28 / 64]
    assert rows["float16"]["worst_row_sqnr_db"] == -np.inf

    xs[1, :28, 0] = -1e5  # the sum is then NaN
    np.save("x.npy", xs)
    assert "44% of rows" in cli("compare all_reduce --input x.npy --formats fp16")[1]
    out = cli("run all_reduce --input x.npy --format fp16 --transport threads")[1]
    assert "44% of the rows are not finite" in " ".join(out.split())


def test_a_gain_within_the_noise_earns_no_star():
    def row(time, decibels):
        fields = {"predicted_time_us": time, "median_row_sqnr_db": decibels}
        fields |= dict.fromkeys(["scheme", "algorithm", "format", "tiling"], "")
        return fields | {"non_finite_rows": 0, "refusals": []}

    rows = [row(1, 30), row(2, 30.01), row(3, 30.08), row(4, 30.15), row(4, 29), row(5, np.inf)]
    assert [x["pareto"] for x in ranked(rows, rows[0])] == [True, False, False, True, False, True]


@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter", "matmul_all_reduce"])
def test_the_bits_are_the_mean_of_what_travels(op):
    rows = compare(op, formats=["bf16", "mxfp4"], m=64, n=256, **SUMS)
    plain, narrow = (next(x for x in rows if x["format"] == f) for f in ("bfloat16", "mxfp4_e2m1"))
    assert narrow["bits_per_element"] == 16 * narrow["wire_bytes"] / plain["wire_bytes"]
    assert narrow["bits_per_element"] == ((4.25 + 16) / 2 if op == "all_reduce" else 4.25)
    assert narrow["payload_bits_per_element"] == 4.25


@pytest.mark.parametrize("op", ["all_reduce", "moe"])
def test_too_many_error_rows_are_refused_at_once(cli, op):
    status, _, err = cli(f"compare {op} --error-rows 100000000")
    assert status == 2
    assert "65" in err


DOUBLING = """
from mc2emu.algorithms import Algorithm, Receive, Send, Sum

def steps(rank, size):
    for peer in (rank ^ 1 << bit for bit in range(size.bit_length() - 1)):
        yield [Send(peer, 0), Receive(peer, 0), Sum((rank, peer), 0)]

doubling = Algorithm("doubling", all_reduce=steps, blocks=1)
"""


@pytest.mark.parametrize("op", ["all_reduce", "matmul_all_reduce --m 16"])
def test_run_says_that_the_ranks_results_differ(cli, op):
    Path("own.py").write_text(DOUBLING)
    command = f"run {op} --format int4 --ranks 8 --transport threads"
    assert json.loads(cli(f"{command} --json")[1])["ranks_differ"] == 0
    command += " --algorithm own.py:doubling"
    assert json.loads(cli(f"{command} --json")[1])["ranks_differ"] > 0.5
    assert "but the ranks' results differ in" in " ".join(cli(command)[1].split())
