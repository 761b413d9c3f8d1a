"""mc2emu compare, bench and plan, and the scripts that draw the manual's figures."""

import csv
import io
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import mc2emu
from mc2emu import _extras
from mc2emu.runtime._executor import Executor

from support import ROOT, SIGN, example

SIGN_FILE = f"{ROOT}/scripts/formats/sign.py:sign"
RING_FILE = f"{ROOT}/scripts/algorithms/ring.py:ring"
PNG = b"\x89PNG"
SMALL = "compare all_reduce --m 8,512 --n 1024 --ranks 2,4 --formats bf16,int8 --error-rows 4"
NAMED = """
from dataclasses import replace
from mc2emu.algorithms import BUILTIN
def mesh(a, b): return replace(BUILTIN["fullmesh"], name=f"={a}+{b}$_^$\\x1b[2J")
"""


def test_compare_prints_the_same_rows_in_each_form(cli):
    sizes = {"m": [8, 512], "n": 1024, "ranks": [2, 4], "error_rows": 4}
    rows = mc2emu.compare("all_reduce", **sizes, formats=["bf16", "int8"])
    assert json.loads(cli(f"{SMALL} --json")[1]) == rows
    table = list(csv.DictReader(io.StringIO(printed := cli(f"{SMALL} --csv")[1])))
    assert [float(row["predicted_time_us"]) for row in table] == [
        r["predicted_time_us"] for r in rows
    ]

    status, text, err = cli(f"{SMALL} --csv rows.csv --plot rows.png")
    assert (status, err, Path("rows.csv").read_text()) == (0, "", printed)
    assert Path("rows.png").read_bytes().startswith(PNG)
    assert text.count("ranks of atlas-a2") == 4
    assert sum(line.startswith("*  ") for line in text.splitlines()) == sum(
        r["pareto"] for r in rows
    )
    assert "refused: atlas-a2 has no quant_all_reduce" in text
    assert "uncalibrated: no quant_all_reduce was measured" in text


def test_schemes_as_flags(cli):
    levels = "algorithm=hierarchical:ranks_per_server=2 format=int8 partial-format=int8,int4"
    flags = [
        *("--scheme", f"two levels: {levels} deterministic=false"),
        *("--scheme", f"own:algorithm={RING_FILE},format={SIGN_FILE},gather_format=same"),
        *("--baseline", "format=float16"),
    ]
    schemes = {
        "two levels": {
            "algorithm": mc2emu.algorithms.hierarchical(2),
            "format": "int8",
            "partial_format": ["int8", "int4"],
        },
        "own": {"algorithm": example("ring"), "format": SIGN, "gather_format": SIGN},
    }
    given = {"ranks": [2, 4], "error_rows": 2, "baseline": {"format": "float16"}}
    rows = mc2emu.compare("all_reduce", schemes=schemes, **given)
    line = "compare all_reduce --ranks 2,4 --error-rows 2"
    assert json.loads(cli(f"{line} --json", *flags)[1]) == rows

    status, text, _ = cli(f"{line} --curves c.png", *flags)
    assert (status, Path("c.png").read_bytes().startswith(PNG)) == (0, True)
    own = [row for row in rows if row["scheme"] == "own"][-1]
    assert f"baseline fullmesh, float16, {own['baseline_time_us']:,.1f} us" in text
    assert re.search(rf"own +ring +sign +same +\S+ +{own['speedup']:.2f}x +\S+ +1.5 ", text)
    assert "partial sums int8,int4" in text


@pytest.mark.parametrize(
    "problem",
    [
        "all_gather --m 8",
        "matmul_all_reduce --m 8 --k 64",
        "all_gather_matmul --m 8 --k 64",
        "moe --tokens 2 --hidden 256",
    ],
)
def test_compare_takes_a_codec(cli, problem):
    line = f"compare {problem} --algorithms fullmesh --error-rows 8 --json --formats"
    for row in json.loads(cli(line, SIGN_FILE)[1]):
        assert (row["format"], row["bits_per_element"]) == ("sign", 1.5)
        assert 1 < row["median_row_sqnr_db"] < 6


@pytest.mark.parametrize(
    "call",
    [
        f"all_reduce --algorithm {RING_FILE} --format {SIGN_FILE} --gather-format int8",
        "reduce_scatter --algorithm halvingdoubling --format int8 --partial-format int8,int4",
        "all_gather",
        "all_to_all --format mxfp4",
    ],
    ids=lambda call: call.split()[0],
)
def test_plan_predicts_the_collective_that_run_runs(cli, report, call):
    call += " --shape 12,256 --ranks 4 --dtype bfloat16"
    status, out, _ = cli(f"plan {call} --json --plot steps.png")
    planned, ran = json.loads(out), report(call)
    assert (status, Path("steps.png").read_bytes().startswith(PNG)) == (0, True)
    assert planned["predicted"]["wire_bytes"] == ran["wire_bytes"]
    assert planned["predicted"] == ran["predicted"]


