"""What calibrate takes beside a plain table: benchmarks' output, own algorithms and host clocks."""

import dataclasses
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given

from mc2emu import predict_collective
from mc2emu.calibration._calibrate import calibrate
from mc2emu.calibration._tables import read_timings
from mc2emu.machines._files import parse_machine
from mc2emu.timing import _traffic

from strategies import BLOWS, garble
from support import ROOT, example

A2, A3 = parse_machine("atlas-a2"), parse_machine("atlas-a3")
TRUE = dataclasses.replace(A2, link_gb_per_s=45)

NCCL = """\
# Collective test starting: reduce_scatter_perf
# nThread 1 nGpus 1 minBytes 8 maxBytes 134217728 step: 2(factor) warmup iters: 5 iters: 20
#
# Using devices
#  Rank  0 Group  0 Pid   4001 on     node-a device  0 [0x07] Some card
#  Rank  1 Group  0 Pid   4002 on     node-b device  0 [0x07] Some card
#
#                                               out-of-place             in-place
#     size    count  type redop root     time  algbw  busbw #wrong     time  algbw  busbw #wrong
#      (B)  (elements)                   (us) (GB/s) (GB/s)            (us) (GB/s) (GB/s)
         0        0  half   sum   -1     0.21   0.00   0.00      0     0.20   0.00   0.00      0
node-a:4001:4001 [0] NCCL INFO Launch mode Parallel
      1024      256  half   sum   -1    31.25   0.03   0.02      0    30.11   0.03   0.02      0
 134217728 33554432  half   sum   -1  1.2e+04  11.18   5.59    N/A    11998  11.19   5.59    N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 1.87
#
# Collective test concluded: reduce_scatter_perf
"""
HCCL = """\
$ mpirun -f hostfile -n 16 /opt/tools/hccl_test/bin/alltoall_test -b 8K -e 64M -f 2 -d bfp16 -p 8
the minbytes is 8192, maxbytes is 67108864, iters is 20, warmup_iters is 5
data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:
8192              |     125.31     |       0.06537        | success
67108864          |    1764.55     |       38.03172       | success
"""


def read(tmp_path, text, name="out.txt", **defaults):
    (tmp_path / name).write_bytes(text.encode())
    return [
        (
            row.op,
            row.call.ranks,
            str(row.call.turn.payload),
            row.call.turn.size_shape,
            row.call.machine.places,
            row.time_us,
        )
        for row in read_timings(tmp_path / name, A2, defaults)
    ]


NCCL_ROWS = [
    ("reduce_scatter", 2, "float16", (512,), (0, 8), 31.25),
    ("reduce_scatter", 2, "float16", (1 << 26,), (0, 8), 12000),
]
HCCL_ROWS = [
    ("all_to_all", 16, "bfloat16", (16, 256), None, 125.31),
    ("all_to_all", 16, "bfloat16", (16, 1 << 21), None, 1764.55),
]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (NCCL, NCCL_ROWS),
        (HCCL, HCCL_ROWS),
        (NCCL + HCCL + NCCL, NCCL_ROWS + HCCL_ROWS + NCCL_ROWS),
        ("\ufeff" + HCCL.replace("\n", "\r\n").replace("aveg", "avg"), HCCL_ROWS),
        (HCCL + HCCL.partition("\n")[2], 2 * HCCL_ROWS),
        ("me@lab:~/nccl_test $ date\nStarting bw_test\n" + NCCL, NCCL_ROWS),
        (HCCL.replace(" /opt", " \\\n /opt").replace(" -d", " \\\n -d"), HCCL_ROWS),
        (NCCL.partition("\n")[2], NCCL_ROWS),
        (NCCL.replace("Group  0 ", "").replace(" sum ", " "), NCCL_ROWS),
    ],
    ids=range(9),
)
def test_what_the_benchmarks_print(tmp_path, text, rows):
    assert read(tmp_path, text) == rows


UNRANKED = re.sub(r"#  Rank.*\n", "", NCCL)
LOG = "node-a:4001:4001 [0] NCCL INFO Connected all rings\n"


