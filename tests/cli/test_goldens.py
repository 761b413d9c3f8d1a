import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mc2emu import Mc2Msg, QuantizedTensor, load, plan, reference, save
from mc2emu._operators import OPERATORS

from support import MC2EMU, ROOT, assert_same, run

THREADS = "--transport threads"
SMALL = "--ranks 4 --shape 8,1024"
SIGN_FLAG = f"{ROOT}/scripts/formats/sign.py:sign"


def read(name, dtype):
    return [np.fromfile(f"case/{name}_rank{rank}.bin", dtype) for rank in range(4)]


def manifest():
    return json.loads(Path("case/manifest.json").read_text())


@pytest.mark.parametrize(("format", "scales"), [("mxfp8_e5m2", [2, 4, 16, 2]), ("hif8", [2, 4, 8])])
def test_a_saved_case_holds_the_devices_bytes(report, format, scales):
    line = f"quant_all_reduce --ranks 4 --shape 2,4,1024 --format {format} --pattern order"
    done = report(line, "--out-dtype", "float32", "--save-case", "case")
    assert (done["op"], done["machine"], done["expect"]) == ("quant_all_reduce", "ascend-950", None)
    assert manifest()["tensors"]["scales"]["shape"] == scales
    parts = zip(read("x", "u1"), read("scales", "u1"), strict=True)
    inputs = [QuantizedTensor(*part, format, (2, 4, 1024)) for part in parts]
    wanted = reference.all_reduce(inputs, algorithm="oneshot", out_dtype="float32")
    assert_same(read("golden", "f4"), [x.ravel() for x in wanted])
    assert not np.array_equal(wanted[0], wanted[2])


@pytest.mark.parametrize(
    "line",
    [
        f"quant_reduce_scatter {SMALL}",
        "all_reduce --shape 3,70 --format mxfp4 --algorithm doublering --gather-format int8",
        "all_reduce --shape 9 --format float16 --deterministic --pattern position",
        "reduce_scatter --ranks 3 --format mxint8 --scale-rule ceil --algorithm doublering",
    ],
)
def test_a_case_reads_back_and_is_checked_against_its_goldens(cli, report, line):
    first, op = report(line, "--save-case", "case", "--output", "a.npz"), line.split()[0]
    again = report(op, "--case", "case", "--output", "b.npz")
    assert_same(*(list(load(name).values()) for name in ("a.npz", "b.npz")))
    assert (again["expect"]["mismatches"], again["ranks"]) == (0, first["ranks"])
    golden = Path("case/golden_rank1.bin")
    golden.write_bytes(bytes([golden.read_bytes()[0] ^ 1]) + golden.read_bytes()[1:])
    status, out, _ = cli(f"run {op} --case case {THREADS}")
    assert (status, "MISMATCH in 1 of" in out) == (1, True)
    assert cli(f"run {op} --case case {THREADS} --out-dtype", first["out_dtype"])[0] == 1
    assert "no goldens for these" in report(op, "--case", "case", "--out-dtype", "fp32")["input"]
    Path("case/golden_rank0.bin").unlink()
    assert cli(f"run {op} --case case {THREADS}")[0] == 2


def small(op):
    row = OPERATORS[op]
    sizes = {"m": "--m 12 --k 64 --n 40", "tokens": "--tokens 3 --hidden 64 --top-k 2"}
    flags = [line for name, line in sizes.items() if name in row.workload.small]
    return f"{op} --ranks {row.ranks or 2} {(flags or ['--shape 2,1024'])[0]}"


