import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import mc2emu
from mc2emu import plan, predict_fused, reference
from mc2emu.machines._files import parse_machine
from mc2emu.timing._plan import call_of

# Answers of the host code of CANN's ops-transformer (2026-08-21), compiled and run on a CPU.
with (Path(__file__).parents[1] / "data" / "vendor_cuts.csv").open() as file:
    ANSWERS = list(csv.DictReader(file))
MACHINES = {"a2": "atlas-a2", "a2-b4": "ascend-910b4", "a3": "atlas-a3", "950": "ascend-950"}
ONE = np.ones(1, np.float16)
OPTIONS = {
    "": {},
    "deterministic": {"deterministic": True},
    "int8comm": {"comm_quant_scale_1": ONE, "comm_quant_scale_2": ONE},
    "fp8comm": {"comm_format": "fp8_e4m3"},
    "ccu": {"comm_mode": "ccu"},
}
AR, RS, AG = "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"


def arguments(row):
    machine = parse_machine(MACHINES[row["machine"]])
    return {
        **{name: int(row[name]) for name in ("m", "k", "n", "ranks")},
        "dtype": {"fp8": "float8_e4m3fn"}.get(row["dtype"], row["dtype"]),
        "machine": dataclasses.replace(machine, cube_cores=int(row["cores"])),
        **OPTIONS[row["option"]],
    }


def test_every_answer_of_the_vendors_host_is_ours_and_its_message_is_read_back():
    assert len(ANSWERS) == 400
    for row in ANSWERS:
        wanted = tuple(int(row[name]) for name in ("tile_cnt", "tile_m", "tail_cnt", "tail_m"))
        made = plan(row["op"], tile_m="vendor", **arguments(row))
        assert call_of(made).cut == wanted, row
        assert (made.msg.turn_num, made.msg.tail_num) == (wanted[0] + wanted[2], wanted[2])
        msg = mc2emu.Mc2Msg.from_bytes(made.msg.to_bytes())
        assert call_of(plan(row["op"], msg=msg, **arguments(row))).cut == wanted, row


def test_every_cut_covers_its_rows():
    rng = np.random.default_rng(0)
    for row in ANSWERS * 3:
        given = arguments(row)
        given |= {x: int(2 ** rng.uniform(low, 15)) for x, low in [("m", 0), ("k", 8), ("n", 0)]}
        rows = given["m"]
        given["m"] *= given["ranks"] if row["op"] == RS else 1
        tiles, tile_m, tails, tail_m = plan(row["op"], tile_m="vendor", **given)._call.cut
        assert tiles * tile_m + tails * tail_m == rows, given
        assert min(tiles, tile_m, tail_m if tails else 1) > 0, given


@pytest.mark.parametrize("op", [AR, RS, AG])
@pytest.mark.parametrize("machine", ["atlas-a2", "atlas-a3", "ascend-950"])
def test_the_vendors_message_runs_with_or_without_a_machine(op, machine):
    if (op, machine) == (AR, "atlas-a3"):
        machine = "ascend-910b4"
    rng, ranks, (m, k, n) = np.random.default_rng(1), 4, (2600, 256, 96)
    a, b = ([rng.normal(size=x).astype("f2") for _ in range(ranks)] for x in [(m, k), (k, n)])
    msg = plan(
        op, m=m, k=k, n=n, ranks=ranks, dtype="float16", machine=machine, tile_m="vendor"
    ).msg

    def run(machine, **options):
        got = mc2emu.spawn(
            lambda c: getattr(c, op)(a[c.rank], b[c.rank], **options), ranks, machine=machine
        )
        wanted = getattr(reference, op)(a, b, machine=machine, **options)
        assert np.array(got).tobytes() == np.array(wanted).tobytes()
        return np.array(got).tobytes()

    run(None, msg=msg)
    assert run(machine, msg=msg) == run(machine, tile_m="vendor") == run(machine)