@pytest.mark.parametrize(
    "text",
    [
        re.sub(r"(?m)^", "[1,0]<stdout>:", NCCL),
        re.sub(r"(?m)^", "[prterun-a-7@1,0]<stdout>: ", NCCL).replace("-1 ", "-1[1,0]<stdout>: "),
        re.sub(r"(?m)^", " 0: ", NCCL),
        re.sub(r"(?m)^", "[0] ", NCCL),
        re.sub(r"(?m)(  0|N/A)$", r"\1  2026-05-01 10:20:30", NCCL).replace(
            "#wrong\n", "#wrong  timestamp\n"
        ),
        NCCL.replace("-1    31.25", f"-1{LOG}{LOG}    31.25"),
        NCCL.replace("N/A    11998", f"N/A{LOG}    11998"),
        NCCL.replace("0    30.11", f"0\n{LOG}    30.11"),
        NCCL.replace("1.87", "1.87 FAILED"),
        NCCL.replace("0    30.11", f"0{LOG}    30.11").replace("node-a:", "4f3a9c1b2d7e:"),
    ],
    ids=range(10),
)
def test_tags_timestamps_and_logs_change_no_row(tmp_path, text):
    assert read(tmp_path, text) == NCCL_ROWS


@pytest.mark.parametrize(
    ("launcher", "flags", "ranks"),
    [
        ("srun -N 2 --ntasks-per-node=8", {}, 16),
        ("srun --nodes=2 --ntasks 16", {}, 16),
        ("srun -n16", {}, 16),
        ("nice -n 10 mpirun -n 16", {}, 16),
        ("jsrun -n 2 -a 8", {"ranks": "16"}, 16),
        ("mpirun -n 8 ./alltoall_test -p 8 : -n 8", {"ranks": "16"}, 16),
        ("mpirun -n $NP", {"ranks": "16"}, 16),
        ("$LAUNCH", {"ranks": "16"}, 16),
        ("", {"ranks": "16"}, 16),
        ("", {}, 8),
    ],
)
def test_the_ranks_of_hccl_test(tmp_path, launcher, flags, ranks):
    text = HCCL.replace("mpirun -f hostfile -n 16", launcher)
    assert [row[1] for row in read(tmp_path, text, **flags)] == [ranks] * 2


@pytest.mark.parametrize("flags", ["-g 4", "-t 2 -g 2", "-g $G"])
def test_each_process_of_nccl_tests_may_have_several_ranks(tmp_path, flags):
    text = UNRANKED.replace("nGpus 1", "nGpus 4")
    assert read(tmp_path, f"mpirun -np 2 ./reduce_scatter_perf {flags}\n{text}")[0][1] == 8


def test_hccl_tests_npus_per_server_give_the_places(tmp_path):
    got = read(tmp_path, HCCL.replace("-n 16", "-n 4").replace("-p 8", "-p 2"))
    assert got[0][4] == (0, 1, 8, 9)


@pytest.mark.parametrize("start", ["ascend-950", ROOT / "tests" / "data" / "version1.toml"])
def test_a_start_with_a_constant_at_its_limit_still_moves(tmp_path, start):
    rows = (
        f"all_gather,8,bf16,{1 << power},{5 + (1 << power) / 8e5}" for power in range(12, 30, 2)
    )
    (path := tmp_path / "t.csv").write_text("\n".join(["op,ranks,dtype,bytes,time_us", *rows]))
    done = calibrate(read_timings(path, machine := parse_machine(start)), machine)
    assert abs(done.after).max() < 0.05 < 0.5 < abs(done.before).max()


