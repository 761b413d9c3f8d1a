"""A call on a machine has one algorithm and one time, whichever way it is asked for."""

import dataclasses
import json

import numpy as np
import pytest

import mc2emu
from mc2emu import reference
from mc2emu._operators import OPERATORS

from support import BF16, MC2EMU, TORCHRUN, assert_same, payloads, run

RANKS = 4
MACHINES = None, "atlas-a2", "atlas-a2-aiv", "atlas-a3", "atlas-a3-aiv", "ascend-950"
COLLECTIVES = "all_reduce", "reduce_scatter", "all_gather", "all_to_all"
SHAPES = (4, 1024), (256, 1024), (1024, 2560)
MATMUL = {"m": 256, "k": 256, "n": 128}
LAYER = {"hidden": 1024, "experts": 8}
IDS = np.random.default_rng(0).permuted(np.tile(np.arange(8), (RANKS, 6, 1)), axis=2)[..., :2]


def flags_of(machine, **sizes):
    text = "".join(f" --{name} {value}" for name, value in sizes.items())
    return f"--ranks {RANKS} --dtype bfloat16{text}" + (f" --machine {machine}" if machine else "")


def recorded(machine, call):
    def rank_main(comm):
        with mc2emu.record(comm) as recording:
            call(comm)
        return recording

    return mc2emu.spawn(rank_main, RANKS, machine=machine)[0].predict()


def answers(cli, report, line, predictions, rows):
    """Return (algorithm, time) from `plan`, `run`, some Predictions and some rows of `compare`."""
    status, out, err = cli(f"plan {line} --json")
    assert (status, err) == (0, "")
    ran = report(line)
    assert ran["matches_reference"]
    fields = [json.loads(out)["predicted"], ran["predicted"], *map(vars, predictions)]
    found = [(x["algorithm"], x["time_us"]) for x in fields]
    return found + [(row["algorithm"], row["predicted_time_us"]) for row in rows]


def compared(op, machine, scheme=(), **sizes):
    rows = mc2emu.compare(
        op, ranks=RANKS, machine=machine, schemes={"own": dict(scheme)}, error_rows=1, **sizes
    )
    [row] = (row for row in rows if row["scheme"] == "own")
    return row


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("op", COLLECTIVES)
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_a_collective(cli, report, op, shape, machine):
    predictions = [
        mc2emu.predict_collective(op, shape=shape, format="bf16", ranks=RANKS, machine=machine),
        recorded(machine, lambda comm: getattr(comm, op)(np.ones(shape, BF16))),
    ]
    line = f"{op} {flags_of(machine, shape='{},{}'.format(*shape))}"
    found = answers(cli, report, line, predictions, [compared(op, machine, shape=shape)])
    assert found == [found[0]] * 5


@pytest.mark.parametrize("machine", MACHINES)
def test_a_quantized_sum(cli, report, machine):
    op, shape = "all_reduce", (64, 1024)
    call = {"shape": shape, "format": "mxfp8", "ranks": RANKS, "machine": machine}
    line = f"{op} --format mxfp8 {flags_of(machine, shape='64,1024')}"
    row = compared(op, machine, {"format": "mxfp8"}, shape=shape)
    found = answers(cli, report, line, [mc2emu.predict_collective(op, **call)], [row])
    assert found == [found[0]] * 4
    # A recording sees a tensor that is quantized already.
    q = mc2emu.quantize(np.ones(shape), "mxfp8")
    wanted = mc2emu.predict_collective(op, dtype=None, **call)
    assert recorded(machine, lambda comm: comm.all_reduce(q)) == wanted


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("op", ["matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"])
def test_a_fused_operator(cli, report, op, machine):
    a, b = np.ones((256, 256), BF16), np.ones((256, 128), BF16)
    plan = mc2emu.plan(op, ranks=RANKS, dtype="bf16", machine=machine, tile_m=32, **MATMUL)
    predictions = [
        mc2emu.predict_fused(plan),
        recorded(machine, lambda comm: getattr(comm, op)(a, b, tile_m=32)),
    ]
    line = f"{op} --tile-m 32 {flags_of(machine, **MATMUL)}"
    found = answers(
        cli, report, line, predictions, [compared(op, machine, {"tile_m": 32}, **MATMUL)]
    )
    assert found == [found[0]] * 5


@pytest.mark.parametrize("machine", MACHINES)
def test_a_dispatch(cli, report, machine):
    op, x = "moe_dispatch", np.ones((6, 1024), BF16)
    np.save("ids.npy", IDS)
    predictions = [
        mc2emu.predict_moe(op, expert_ids=IDS, machine=machine, **LAYER),
        recorded(machine, lambda comm: comm.moe_dispatch(x, IDS[comm.rank], 8)),
    ]
    line = f"{op} --expert-ids ids.npy {flags_of(machine, **LAYER)}"
    row = compared(op, machine, expert_ids=IDS, **LAYER)
    found = answers(cli, report, line, predictions, [row])
    assert found == [found[0]] * 5


