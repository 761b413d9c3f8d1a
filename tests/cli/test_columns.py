"""What commands print fits the terminal."""

import re
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from rich.cells import cell_len

from mc2emu.cli import _job_output
from mc2emu.cli._bench_table import BenchTable
from mc2emu.cli._columns import table, wrapped
from mc2emu.cli.commands._app import _parser
from mc2emu.machines._scope import Refusal

from support import MC2EMU, run

THREADS = "--ranks 2 --transport threads"
LONG = "uint4_bf16_g1024_sr"
LINES = [
    f"run all_reduce --shape 4,64 --format {LONG} --gather-format mxfp8 {THREADS}",
    f"run matmul_all_reduce --m 64 --k 64 --n 64 --format mxfp8 {THREADS}",
    f"run moe_dispatch --tokens 2 --hidden 64 {THREADS}",
    "compare all_reduce --error-rows 1",
    f"compare matmul_all_reduce --error-rows 1 --k 64 --scheme {'名' * 50}:format={LONG}",
    "compare moe --tokens 2 --hidden 256 --error-rows 1",
    f"bench all_reduce -b 8 -e 1M -f 64 -n 1 -w 0 -d {LONG} --algorithm auto {THREADS}",
    "plan matmul_all_reduce --format mxfp8 --ranks 16",
    "plan all_reduce --algorithm hierarchical --ranks 16 --format int8 --partial-format int8,int4",
    "calibrate times.csv --output mine.toml",
    "attention --scheduler row_group --seq 8192 --window 1024 --cores 20",
    "info",
]
TIMES = "op,ranks,dtype,bytes,time_us\n" + "".join(
    f"all_reduce,8,float32,{8**power},{50 + 8**power / 2e4}\n" for power in range(5, 10)
)


def widest(text):
    return max(map(cell_len, text.splitlines()))


def test_every_command_is_tried():
    assert {line.split()[0] for line in LINES} | {"exec", "step"} == _parser().commands.keys()


@pytest.mark.parametrize("line", LINES, ids=lambda line: "-".join(line.split()[:2]))
def test_a_command_fits_80_columns(cli, monkeypatch, line):
    monkeypatch.setenv("COLUMNS", "80")
    Path("times.csv").write_text(TIMES)
    status, out, err = cli(line)
    assert (status, err) == (0, "")
    assert widest(out) <= 80, out


def test_the_report_of_exec_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    figures = {"count": 10**6, "min_bytes": 4, "max_bytes": 1 << 32, "wire_bytes": 1 << 42}
    figures |= {"predicted_us": 1e9, "sqnr_db": 30.0, "ranks": 1024}
    call = {"op": "matmul_all_reduce_add_rms_norm", "format": LONG, "algorithm": "halvingdoubling"}
    notes = {
        "refusals": [Refusal("it", "op", "because " * 20)],
        "uncalibrated": [],
        "typical_error": None,
    }
    report = {"machine": "atlas-a2", "notes": ["as " * 40], "calls": [call | figures | notes]}
    report["calls"][0] |= {"group": "mesh_dp_shard", "group_ranks": range(0, 1024, 8)}
    report |= {"dry_run": False, "operators": [], "unknown_reads": {}}
    text, whole = (_job_output.as_text(report | figures, whole) for whole in (False, True))
    assert widest(text) <= 80
    assert "A wider terminal also shows: algorithm, bytes." in text
    assert "4 to 4,294,967,296" in whole


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
def test_bench_fits_at_gigabytes(monkeypatch, op):
    monkeypatch.setenv("COLUMNS", "80")
    clock = {"time_us": 1234567.8, "algbw_gb_per_s": 1234.56, "busbw_gb_per_s": 2345.67}
    notes = {"refusals": [], "uncalibrated": [], "typical_error": 0.1}
    row = {"size": 8 << 30, "count": 4 << 30, "type": LONG, "ranks": 8, "wrong": 0, "host": clock}
    sweep = BenchTable(op, "fullmesh", "atlas-a2", 8 << 30)
    assert widest(sweep.lines(row | {"predicted": clock | notes})) <= 80


def test_a_pipe_has_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "")
    assert 60 < widest(run(MC2EMU, "plan", "matmul_all_reduce").stdout) <= 80


@pytest.mark.parametrize("columns", [60, 80, 160])
def test_a_narrower_table_names_the_columns_that_it_leaves_out(cli, monkeypatch, columns):
    line = "compare all_reduce --error-rows 1 --formats int8,mxfp4"
    figures = re.compile(r"[\d,]+\.\d+x|[RU]\d")
    monkeypatch.setenv("COLUMNS", "200")
    wanted = figures.findall(cli(line)[1])
    monkeypatch.setenv("COLUMNS", str(columns))
    text = cli(line)[1]
    assert widest(text) <= columns
    assert sorted(figures.findall(text)) == sorted(wanted)
    assert bool(re.search(r"A wider terminal also shows:.*bound", text, re.S)) == (columns < 160)


@pytest.mark.parametrize("columns", [80, 200])
def test_a_row_of_bench_is_one_line_and_calibrate_knows_the_table(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    Path("all_reduce.txt").write_text(out := cli(f"bench all_reduce -b 1K -e 4K -f 2 {THREADS}")[1])
    rows = [line.split() for line in out.splitlines() if not line.startswith("#")]
    assert [len(cells) for cells in rows] == [12] * 3
    assert "this table is from mc2emu bench" in cli("calibrate all_reduce.txt --output m.toml")[2]


WORDS = st.text("ab 名_", max_size=90).map(str.strip)


@given(text=WORDS, width=st.integers(2, 40))
def test_wrapping_keeps_every_letter(text, width):
    lines = wrapped(text, width)
    assert max(map(cell_len, lines)) <= width
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")


@given(cells=st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=6), width=st.integers(40, 99))
def test_a_table_of_text_fits_and_keeps_every_letter(cells, width):
    text = table([f"c{i}" for i in range(len(cells))], list(zip(*cells, strict=True)), [], width)
    assert widest(text) <= width
    assert all(text.count(letter) == str(cells).count(letter) for letter in "ab名")