@pytest.mark.parametrize(
    ("op", "flags"),
    [
        *((op, "") for op in OPERATORS),
        ("all_reduce", "--format nvfp4 --gather-format int6_sr --seed 3"),
        ("all_reduce", f"--format {SIGN_FLAG}"),
        ("all_to_all", "--format uint4_fp16_g32 --send-counts 2,0"),
        ("gather", "--format nvfp4"),
        ("matmul", "--dtype int4"),
        ("matmul_reduce_scatter", "--machine atlas-a3 --tile-m 4"),
        ("matmul_all_to_all", "--format int4_sr --seed 2 --tile-m 5"),
        ("all_gather_matmul", "--dtype mxfp8 --return-gathered"),
        ("moe_dispatch", "--format token_int8"),
        ("moe_combine", f"--format {SIGN_FLAG}"),
    ],
)
def test_every_operator_makes_a_round_trip(cli, report, op, flags):
    first = report(f"{small(op)} {flags} --save-case case --output out.npz")
    line = f"{op} --case case {flags if '.py' in flags else ''}"
    again = report(line)
    assert again["expect"]["unchecked"] == []
    same = "algorithm", "format", "machine", "matmul", "wire_bytes"
    assert [again[key] for key in same] == [first[key] for key in same]
    assert report(f"{line} --expect out.npz")["expect"]["elements"] > 0
    dump = bytearray(Path("case/golden_rank0.bin").read_bytes())
    dump[0] ^= 1
    Path("dump.bin").write_bytes(dump)
    status, out, _ = cli(f"run {line} --expect dump.bin --expect-rank 0 {THREADS}")
    assert status == 1
    assert re.search(r"where +rank 0, (turn 0, )?row 0( \(from rank \d\))?, column 0\n", out)
    if ".py" in flags:
        assert "--format file.py:name" in cli(f"run {op} --case case {THREADS}")[2]


def test_a_case_holds_its_machine_and_its_message(cli, report):
    line = "all_gather_matmul --m 24 --k 256 --n 32 --ranks 2"
    planned = plan("all_gather_matmul", m=24, k=256, n=32, ranks=2, dtype="bf16", tile_m=10).msg
    msg = replace(planned, exit_policy=2)
    Path("m.json").write_text(msg.to_json())
    report(f"{line} --msg m.json --machine atlas-a2 --return-gathered --save-case case")
    Path("m.json").unlink()
    assert Mc2Msg.from_json(manifest()["msg"]) == msg
    assert Path("case/msg.bin").read_bytes() == msg.to_bytes()
    again = report("all_gather_matmul --case case")
    assert (again["as_device"], again["matmul"]["turns"]["tail_m"]) == (True, 4)
    assert again["msg_differences"]["exit_policy"] == [2, 0]
    assert again["expect"]["unwritten"] == 2 * 24 * 256
    assert report("all_gather_matmul --case case --tile-m 8")["expect"] is None
    assert (
        "--tile-m or --msg replaces"
        in cli("run all_gather_matmul --case case --algorithm doublering")[2]
    )

    rows = np.fromfile("case/golden_gathered_rank1.bin", "u2").reshape(48, 256)
    rows[10:20, 128:] = 0
    rows.tofile("d.bin")
    check = f"run all_gather_matmul --case case --expect d.bin --expect-rank 1 {THREADS}"
    status, out, _ = cli(f"{check} --expect-result gathered --plot d.png")
    assert status == 1
    assert "rank 1, turn 1, rows 10-19 (from rank 0), columns 128-255" in out
    assert Path("d.png").read_bytes().startswith(b"\x89PNG")
    assert "has 24,576 bytes, but rank 1's bfloat16 result (48, 32) takes 3,072" in cli(check)[2]


def test_a_case_written_by_hand_may_have_scales_and_a_bias(report):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, (2, *shape), np.int8) for shape in [(6, 32), (32, 16)])
    tensors = {"b": b, "bias": rng.integers(-9, 9, (2, 16), np.int32)}
    tensors["dequant_scale"] = rng.random((2, 16), np.float32)
    wanted = reference.matmul_all_reduce(a, **{name: list(x) for name, x in tensors.items()})
    Path("case").mkdir()
    for name, each in {"a": a, "golden": wanted, **tensors}.items():
        for rank, x in enumerate(each):
            x.tofile(f"case/{name}_rank{rank}.bin")
    inputs = {name: {"shape": x.shape[1:], "dtype": x.dtype.name} for name, x in tensors.items()}
    fields = {"version": 1, "op": "matmul_all_reduce", "ranks": 2, "shape": [6, 32]}
    Path("case/manifest.json").write_text(json.dumps(fields | {"dtype": "int8", "inputs": inputs}))
    assert report("matmul_all_reduce --case case")["expect"]["elements"] == 2 * 6 * 16