def test_the_files_name_and_the_flags_say_what_the_output_does_not(tmp_path):
    bare = HCCL.partition("\n")[2]
    assert read(tmp_path, bare, "AllToAll-16p.log", ranks="16", dtype="bf16") == HCCL_ROWS
    assert read(tmp_path, bare, op="all_reduce", ranks="4")[0][:4] == (
        "all_reduce",
        4,
        "float32",
        (2048,),
    )
    assert read(tmp_path, HCCL, "all_reduce.log", op="all_gather", ranks="4") == HCCL_ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HCCL.partition("\n")[2], "line 3: the row has no op; add that column or give --op"),
        (HCCL.replace("-n 16", "").replace("-p 8", ""), "give --ranks"),
        (HCCL.replace("alltoall", "barrier"), "op must be one of"),
        (HCCL.replace("success", "failed"), "line 4: the benchmark's own check failed"),
        (NCCL.replace("N/A", "12"), "line 14: the benchmark's own check failed"),
        (HCCL.replace("125.31", "1000.00").replace("1764.55", "1000.00"), "simulator"),
        (HCCL[: HCCL.index("64.55")], "line 5: the row has 2 fields"),
        (HCCL[: HCCL.index("8192  ")], "has no measurements"),
        (HCCL.replace("-n 16", "-n $NP"), "give --ranks"),
        (HCCL.replace("mpirun -f hostfile -n 16", "srun -N 2"), "give --ranks"),
        (HCCL + HCCL.replace("alltoall", "all_gatherv"), "got 'all_gatherv'"),
        (HCCL + HCCL.replace("alltoall_test", "mine.sh"), "line 9: the row has no op"),
        (NCCL.replace("   time ", "cputime "), "line 9: cputime is the host's"),
        (HCCL + "rank id 3, check result failed, total err is 2\n", "line 6: the benchmark's own"),
        (NCCL.replace("0 OK", "2 FAILED"), "line 15: the benchmark's own check failed"),
        (NCCL.replace("Rank  1", "Rank 15"), "16 ranks, but only 2 of its Rank lines"),
        (NCCL[: NCCL.index("    31.25")] + LOG, "ends in the middle of a line"),
    ],
    ids=range(17),
)
def test_output_that_cannot_be_used(cli, text, message):
    Path("out.txt").write_text(text)
    status, out, err = cli("calibrate out.txt")
    assert (status, out, err.startswith("mc2emu: error: out.txt")) == (2, "", True)
    assert message in err


def test_our_own_benchmarks_times_are_no_measurements(cli):
    Path("all_reduce.txt").write_text(
        cli("bench all_reduce -b 1K -e 1K -g 2 --transport threads")[1]
    )
    status, _, err = cli("calibrate all_reduce.txt --ranks 2")
    assert (status, "mc2emu bench" in err) == (2, True)


@given(blows=BLOWS)
def test_garbled_output_is_read_or_named(tmp_path, blows):
    (path := tmp_path / "out.txt").write_bytes(garble((NCCL + HCCL).encode(), blows))
    try:
        outcome = len(read_timings(path, A2)) <= 5
    except ValueError as error:
        outcome = str(error).startswith(str(path))
    assert outcome


def test_a_row_with_no_algorithm_has_the_machines(tmp_path):
    rows = (f"all_reduce,8,bf16,{1 << power},50" for power in (12, 20, 28))
    (path := tmp_path / "t.csv").write_text("\n".join(["op,ranks,dtype,bytes,time_us", *rows]))
    got = [
        row.call.turn.algorithm.name for row in read_timings(path, parse_machine("atlas-a3-aiv"))
    ]
    assert got == ["oneshot", "fullmesh", "doublering"]


@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        ("lab/Ring.py:ring", "--algorithm auto --algorithm lab/Ring.py:ring"),
        ("ring", "--algorithm lab/Ring.py:ring"),
    ],
)
def test_an_own_algorithm_with_a_gather_format_is_fitted_and_backed(cli, cell, flags):
    Path("lab").mkdir()
    shutil.copy(ROOT / "scripts" / "algorithms" / "ring.py", "lab/Ring.py")
    call = {"format": "int8", "ranks": 4, "algorithm": example("ring"), "gather_format": "int8"}
    lines = ["op,ranks,algorithm,dtype,format,gather_format,bytes,time_us"]
    for power in range(18, 30, 2):
        time = predict_collective("all_reduce", shape=1 << power, machine=TRUE, **call).time_us
        lines.append(f"all_reduce,4,{cell},bfloat16,int8,int8,{2 << power},{time}")
    Path("lab/t.csv").write_text("\n".join(lines))
    assert cli(f"calibrate lab/t.csv --output mine.toml {flags}")[::2] == (0, "")

    call |= {"shape": 1 << 25, "machine": "mine.toml"}
    got = predict_collective("all_reduce", **call)
    wanted = predict_collective("all_reduce", **call | {"machine": TRUE})
    assert (got.time_us, got.typical_error < 0.03) == (
        pytest.approx(wanted.time_us, rel=0.02),
        True,
    )
    [reason] = predict_collective("all_reduce", **call | {"gather_format": None}).uncalibrated
    assert reason.endswith("gather_format int8, not plain")