def test_a_users_name_stays_text(cli):
    Path("own.py").write_text(NAMED)
    line = "compare all_gather --shape 4,64 --algorithms doublering,own.py:mesh:a=1,b=2"
    status, text, _ = cli(line, "--csv", "rows.csv", "--plot", "rows.svg")
    shown = "=1+2$_^$\\x1b[2J"
    assert (status, shown in text, shown in Path("rows.svg").read_text()) == (0, True, True)
    names = {row["algorithm"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())}
    assert names == {"doublering", f"'{shown}"}


@pytest.mark.parametrize("suffix", [".json", ".bin"])
def test_plan_writes_a_message_that_run_takes(cli, report, suffix):
    problem = "all_gather_matmul --m 640 --k 256 --n 2048 --ranks 2"
    status, out, _ = cli(f"plan {problem} --msg-out msg{suffix} --trace t.json --plot t.png --json")
    planned, ran = json.loads(out), report(f"{problem} --msg msg{suffix}")
    assert (status, planned["turns"], planned["predicted"]) == (
        0,
        ran["matmul"]["turns"],
        ran["predicted"],
    )
    assert ran["predicted"]["wire_bytes"] == ran["wire_bytes"]
    trace = json.loads(Path("t.json").read_text())
    end = max(event["ts"] + event["dur"] for event in trace["traceEvents"] if event["ph"] == "X")
    assert end == pytest.approx(planned["predicted"]["time_us"], abs=0.01)
    assert trace["otherData"]["clock"] == "predicted for atlas-a2"
    assert Path("t.png").read_bytes().startswith(PNG)


def test_plan_says_when_fusing_loses_and_what_the_npu_would_refuse(cli):
    _, out, _ = cli("plan matmul_reduce_scatter --m 8 --k 8192 --n 8192 --format int8")
    for words in "so it is slower", "would refuse this call", "uncalibrated":
        assert words in out