def test_the_report_says_that_another_order_of_arrival_passes(cli, report):
    report("all_reduce --ranks 4 --shape 4,64 --dtype fp16 --machine atlas-a2 --save-case case")
    x = read("x", "f2")
    np.tile(x[0] + x[3] + x[1] + x[2], 4).tofile("d.bin")
    status, out, _ = cli(f"run all_reduce --case case --expect d.bin {THREADS}")
    assert status == 0
    assert re.search(r"adds in order of arrival, .* \d+ elements are in another legal order", out)
    line = f"run all_reduce --ranks 4 --shape 4,64 --dtype fp16 --expect d.bin {THREADS}"
    status, out, _ = cli(line)
    assert status == 1
    assert "passes only if you name the machine" in out


def test_a_right_dump_of_the_pipeline_passes_in_another_order_and_a_wrong_one_fails(cli, report):
    Path("m.toml").write_text('base = "atlas-a2"\nranks_per_server = 3')
    line = "reduce_scatter --ranks 6 --shape 6,16384 --dtype fp16 --machine m.toml --save-case case"
    assert report(line)["algorithm"].startswith("pipeline")
    x = np.array([np.fromfile(f"case/x_rank{rank}.bin", "f2") for rank in range(6)])
    for terms, status in (x[::-1], 0), (x[1:], 1):
        sum(terms).tofile("d.bin")
        assert cli(f"run reduce_scatter --case case --expect d.bin {THREADS}")[0] == status


def test_a_flag_lets_a_cases_machine_choose_again(report):
    line = "all_reduce --ranks 4 --shape 4,64 --dtype fp16 --machine atlas-a3 --save-case case"
    assert report(line)["algorithm"] == report("all_reduce --case case")["algorithm"] == "doubling"
    assert report("all_reduce --case case --machine atlas-a2")["algorithm"] == "fullmesh"
    assert report("all_reduce --case case --strict")["deterministic"] == "strict"


def test_a_wire_format_takes_no_scale_rule(cli):
    status, _, err = cli(f"run all_reduce --wire-format mxfp8 --scale-rule ceil {THREADS}")
    assert (status, "--scale-rule is for a quantized payload" in err) == (2, True)


def test_a_case_of_version_1(report):
    done = report("reduce_scatter --case", ROOT / "tests" / "data" / "version1_case")
    assert (done["format"], done["expect"]["elements"]) == ("mxfp4_e2m1", 140)


@pytest.mark.parametrize(
    "name",
    ["d.bin", "d{rank}.bin", "d.npy", "d.safetensors", "d{rank}.npz", "d2.bin --expect-rank 2"],
)
def test_expect_takes_what_output_writes(cli, report, name):
    line = f"quant_reduce_scatter {SMALL}"
    report(line, "--output", name.replace("2.bin --expect-rank 2", "{rank}.bin"))
    assert report(f"{line} --expect {name}")["expect"]["mismatches"] == 0
    status, out, _ = cli(f"run {line} --expect {name} --seed 1 --json {THREADS}")
    verdict = json.loads(out)["expect"]
    assert (status, verdict["first"]["rank"]) == (1, 2 if "2" in name else 0)
    assert verdict["beyond_tolerance"] > verdict["elements"] / 2


