"""Fitting a machine to times that a known machine gave."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given

from mc2emu import plan, predict_collective, predict_fused
from mc2emu.calibration._tables import read_timings
from mc2emu.machines._files import parse_machine

from strategies import BLOWS, garble

HEADER = "op,ranks,algorithm,dtype,out_dtype,bytes,m,k,n,time_us"
TABLE = f"""{HEADER}
all_gather,16,doublering,bfloat16,,21810384,,,,176.75
all_gather_matmul,8,fullmesh,int8,float16,,1794,3072,1536,1415.125
matmul,1,,int8,float16,,14352,3072,1536,339.125
"""
ROW = "all_reduce,8,,float32,,4096,,,"
TRUE = dataclasses.replace(
    parse_machine("atlas-a2"), link_gb_per_s=45, step_us=4, cube_efficiency=0.7, turn_us=9
)


def fused_us(m, k, n, machine):
    problem = {"m": m, "k": k, "n": n, "ranks": 4, "dtype": "int8", "machine": machine}
    return predict_fused(plan("all_gather_matmul", **problem)).time_us


def test_it_finds_the_machine_in_spite_of_an_outlier(cli):
    lines = [HEADER]
    for m, k, n in itertools.product([128, 1024], [1024, 5120], [512, 4096]):
        lines.append(f"all_gather_matmul,4,,int8,,,{m},{k},{n},{fused_us(m, k, n, TRUE)}")
    for size, algorithm in itertools.product(
        [1 << 16, 1 << 22, 1 << 27], ["fullmesh", "doublering"]
    ):
        call = {"shape": size // 4, "format": "float32", "ranks": 8, "algorithm": algorithm}
        time = predict_collective("all_reduce", **call, machine=TRUE).time_us
        lines.append(f"all_reduce,8,{algorithm},float32,,{size},,,,{time}")
    lines.append("all_reduce,8,fullmesh,float32,,1000000,,,,9000")
    Path("times.csv").write_text("\n".join(lines))

    status, out, err = cli("calibrate times.csv --output mine.toml --json")
    assert (status, err) == (0, "")
    errors = json.loads(out)["errors"]["all_gather_matmul"]
    assert errors["after"]["p90_percent"] < 3 < 20 < errors["before"]["p90_percent"]
    assert errors["after"]["p90_percent"] < errors["left_out"]["p90_percent"]
    mine = parse_machine("mine.toml")
    assert mine.link_gb_per_s == pytest.approx(45, rel=0.05)
    assert (mine.network_gb_per_s, mine.accepts) == (TRUE.network_gb_per_s, TRUE.accepts)
    assert fused_us(640, 3072, 2048, mine) == pytest.approx(
        fused_us(640, 3072, 2048, TRUE), rel=0.05
    )
    inside, outside = (
        predict_collective("all_reduce", shape=length, format="fp32", ranks=8, machine="mine.toml")
        for length in (1 << 20, 1 << 30)
    )
    assert (inside.uncalibrated, len(outside.uncalibrated)) == ((), 1)


@pytest.mark.parametrize(
    ("changes", "fitted"),
    [
        ({"vector_gops": 1000}, {"vector_gops", "link_gb_per_s"}),
        ({"vector_gops": 300, "link_gb_per_s": 45}, {"vector_gops", "link_gb_per_s"}),
        ({"vector_gops": 1e5, "step_us": 5}, {"link_gb_per_s"}),  # memory is the slower by far
    ],
)
def test_only_what_the_rows_determine_is_called_fitted(cli, changes, fitted):
    true = dataclasses.replace(parse_machine("atlas-a2"), **changes)
    lines = ["op,ranks,dtype,bytes,format,time_us"]
    for size, format in itertools.product([1 << 16, 1 << 22, 1 << 26], ["bfloat16", "int8"]):
        time = predict_collective("all_reduce", shape=size, format=format, ranks=8, machine=true)
        lines.append(f"all_reduce,8,bfloat16,{2 * size},{format},{time.time_us}")
    Path("times.csv").write_text("\n".join(lines))
    got = json.loads(cli("calibrate times.csv --output mine.toml --json")[1])
    found = {name: constant["after"] for name, constant in got["constants"].items()}
    assert found == pytest.approx({name: getattr(true, name) for name in fitted}, rel=0.05)
    assert "step_us" in got["undetermined"]
    assert Path("mine.toml").read_text().count("# fitted") == len(fitted)


def test_a_chip_that_beats_the_starts_peak_gets_a_faster_clock(cli):
    true = dataclasses.replace(parse_machine("atlas-a2"), clock_ghz=3.6)
    shapes = itertools.product([1024, 4096], [4096, 8192], [8192])
    rows = [
        f"all_gather_matmul,4,,int8,,,{m},{k},{n},{fused_us(m, k, n, true)}" for m, k, n in shapes
    ]
    Path("times.csv").write_text("\n".join([HEADER, *rows]))
    got = json.loads(cli("calibrate times.csv --output mine.toml --json")[1])
    assert got["errors"]["all_gather_matmul"]["after"]["p90_percent"] < 5
    mine = parse_machine("mine.toml")
    assert (mine.cube_efficiency, mine.clock_ghz > 3) == (1, True)


@pytest.mark.parametrize(
    ("row", "time_us"),
    [
        ("83.886.080;1.150", 1150),
        ("83.886.080;1,150", 1.15),
        ("83,886,080;1.150", 1.15),
        ("83.886.080\t1.150", 1150),
        ('"83,886,080","1,150"', 1150),
        ("83886080,1.150", 1.15),
        ("83886080\t1.150", 1.15),
    ],
)
def test_any_cell_can_prove_the_decimal_mark(tmp_path, row, time_us):
    delimiter = next(mark for mark in ";\t," if mark in row)
    head = "op,ranks,dtype,bytes,time_us\nall_reduce,8,float32,".replace(",", delimiter)
    (tmp_path / "t.csv").write_text(head + row)
    [got] = read_timings(tmp_path / "t.csv", TRUE)
    assert (got.time_us, got.call.turn.shape) == (time_us, (83886080 // 4,))


@pytest.mark.parametrize(
    ("rows", "times"),
    [
        (["83886080;1.150", "1024;12.345"], [1.15, 12.345]),
        (["1024.0;12,345", "2048.0;13,3"], [12.345, 13.3]),
        (["83.886.080;1.150", "1024;12.5"], [1.15, 12.5]),
        (["8,39E+07;1.150", "1024;12.5"], [1.15, 12.5]),
        (["1024.0;12,345", "2048.0;13,345"], None),
        (["512.000\t1.150"], None),
        (["512;1.150"], None),
    ],
)
def test_a_columns_own_cells_decide_first(tmp_path, rows, times):
    delimiter = "\t" if "\t" in rows[0] else ";"
    lines = ["op,ranks,dtype,bytes,time_us".replace(",", delimiter)]
    lines += ["all_reduce,8,float32,".replace(",", delimiter) + row for row in rows]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    if times is None:
        with pytest.raises(ValueError, match="could be thousands or a fraction"):
            read_timings(tmp_path / "t.csv", TRUE)
    else:
        assert [row.time_us for row in read_timings(tmp_path / "t.csv", TRUE)] == times


def test_neither_of_two_constants_is_fitted_where_only_their_sum_shows(cli):
    true = dataclasses.replace(parse_machine("atlas-a2"), step_us=12)
    lines = ["op,ranks,dtype,bytes,time_us"]
    for ranks, size in itertools.product([2, 8], [1 << 14, 1 << 18, 1 << 22, 1 << 26]):
        call = {"shape": size // 2 // ranks, "format": "bfloat16", "ranks": ranks}
        time_us = predict_collective("all_gather", machine=true, **call).time_us
        lines.append(f"all_gather,{ranks},bfloat16,{size},{time_us}")
    Path("times.csv").write_text("\n".join(lines))
    got = json.loads(cli("calibrate times.csv --json")[1])
    assert {"step_us", "collective_launch_us"} <= got["undetermined"].keys()


def test_a_few_rows_are_too_few_to_leave_out(cli):
    Path("times.csv").write_text(TABLE)
    status, out, _ = cli("calibrate times.csv --machine atlas-a3")
    assert (status, out.count("too few rows")) == (0, 3)


def european(text):
    return text.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        european(TABLE),
        "sep=;\r\n" + european(TABLE).replace("\n", "\r\n"),
        european(TABLE).replace("1415,", "1.415,").replace("21810384", "21\u202f810\u202f384"),
        TABLE.replace(",", "\t"),
        TABLE.replace("21810384", '"21,810,384"').replace("1794", "1794.0"),
        "\ufeffOur lab, in May\n\n" + TABLE.upper().replace("\n", "\n,,,\n\n"),
        TABLE.replace("1794", '"1,794"'),
        european(TABLE).replace("1794", "1.794"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", " , ").replace("time_us", "Time us"),
        TABLE.replace("\n", ",note\n") + "# the end",
    ],
    ids=range(11),
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "clean.csv").write_text(TABLE)
    (tmp_path / "other.csv").write_bytes(text.encode())
    got = read_timings(tmp_path / "other.csv", TRUE)
    clean = read_timings(tmp_path / "clean.csv", TRUE)
    assert [row.graph for row in got] == [row.graph for row in clean]
    assert [row.time_us for row in got] == [176.75, 1415.125, 339.125]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("176.75", "fast", "line 2: time_us must be a number above 0, got 'fast'"),
        ("176.75", "0", "line 2: time_us must be"),
        ("176.75", "176,75", "line 2 has 11 fields"),
        (TABLE, f'{HEADER}\n{ROW},"1,415"', "time_us '1,415' could be thousands or a fraction"),
        ("1794", "1.794", "line 3: m '1.794' could be thousands"),
        ("1794", "", "line 3: m must be a whole number"),
        ("doublering", "oneshot", "line 2: algorithm oneshot offers all_reduce"),
        ("matmul,1", "gemm,1", "line 4: op must be one of"),
        ("ranks", "OP", "the column op twice"),
        (",dtype", ",type", "no column dtype"),
        ("time_us", "time_ms", "no line is a header"),
        (TABLE, HEADER, "has no measurements"),
    ],
    ids=range(12),
)
def test_a_bad_row_is_named(cli, old, new, message):
    Path("t.csv").write_text(TABLE.replace(old, new))
    status, out, err = cli("calibrate t.csv --output mine.toml")
    assert (status, out, err.count("\n"), Path("mine.toml").exists()) == (2, "", 1, False)
    assert err.startswith("mc2emu: error: t.csv")
    assert message in err


@given(blows=BLOWS)
def test_a_garbled_table_is_read_or_named(tmp_path, blows):
    (path := tmp_path / "t.csv").write_bytes(garble(TABLE.encode(), blows))
    try:
        outcome = len(read_timings(path, TRUE)) <= 3
    except ValueError as error:
        outcome = str(error).startswith(str(path))
    assert outcome