@pytest.mark.parametrize("machine", ["atlas-a3", "ascend-950"])
@pytest.mark.parametrize("op", OPERATORS)
def test_plan_compare_and_run_take_every_operator(cli, report, op, machine):
    takes, sizes = OPERATORS[op].workload.small, {"shape": "8,1024"}
    if "k" in takes:
        sizes = MATMUL | ({"tile-m": 32} if "tile_m" in OPERATORS[op].options else {})
    elif "tokens" in takes:
        sizes = LAYER | {"tokens": 4, "top-k": 2} | ({"n": 32} if "n" in takes else {})
    flags = flags_of(machine, **sizes).replace(str(RANKS), str(OPERATORS[op].ranks or RANKS), 1)
    scheme = "own: format=mxfp8" if "quant" in op else "own: tile_m=32" * ("tile-m" in sizes)
    line = f"compare {op} {flags} --error-rows 1 --json --scheme".replace(" --tile-m 32", "")
    status, out, err = cli(line, scheme or "own:")
    assert (status, err) == (0, "")
    rows = [row for row in json.loads(out) if row["scheme"] == "own"]
    if "quant" in op and machine != "ascend-950":
        assert rows[0]["refusals"] == [f"{machine} has no {op}"]
        assert f"{machine} has no {op}" in cli(f"run {op} {flags}")[2]
    else:
        found = answers(cli, report, f"{op} {flags}", [], rows)
        assert found == [found[0]] * 3


PROGRAM = f"""
import torch, torch_npu, torch.distributed as dist
dist.init_process_group("hccl")
def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device="npu")
for rows, width in {SHAPES}:
    dist.all_reduce(ones(rows, width))
dist.reduce_scatter_single(ones(64, 1024), ones(256, 1024))
dist.all_gather_single(ones(1024, 1024), ones(256, 1024))
dist.all_to_all_single(ones(256, 1024), ones(256, 1024))
dist.broadcast(ones(256, 1024), 0)
dist.reduce(ones(256, 1024), 0)
hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(0)
torch_npu.npu_all_gather_base_mm(ones(256, 256), ones(256, 128), hcom, {RANKS})
"""