@pytest.mark.parametrize(
    ("op", "changes", "named"),
    [
        (AR, {"machine": "atlas-a3"}, "matmul_all_reduce, which atlas-a3 does not have"),
        (AG, {"dtype": "int8"}, "8-bit operands in all_gather_matmul on atlas-a2"),
        (AR, {"dtype": "mxfp8", "machine": "ascend-950"}, "mxfp8_e4m3 @ mxfp8_e4m3 operands"),
        (AR, {"dtype": "fp8_e4m3", "machine": "ascend-950"}, "fp8_e4m3 @ fp8_e4m3 operands"),
        (AR, {"b_dtype": "int8", "antiquant_scale": ONE}, "float16 @ int8 operands"),
        (AR, {"out_dtype": "float32"}, "a float32 result"),
        (AR, {"k": 0}, "k or n of 0"),
        (RS, {"k": 100}, "k 100, as atlas-a2 takes 256 to"),
        (RS, {"ranks": 16}, "ranks 16"),
        (RS, {"comm_mode": "ccu"}, "comm_mode 'ccu' on atlas-a2"),
        (RS, {"comm_mode": "aiv"}, "comm_mode 'aiv'"),
        (AR, {"comm_format": "fp8_e4m3"}, "comm_format fp8_e4m3 in matmul_all_reduce on atlas-a2"),
        (AR, {"machine": "ascend-950", **OPTIONS["int8comm"]}, "the comm_quant scales"),
        (AR, {"machine": "ascend-950", **OPTIONS["fp8comm"], **OPTIONS["ccu"]}, "an fp8 comm_"),
        (RS, {"machine": "ascend-950", "deterministic": True}, "deterministic=True"),
    ],
)
def test_a_case_that_the_rules_do_not_cover_is_refused_by_name(op, changes, named):
    given = {"m": 1024, "k": 512, "n": 512, "ranks": 8, "dtype": "float16"} | changes
    with pytest.raises(ValueError, match=f"the vendor's cut is not known for {named}"):
        plan(op, tile_m="vendor", **given)


def test_the_vendors_cut_needs_a_machine_with_a_known_chip(tmp_path):
    x = np.ones((4, 4), np.float16)
    with pytest.raises(TypeError, match="'vendor' where a machine is given"):
        mc2emu.spawn(lambda comm: comm.matmul_all_reduce(x, x, tile_m="vendor"), 2)
    (path := tmp_path / "mine.toml").write_text("cube_cores = 4\nl2_mib = 8")
    with pytest.raises(ValueError, match="not known for mine, whose soc '' names no known chip"):
        plan(AR, m=8, k=8, n=8, ranks=2, dtype="float16", tile_m="vendor", machine=path)


def test_plan_shows_the_vendors_cut_beside_ours(cli):
    line = "plan matmul_all_reduce --m 16384 --k 3200 --n 1600 --ranks 2 --dtype float16"
    given = {"m": 16384, "k": 3200, "n": 1600, "ranks": 2, "dtype": "float16"}
    ours, theirs = (predict_fused(plan(AR, tile_m=x, **given)).time_us for x in (None, "vendor"))
    for flags in "", " --tile-m Vendor":
        assert json.loads(cli(f"{line}{flags} --json")[1])["vendor"] == {
            "turns": {"tiles": 1, "tile_m": 1792, "tails": 6, "tail_m": 2432},
            "algorithm": "fullmesh",
            "time_us": theirs,
            "gain": theirs / ours,
        }
        out = cli(line + flags)[1]
        assert "1 x 1792 + 6 x 2432 rows" in out
        assert f"our cut is {theirs / ours:.2f} times as fast" in out
    assert "your cut is" in cli(f"{line} --tile-m 512")[1]
    assert "not known for comm_format mxfp8" in cli(f"{line} --format mxfp8")[1]
    assert json.loads(cli(f"{line} --format mxfp8 --json")[1])["vendor"] is None
    assert cli(f"{line} --tile-m theirs")[::2] == (
        2,
        "mc2emu: error: --tile-m must be a number of rows from 1, or vendor; got 'theirs'\n",
    )


def test_compare_adds_the_vendors_cut_where_it_is_known(cli):
    line = "compare matmul_all_reduce --m 16384 --k 3200 --n 1600 --ranks 2 --error-rows 2"
    flags = "--algorithms fullmesh --formats bfloat16,int8 --tile-m vendor,512 --json"
    rows = [row for row in json.loads(cli(f"{line} {flags}")[1]) if row["tiling"] == "vendor"]
    assert [(x["format"], x["turns"]) for x in rows] == [("bfloat16", "1 x 1792 + 6 x 2432 rows")]