@pytest.mark.parametrize(
    ("op", "count", "bus"),
    [("all_reduce", 1, 1.5), ("reduce_scatter", 4, 0.75), ("all_gather", 4, 0.75)],
)
@pytest.mark.parametrize(("datatype", "width"), [("float", 4), ("mxfp4", 2)])
def test_bench_follows_nccl_tests(cli, op, count, bus, datatype, width):
    line = f"bench {op} -b 64 -e 4K -f 8 -n 2 -w 0 -d {datatype} --ranks 4 --transport threads"
    status, out, _ = cli(line, "--json")
    rows = json.loads(out)["rows"]
    assert [(r["size"], r["count"], r["wrong"]) for r in rows] == [
        (size, size // width // count, 0) for size in (64, 512, 4096)
    ]
    for row in rows:
        for clock in row["host"], row["predicted"]:
            assert clock["algbw_gb_per_s"] == pytest.approx(row["size"] / clock["time_us"] / 1e3)
            assert clock["busbw_gb_per_s"] == pytest.approx(clock["algbw_gb_per_s"] * bus)
    table = [line.split() for line in cli(line)[1].splitlines() if line[0] != "#"]
    assert (status, [cells[9] for cells in table]) == (
        0,
        [f"{r['predicted']['time_us']:.1f}" for r in rows],
    )


@pytest.mark.parametrize(
    ("flags", "sizes", "width", "ranks"),
    [
        ("all_reduce -b 32K -e 38K -i 3K -g 1", [32768, 35840, 38912], 4, 8),
        ("all_reduce_perf -t 1 -g 2 -b 1K -e 1K -d half -o sum -z 0 -G 0", [1024], 2, 2),
        ("all_reduce_test -b 1K -e 1K -i 0 -d bfp16 -o sum -r 0 -p 4", [1024], 2, 4),
        ("all_reduce -b 1K -e 2K -f 1.5 -d int8 -p 8 --ranks 2", [1024, 1536], 1, 2),
    ],
)
def test_bench_takes_a_line_from_nccl_tests_or_hccl_test(cli, flags, sizes, width, ranks):
    line = f"bench {flags} -n 1 -w 0 --transport threads"
    rows = json.loads(cli(line, "--json")[1])["rows"]
    assert [(r["size"], r["count"], r["ranks"]) for r in rows] == [
        (size, size // width, ranks) for size in sizes
    ]
    footer = r"^# Out of bounds values : 0 OK\n# Avg bus bandwidth    : [\d.e-]+$"
    assert re.search(footer, cli(line)[1], re.M)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter", "all_gather"])
def test_compare_makes_the_calls_that_run_makes(report, op, dtype):
    mc2emu.save("x.npy", np.random.default_rng(0).standard_normal((8, 16, 256)).astype(dtype))
    for row in mc2emu.compare(op, input="x.npy", formats=["bf16", "mxfp4"], algorithms="fullmesh"):
        got = report(f"{op} --input x.npy --format {row['format']}")
        assert row["wire_bytes"] == got["wire_bytes"]
        assert row["sqnr_db"] == pytest.approx(got["error"]["sqnr_db"])


def test_bench_counts_wrong_elements(cli, monkeypatch):
    run = Executor.run
    monkeypatch.setattr(Executor, "run", lambda *arguments: -run(*arguments))
    line = "bench all_reduce -b 40 -e 80 -i 40 -n 1 --ranks 2 --transport threads"
    (status, out, _), (unchecked, silent, _) = cli(line), cli(f"{line} -c 0")
    assert (status, ": 60 FAILED" in out, unchecked, silent.count("N/A")) == (1, True, 0, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare all_reduce --m 4,096", "--m must be numbers from 1"),
        ("compare all_reduce --csv --json", "cannot both be printed"),
        ("compare all_reduce --plot x.gif", "--plot must end in .png or .svg or .pdf"),
        ("compare all_reduce --machine none.toml", "none.toml: No such file"),
        ("compare all_reduce --curves x.png", "--curves needs a list of sizes"),
        ("compare all_reduce --scheme format=int8", "--scheme must begin with a name"),
        ("compare all_reduce --scheme a:format=int8 --scheme a:format=int4", "the name 'a' twice"),
        ("compare all_reduce --scheme a:int8", "takes options as key=value"),
        ("compare all_reduce --scheme a:colour=red", "scheme 'a' has the option 'colour'"),
        ("compare all_reduce --scheme a:format=int8 --baseline b", "one of the schemes a"),
        ("compare all_reduce --formats none.py:x", "none.py: No such file"),
        ("plan barrier", "OP must be one of reduce_scatter"),
        ("plan all_reduce --tile-m 64", "--tile-m does not apply to all_reduce"),
        ("plan all_reduce --shape 4,4 --m 4", "but not both"),
        ("plan matmul_all_reduce --shape 4,4", "--shape does not apply"),
        ("plan matmul_all_reduce --ranks 2000", "at most 1024"),
        ("plan matmul_all_reduce --msg-out x.json --trace x.json", "would overwrite"),
        ("plan matmul_all_reduce --trace none/t.json", "its folder does not exist"),
        ("bench all_reduce -o max", "-o must be sum"),
        ("bench all_reduce -b 1X", "-b must be a size"),
        ("bench all_reduce -b 2M -e 1M", "is less than -b"),
        ("bench all_reduce -b 8 -i 0", "more than 10,000 sizes"),
        ("bench all_reduce -b 900G", "of memory"),
        ("bench all_gather --gather-format int8", "has no option 'gather_format'"),
        ("calibrate none.csv --output mine.txt", "--output must end in .toml"),
        ("run all_reduce --machine atlas-a9", "machine must be one of"),
    ],
)
def test_bad_usage(cli, line, message):
    status, out, err = cli(line)
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True), err


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(_extras, "find_spec", lambda _: None)
    status, _, err = cli("plan matmul_all_reduce --plot t.png")
    assert (status, "pip install matplotlib" in err) == (2, True)


# The study of published schemes has tests of its own.
STUDIES = [x for x in sorted((ROOT / "scripts" / "studies").glob("*.py")) if x.stem != "schemes"]


@pytest.mark.parametrize("script", STUDIES, ids=lambda p: p.stem)
@pytest.mark.soak
def test_a_study_draws_its_figure(script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script.name, str(tmp_path / "figure.png"), "32"])
    figure = runpy.run_path(str(script))["figure"]
    # A chart has a line for each of three series, and a diagram has its ranks and arrows as text.
    for axes in figure.axes:
        series = [line for line in axes.lines if line.get_zorder() == 2]
        assert len(series) == 3 if axes.axison else axes.texts
    assert (tmp_path / "figure.png").read_bytes().startswith(PNG)