@pytest.mark.torch
@pytest.mark.parametrize(
    ("named", "mode", "machine"),
    [
        ("atlas-a2", "", "atlas-a2"),
        ("atlas-a3", "", "atlas-a3"),
        ("atlas-a3", "AIV", "atlas-a3-aiv"),
        ("atlas-a2-aiv", "", "atlas-a2-aiv"),
    ],
)
def test_exec(named, mode, machine, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    flags = "--machine", named, "--report", "r.json", "--", *TORCHRUN, RANKS, "program.py"
    done = run(
        MC2EMU, "exec", *flags, cwd=tmp_path, timeout=200, env={"HCCL_OP_EXPANSION_MODE": mode}
    )
    assert done.returncode == 0, done.stderr
    on = {"ranks": RANKS, "machine": machine}
    calls = [("all_reduce", shape) for shape in SHAPES]
    calls += [(op, SHAPES[1]) for op in (*COLLECTIVES[1:], "broadcast", "reduce")]
    each = [(op, mc2emu.predict_collective(op, shape=x, format="bf16", **on)) for op, x in calls]
    options = {"tile_m": "vendor", "return_gathered": True, **MATMUL, **on}
    plan = mc2emu.plan("all_gather_matmul", dtype="bf16", **options)
    wanted = {}
    for op, got in [*each, (plan.op, mc2emu.predict_fused(plan))]:
        key = op, got.algorithm, machine
        wanted[key] = wanted.get(key, 0) + got.time_us
    rows = json.loads((tmp_path / "r.json").read_text())["calls"]
    found = {(row["op"], row["algorithm"], row["machine"]): row["predicted_us"] for row in rows}
    assert found == pytest.approx(wanted, rel=1e-12)


def test_a_recording_on_another_machine_is_that_machines_call():
    def rank_main(comm):
        with mc2emu.record(comm) as recording:
            comm.all_reduce(np.ones(SHAPES[0], BF16))
        return recording

    recording = mc2emu.spawn(rank_main, RANKS, machine="atlas-a2")[0]
    call = {"shape": SHAPES[0], "format": "bf16", "ranks": RANKS}
    for machine in MACHINES[1:]:
        wanted = mc2emu.predict_collective("all_reduce", machine=machine, **call)
        assert recording.predict_each(machine) == [wanted]


@pytest.mark.parametrize("machine", ["atlas-a3", "atlas-a3-aiv", "mine.toml"])
def test_a_saved_case_keeps_its_machine(cli, report, machine, tmp_path):
    (file := tmp_path / "mine.toml").write_text("base = 'atlas-a3'\nwindow_mib = 0.0625\n")
    flags = f"--ranks {RANKS} --shape 64,1024 --dtype float16"
    saved = report(f"all_reduce {flags} --machine {machine} --save-case case")
    report(f"all_reduce {flags} --output ours{{rank}}.bin")
    file.unlink()
    again = report("all_reduce --case case")
    assert (again["expect"]["mismatches"], again["predicted"]) == (0, saved["predicted"])
    line = "run all_reduce --case case --expect ours{rank}.bin --transport threads"
    assert cli(line)[0] == (machine != "atlas-a3-aiv")  # AIV mode adds as the default fullmesh does


def test_with_no_machine_auto_and_vendor_choose_only_the_algorithm_and_the_cut(cli, report):
    sizes = {"formats": "bf16", "algorithms": "fullmesh", "error_rows": 1}
    [row] = mc2emu.compare("all_reduce", shape=(7, 1000), **sizes)
    assert (row["is_baseline"], row["speedup"]) == (True, 1)
    rows = mc2emu.compare("matmul_all_reduce", ranks=RANKS, tile_m="vendor", **MATMUL, **sizes)
    by_tiling = {row["tiling"]: row for row in rows}
    assert by_tiling["planned"]["turns"] == by_tiling["vendor"]["turns"]
    assert by_tiling["planned"]["speedup"] == 1
    line = f"matmul_all_reduce {flags_of(None, **MATMUL)}"
    assert json.loads(cli(f"plan {line} --json")[1])["vendor"]["gain"] == 1
    found = answers(cli, report, f"{line} --tile-m vendor", [], [by_tiling["vendor"]])
    assert found == [found[0]] * 3
    assert report("all_reduce --ranks 16 --algorithm auto")["algorithm"] == "doubling"


def test_a_plan_is_timed_on_its_machine_and_its_own_message_changes_nothing():
    call = {"ranks": 16, "dtype": "bf16", "machine": "atlas-a2", **MATMUL}
    plan = mc2emu.plan("matmul_all_reduce", tile_m=128, **call)
    again = mc2emu.plan("matmul_all_reduce", msg=plan.msg, **call)
    assert mc2emu.predict_fused(again) == (own := mc2emu.predict_fused(plan))
    slower = dataclasses.replace(plan.machine, name="slower", launch_us=plan.machine.launch_us + 9)
    other = mc2emu.predict_fused(dataclasses.replace(plan, machine=slower))
    assert (other.machine, other.time_us) == ("slower", pytest.approx(own.time_us + 9))


@pytest.mark.parametrize("machine", ["atlas-a2-aiv", "atlas-a3-aiv"])
def test_aiv_mode_leaves_a_quantized_sum_as_it_is(machine):
    xs = payloads(RANKS, (32, 1024), "int8")
    got = mc2emu.spawn(lambda comm: comm.all_reduce(xs[comm.rank]), RANKS, machine=machine)
    assert_same(got, reference.all_reduce(xs))
    assert_same(got, reference.all_reduce(xs, machine=machine))


def test_only_aiv_mode_has_oneshot():
    call = {"shape": 1024, "format": "bf16", "ranks": RANKS, "algorithm": "oneshot"}
    assert mc2emu.predict_collective("all_reduce", machine="atlas-a3", **call).refusals
    assert not mc2emu.predict_collective("all_reduce", machine="atlas-a3-aiv", **call).refusals


def test_the_reference_has_a_subgroups_bits():
    xs, places = payloads(8, (64, 1024), "bfloat16"), range(0, 16, 2)
    got = mc2emu.spawn(
        lambda comm: comm.split(comm.rank % 2).all_reduce(xs[comm.rank // 2]),
        16,
        machine="atlas-a2",
    )
    assert_same(got[::2], reference.all_reduce(xs, machine="atlas-a2", places=places))
    assert got[0].tobytes() != reference.all_reduce(xs, machine="atlas-a2")[0].tobytes()


@pytest.mark.parametrize("op", ["all_gather_matmul", "all_to_all_matmul"])
def test_compare_takes_integer_operands_that_travel(op):
    rows = mc2emu.compare(op, dtype="int8", ranks=RANKS, error_rows=4, **MATMUL)
    assert all(row["median_row_sqnr_db"] > 50 for row in rows)


def test_a_size_that_is_needed_cannot_be_none():
    with pytest.raises(TypeError, match="shape must be given"):
        mc2emu.predict_collective("all_reduce", shape=None, format="bf16", ranks=2)
    with pytest.raises(TypeError, match="ranks must be given"):
        mc2emu.plan("matmul_all_reduce", ranks=None, dtype="bf16", **MATMUL)