@pytest.mark.launches
def test_on_mpi_ranks(tmp_path):
    command = MC2EMU, "run", "quant_reduce_scatter"
    assert run(*command, *SMALL.split(), "--save-case", "case", cwd=tmp_path).returncode == 0
    shutil.copy(tmp_path / "case/golden_rank0.bin", tmp_path / "case/golden_rank3.bin")
    done = run(*command, "--case", "case", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    assert "every rank's tensor is read from rank 0's slice; it explains rank 3" in done.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quant_all_reduce --shape 8,768", "takes h 1,024 to 8,192 in steps of 128, not 768"),
        ("quant_all_reduce --ranks 3", "takes ranks 2, 4 or 8"),
        ("quant_all_reduce --format mxfp4", "not mxfp4_e2m1"),
        ("quant_all_reduce --format bfloat16", "takes a quantized format"),
        ("quant_all_reduce --machine atlas-a2", "atlas-a2 has no quant_all_reduce"),
        ("quant_all_reduce --algorithm fullmesh", "--algorithm does not apply"),
        ("all_gather --plot d.png", "needs --expect or --case"),
        ("all_gather --expect d.npy --plot d.txt", "--plot must end in .png"),
        ("all_gather --expect-result y", "--expect-result needs --expect"),
        ("all_gather --expect d.npy --expect-result norm", "must be y here, got 'norm'"),
        ("matmul_all_reduce --case case --m 4", "cannot go with --m"),
        ("all_reduce --pattern order --ranks 2", "use at least 3"),
        ("all_reduce --pattern order --input d.npy", "is for generated data"),
        ("all_reduce --expect-rank 0", "needs --expect"),
        ("all_reduce --expect d.npy --expect-rank 8", "there are 8 ranks"),
        ("all_reduce --expect none.bin", "none.bin: No such file"),
        ("all_reduce --expect case/golden_rank0.bin", "give --expect-rank"),
        ("all_reduce --expect d.npy", "holds float32, not the bfloat16"),
        ("all_reduce --expect d.npy --output d.npy", "would overwrite"),
        ("all_reduce --case case", "is a case of quant_all_reduce"),
        ("quant_all_reduce --case case --ranks 2", "a case for 4 ranks"),
        ("quant_all_reduce --case case --format int8", "cannot go with --format"),
        ("quant_all_reduce --case case --save-case case", "would overwrite"),
        ("quant_all_reduce --case .", "manifest.json: No such file"),
        ("quant_all_reduce --save-case d.npy", "its folder does not exist"),
        ("quant_all_reduce --save-case no/case", "its folder does not exist"),
        ("quant_all_reduce --save-case {rank}", "cannot have {rank}"),
    ],
)
def test_bad_usage(cli, report, line, message):
    if "case" in line:
        report(f"quant_all_reduce {SMALL} --save-case case")
    save("d.npy", np.zeros((8, 48, 768), "f"))
    status, out, err = cli(f"run {line} {THREADS}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "new": 0}, "it has version 2, not 1; a later mc2emu"),
        ({"ranks": 4.5}, "ranks must be a whole number"),
        ({"shape": 7}, "shape must be a list"),
        ({"shape": [16, 1024]}, "has 8192 bytes, but uint8 (16, 1024) takes 16384"),
        ({"format": None}, "format must be a name"),
        ({"formats": "int8"}, "'formats' is none of"),
        ({"options": {"deterministic": True}}, "'deterministic' is none of"),
        ({"options": {"out_dtype": "evil.py:x"}}, "out_dtype must be float32"),
        ({"inputs": {"../x": {"shape": [1], "format": "int8"}}}, "'../x' is none of"),
        ({"format": {"codec": "evil.py:x", "group": 8, "nbytes": 1}}, "--format file.py:name"),
        ({"dtype": "int8"}, "either a 'format' or a 'dtype'"),
        ({"shape": [[8, 1024]]}, "1 shapes for 4 ranks"),
        ({"msg": {"turn_num": 1}}, "has no option 'msg'"),
        ({"options": {"algorithm": "evil.py:x"}}, "needs --algorithm file.py:name"),
    ],
)
def test_a_bad_manifest(cli, report, change, message):
    report(f"quant_all_reduce {SMALL} --save-case case")
    Path("case/manifest.json").write_text(json.dumps(manifest() | change))
    status, _, err = cli(f"run quant_all_reduce --case case {THREADS}")
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize("name", ["manifest.json", "x_rank1.bin"])
def test_saving_replaces_a_case_but_nothing_else(cli, report, name):
    report(f"quant_all_reduce {SMALL} --save-case case")
    report(f"{small('moe_dispatch')} --save-case case")
    Path("case/scales_rank0.bin").write_text("the user's")
    report("all_reduce --ranks 2 --save-case case")
    assert len(list(Path("case").iterdir())) == 2 + 2 * 2
    assert (
        "not part of a case" in cli(f"run quant_all_reduce {SMALL} --save-case case {THREADS}")[2]
    )
    Path(name).write_text("{}")
    assert cli(f"run quant_all_reduce --save-case . {THREADS}")[0] == 2
    assert Path(name).read_text() == "{}"