@pytest.mark.parametrize("cell", [f"{subprocess.__file__}:getoutput:cmd=touch RAN", "own.py:x"])
def test_a_table_runs_no_code(cli, cell):
    Path("own.py").write_text("open('RAN', 'w').close()")
    Path("t.csv").write_text(
        f"op,ranks,algorithm,dtype,bytes,time_us\nall_reduce,4,{cell},fp32,8,9"
    )
    status, _, err = cli("calibrate t.csv")
    assert not Path("RAN").exists()
    assert status == 2
    assert "load it with --algorithm" in err


def test_each_file_with_a_host_clock_gets_a_constant(cli):
    hosts = {"device.csv": 0, "a.csv": 90, "b.csv": 400}
    for name, host_us in hosts.items():
        lines = ["op,ranks,dtype,bytes,time_us,clock"]
        for ranks, power in itertools.product([2, 8], range(12, 30, 3)):
            call = {"shape": 1 << power, "format": "fp32", "ranks": ranks, "machine": TRUE}
            time = predict_collective("all_reduce", **call).time_us + host_us
            lines.append(f"all_reduce,{ranks},fp32,{4 << power},{time},{'Host' * bool(host_us)}")
        Path(name).write_text("\n".join(lines))
    got = json.loads(cli(f"calibrate {' '.join(hosts)} --json")[1])
    assert got["host_us"] == pytest.approx({"a.csv": 90, "b.csv": 400}, rel=0.02)
    assert got["constants"]["link_gb_per_s"]["after"] == pytest.approx(45, rel=0.02)


def test_no_kind_of_collective_is_traced_twice(tmp_path, monkeypatch):
    made, make = [], _traffic.Traffic
    monkeypatch.setattr(_traffic, "Traffic", lambda call: made.append(call) or make(call))
    groups = itertools.product([1, 2], [2, 3, 4, 5, 6], [32, 64, 256, 512], ["int8", "int4"])
    rows = (f"all_gather,{p},bf16,{f},{g},{size << 20},{99 * size}" for size, p, g, f in groups)
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["op,ranks,dtype,format,group,bytes,time_us", *rows])
    )
    calibrate(read_timings(path, A2), A2)
    assert len(made) == len(set(made)) > 32


def test_the_example_of_a_gpu_server_is_fitted_from_nccl_tests(cli):
    """A ring sends 2 (N - 1) / N of an all-reduce's bytes, here at 370 GB/s after 25 us."""
    lines = [f"#  Rank  {r} Group  0 Pid 1 on node device  {r} [0x07] Some card" for r in range(8)]
    lines += ["# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"]
    for size in (1 << power for power in range(10, 34, 2)):
        us = f"{25 + size * 1.75 / 370e3:.2f} 0 0 0"
        lines.append(f"{size} {size // 4} float sum -1 {us} {us}")
    Path("all_reduce.txt").write_text("\n".join(["# Using devices", *lines]))
    example = ROOT / "scripts" / "examples" / "gpu_switch.toml"
    assert cli(f"calibrate all_reduce.txt --machine {example} --output mine.toml")[::2] == (0, "")
    call = {"shape": 3 << 26, "format": "float32", "ranks": 8, "machine": "mine.toml"}
    got = predict_collective("all_reduce", **call)
    assert (got.algorithm, got.refusals, got.uncalibrated) == ("ring", (), ())
    assert got.time_us == pytest.approx(25 + (12 << 26) * 1.75 / 370e3, rel=0.01)
